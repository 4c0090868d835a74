// The SDK for loaders that cannot require an ES module, such as Jest, with types that TypeScript takes for
// CommonJS. Node itself gets the ES module either way, so that one process has one set of error classes.

import { cpSync, statSync, writeFileSync } from "node:fs";
import { build } from "esbuild";

const OUT = "dist/commonjs";

await build({
  entryPoints: ["dist/sdk/index.js"],
  outfile: `${OUT}/sdk/index.js`,
  bundle: true,
  packages: "external",
  platform: "node",
  format: "cjs",
  supported: { "dynamic-import": false },
  logLevel: "warning",
});
const filter = (path) => path.endsWith(".d.ts") || statSync(path).isDirectory();
for (const folder of ["sdk", "certs", "support"])
  cpSync(`dist/${folder}`, `${OUT}/${folder}`, { recursive: true, filter });
writeFileSync(`${OUT}/package.json`, '{ "type": "commonjs" }\n');
