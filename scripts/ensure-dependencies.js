// Lets `npm start` and `npm test` work on a fresh clone. It may import nothing that needs installing.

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
  console.log("Installing dependencies");
  const { status } = spawnSync("npm", ["ci", "--include=dev", "--no-audit", "--no-fund"], {
    stdio: "inherit",
  });
  process.exitCode = status ?? 1;
}
