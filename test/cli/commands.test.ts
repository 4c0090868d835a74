import { join } from "node:path";
import { expect, test } from "vitest";
import { reservePort, runCli, tempDir } from "../support/index.ts";

/** Every command below this one that does something itself, with its help. */
async function commandsBelow(path: string[]): Promise<[command: string, help: string][]> {
  const { code, stdout } = await runCli([...path, "--help"]);
  expect(code).toBe(0);
  const list = stdout.split(/^Commands:$/m)[1]?.split("\n\n")[0];
  if (!list) return [[path.join(" "), stdout]];
  const names = [...list.matchAll(/^ {2}(?!help)([\w-]+)/gm)].map(([, name]) => name);
  return (await Promise.all(names.map((name) => commandsBelow([...path, name])))).flat();
}

test("every command has help with an example, and answers a mistake with one line and a failure", async () => {
  const absent = join(tempDir(), "absent");
  const nowhere = `127.0.0.1:${await reservePort()}`;
  const admin = ["--admin", nowhere];
  const url = ["--url", `amqp://app:hunter2@${nowhere}`];
  const mistakes: Record<string, string[]> = {
    dev: ["--dir", "/dev/null/data", "--listen", "0", "--admin", "0"],
    proxy: ["--config", absent],
    check: ["--config", absent],
    status: admin,
    leave: admin,
    drain: ["a", ...admin],
    undrain: ["a", ...admin],
    promote: ["a", ...admin],
    adopt: ["a", ...admin],
    "discard-streams": ["a", ...admin],
    send: ["orders", "hello", ...url],
    consume: ["orders", "--url", "http://app:hunter2@localhost"],
    dead: ["orders", ...url],
    replay: ["orders", ...url],
    worker: ["orders", ...url, "--", absent],
    "certs init": ["--ca-dir", "/dev/null/ca"],
    "certs issue": ["billing", "--ca-dir", absent, "--cert", `${absent}.pem`],
    "certs renew": [`${absent}.pem`, "--ca-dir", absent],
    "certs token": ["billing", "--ca-dir", absent],
    "certs inspect": [absent],
  };
  const commands = await commandsBelow([]);
  expect(commands.map(([command]) => command).sort()).toEqual(Object.keys(mistakes).sort());
  for (const [command, help] of commands) {
    expect(help).toMatch(new RegExp(`Examples?:\\n[^]*warren ${command}`));
    const { code, stderr } = await runCli([...command.split(" "), ...mistakes[command]]);
    expect.soft(stderr, command).toMatch(/^error: .*\n$/);
    expect.soft(stderr, command).not.toContain("hunter2");
    expect.soft(code, command).toBe(1);
  }
});

test("a mistyped flag does not print the password in its URL", async () => {
  const { code, stderr } = await runCli(["send", "queue", "body", "--ulr=amqp://app:hunter2@127.0.0.1"]);
  expect(code).toBe(1);
  expect(stderr).toContain("unknown option");
  expect(stderr).not.toContain("hunter2");
});
