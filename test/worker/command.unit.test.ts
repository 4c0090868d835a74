import { mkdtempSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { afterAll, expect, test } from "vitest";
import { findCommand } from "../../src/worker/command.ts";

const dir = mkdtempSync(join(tmpdir(), "warren-command-"));
afterAll(() => rmSync(dir, { recursive: true }));

const files = {
  ...Object.fromEntries(
    ["python3", "node", "ruby", "php", "java", "bash", "timeout", "docker"].map((name) => [
      name,
      "#!/bin/sh\n",
    ]),
  ),
  "good.sh": "set -e\ntrue\n",
  "crlf.sh": "set -e\r\ntrue\r\n",
  "crlf.py": "print(1)\r\n",
  "mixed.sh": "#!/usr/bin/env bash\nset -e\r\n",
  "mixed.py": "#!/usr/bin/env python3\nprint(1)\r\n",
  "bom.sh": "\uFEFFset -e\n",
  "wide.sh": Buffer.from("\uFEFFset -e\n", "utf16le"),
  "archive.sh": "#!/bin/sh\nexit\n\0\r\n",
};
for (const [name, content] of Object.entries(files)) writeFileSync(join(dir, name), content, { mode: 0o755 });

/** `@` stands for the folder, and `_` for a space inside a word. */
function check(line: string) {
  const command = line.split(" ").map((word) => word.replaceAll("_", " ").replaceAll("@", `${dir}/`));
  return () => findCommand({ command, env: { PATH: `${dir}:/usr/bin:/bin` } });
}

test.each([
  "python3 typo.py",
  "python3 -u typo",
  "node --max-old-space-size=64 typo.mjs",
  "ruby typo.rb",
  "php -f typo.php",
  "java -Xmx1g -jar typo.jar",
  "bash -euo pipefail typo.sh",
  "env A=b timeout 5s python3 typo.py",
  "sh -c exec_python3_typo.py",
])("%s is refused for its missing script", (line) => {
  expect(check(line)).toThrow(/there is no file .*typo/);
});

test.each([
  ["bash @crlf.sh", "Windows line endings"],
  ["bash crlf.sh", "Windows line endings"],
  ["sh -e -- @crlf.sh", "Windows line endings"],
  ["@crlf.sh", "Windows line endings"],
  ["@mixed.sh", "Windows line endings"],
  ["timeout 5 @mixed.sh", "Windows line endings"],
  ["sh -c bash_@crlf.sh", "Windows line endings"],
  ["bash @bom.sh", "byte order mark"],
  ["bash @wide.sh", "UTF-16"],
])("%s is refused for its %s", (line, fault) => {
  expect(check(line)).toThrow(fault);
});

test.each([
  "bash @good.sh missing.sh",
  "python3 @crlf.py",
  "@mixed.py",
  "@archive.sh",
  "python3 -m some.module",
  "python3 -c pass",
  "python3 -W ignore @crlf.py",
  "node -e main.js",
  "node main",
  "java -cp lib Main",
  "docker run image python3 main.py",
  "env -C /srv python3 main.py",
  "sh -c cd_/srv_&&_python3_main.py",
  "sh -c exit_1",
])("%s may work, and is not refused", (line) => {
  expect(check(line)).not.toThrow();
});
