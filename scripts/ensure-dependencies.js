// Lets `npm start`, `npm test` and `npm pack` work on a fresh clone. It may import nothing that needs installing.

import { spawnSync } from "node:child_process";
import { existsSync, readFileSync } from "node:fs";

const readJson = (file) => JSON.parse(readFileSync(file, "utf8"));

const { packages } = readJson("package-lock.json");
const complete = Object.entries(packages)
  .filter(([folder, { optional }]) => folder !== "" && !optional)
  .every(
    ([folder, { version }]) =>
      existsSync(`${folder}/package.json`) && readJson(`${folder}/package.json`).version === version,
  );

if (!complete) {
  // Standard output is for the name of the tarball, and a dry run of `npm pack` has to build too.
  console.error("Installing dependencies");
  const { status } = spawnSync("npm", ["ci", "--include=dev", "--no-audit", "--no-fund", "--no-dry-run"], {
    stdio: ["inherit", 2, 2],
  });
  process.exitCode = status ?? 1;
}
