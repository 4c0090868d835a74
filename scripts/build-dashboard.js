// Bundles the dashboard into dist/, with the licences of the libraries that it then contains.

import { readFileSync } from "node:fs";
import { build } from "esbuild";

const licence = (name) => `/*! ${name}\n${readFileSync(`node_modules/${name}/LICENSE`, "utf8")}*/`;

await build({
  entryPoints: ["main.tsx", "index.html", "icon.svg"].map((file) => `src/admin/dashboard/${file}`),
  outdir: "dist/admin/dashboard",
  bundle: true,
  minify: true,
  format: "esm",
  target: "es2022",
  loader: { ".html": "copy", ".svg": "copy" },
  footer: { js: ["preact", "uplot"].map(licence).join("\n") },
});
