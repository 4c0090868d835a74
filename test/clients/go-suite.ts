/** The Go client's own integration tests, built from Debian's copy of its source. */

import { cp, readFile, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { Child, run } from "../../src/dev/child.ts";
import { tempDir } from "../support/index.ts";

const SOURCE = "/usr/share/gocode/src/github.com/rabbitmq/amqp091-go";
const FILES = ["integration_test.go", "connection_test.go"];
/** The first is no test, and the second takes 28 s. */
const LEFT_OUT = ["TestMain", "TestChannelCounterShouldNotPanicIssue136"];

export async function buildGoSuite() {
  const dir = tempDir();
  await cp(SOURCE, dir, { recursive: true, dereference: true });
  // Its one dependency checks the client for leaks, which says nothing of the server.
  const edit = async (file: string, change: (text: string) => string) =>
    writeFile(join(dir, file), change(await readFile(join(dir, file), "utf8")));
  await edit("go.mod", (text) => text.replace(/^require .*goleak.*$/m, ""));
  await edit(FILES[0], (text) =>
    text.replace('"go.uber.org/goleak"', "").replace("goleak.VerifyTestMain(m)", "os.Exit(m.Run())"),
  );
  const binary = join(dir, "suite");
  await run(["go", "test", "-c", "-vet=off", "-tags", "integration", "-o", binary], {
    cwd: dir,
    env: { ...process.env, GOPROXY: "off", CGO_ENABLED: "0" },
  });
  const source = (await Promise.all(FILES.map((file) => readFile(join(dir, file), "utf8")))).join("\n");
  const names = [...source.matchAll(/^func (Test\w+)/gm)].map(([, name]) => name);
  const chosen = names.filter((name) => !LEFT_OUT.includes(name));

  return async function runSuite(url: string) {
    const lines: string[] = [];
    const child = new Child([binary, "-test.v", "-test.run", `^(${chosen.join("|")})$`], {
      cwd: dir,
      env: { AMQP_URL: url },
      onLine: (line) => lines.push(line),
    });
    await child.endWithin(120_000);
    const passed = chosen.filter((name) => lines.some((line) => line.startsWith(`--- PASS: ${name} `)));
    const reasons = chosen
      .filter((name) => !passed.includes(name))
      .map((name) => {
        const end = lines.findIndex((line) => line.includes(`: ${name} (`));
        return end < 0 ? `${name} did not finish` : lines.slice(Math.max(0, end - 3), end + 1).join("\n");
      });
    return { passed: passed.length, reasons };
  };
}
