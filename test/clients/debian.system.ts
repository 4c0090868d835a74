/** Client libraries from Debian's packages, which `packages.txt` lists. `npm run test:clients` runs this. */

import { createInterface } from "node:readline";
import { fileURLToPath } from "node:url";
import { beforeAll, describe, expect, test } from "vitest";
import { Child } from "../../src/dev/child.ts";
import { failOver } from "../proxy/failover.ts";
import { addVhost, fresh, MOVES, nodes, useFleet, warren } from "../proxy/fleet.ts";
import { onCleanup, startNode } from "../support/index.ts";
import { movesOf } from "../support/restless.ts";
import { buildGoSuite } from "./go-suite.ts";
import { CALL_TIMEOUT_MS, type Report, testLibraries } from "./rounds.ts";

/** Debian's own, which sees Debian's packages. */
const PYTHON = ["/usr/bin/python3", "-B", "-u"];
const JARS = ["amqp-client", "slf4j-api", "slf4j-nop"].map((name) => `/usr/share/java/${name}.jar`);
const TIMEOUT_S = String(CALL_TIMEOUT_MS / 1000);

function start(command: string[], report: Report, env = {}) {
  const cwd = fileURLToPath(new URL(".", import.meta.url));
  const child = new Child(command, { cwd, env: { ...process.env, ...env }, onLine: report });
  void child.exited.then(() => report(`error ${command.join(" ")} ended: ${child.output.slice(-2000)}`));
  onCleanup(() => child.kill());
  return child;
}

function script(...command: string[]) {
  return async (url: string, report: Report) => {
    const child = start([...command, url, TIMEOUT_S], report);
    return () => child.kill();
  };
}

async function celery(url: string, report: Report) {
  const env = { AMQP_URL: url, CALL_TIMEOUT_S: TIMEOUT_S };
  const options = ["--concurrency", "1", "--loglevel", "warning", "--without-mingle"];
  const worker = start(
    [...PYTHON, "-m", "celery", "--quiet", "--app", "celery_app", "worker", ...options],
    report,
    env,
  );
  createInterface({ input: worker.process.stderr }).on("line", (line) => {
    if (/(ERROR|CRITICAL)\/|Connection to broker lost/.test(line)) report(`error ${line}`);
  });
  const caller = start([...PYTHON, "celery_app.py"], report, env);
  return () => Promise.all([caller.kill(), worker.kill()]);
}

useFleet();

describe("the Go client's integration tests", () => {
  let runSuite: Awaited<ReturnType<typeof buildGoSuite>>;
  beforeAll(async () => void (runSuite = await buildGoSuite()));

  test("pass on a broker by itself", async () => {
    const alone = await startNode("alone", { management: false });
    expect(await runSuite(alone.url).finally(() => alone.close())).toEqual({ passed: 64, reasons: [] });
  });

  test("pass through Warren", async () => {
    const vhost = await addVhost("plain");
    expect(await runSuite(`${warren.url}/${vhost}`)).toEqual({ passed: 64, reasons: [] });
    if (MOVES) expect(movesOf(warren).filter((move) => move.vhost === vhost)).not.toEqual([]);
  });
});

test("pika, under load, loses nothing to the home's death, by default and under by: message", async () => {
  const loads = ["plain", "spread"].map((kind) => ({ client: "pika" as const, queue: fresh(kind) }));
  for (const run of await failOver({ warren, nodes, loads, count: 6000 })) {
    expect(run).toMatchObject({ lost: 0, unexplained: 0 });
    expect(run.messages).toBeGreaterThanOrEqual(6000);
  }
});

testLibraries({
  pika: script(...PYTHON, "pika_rounds.py"),
  Celery: celery,
  "php-amqplib": script("php", "rounds.php"),
  bunny: script("/usr/bin/ruby", "rounds.rb"),
  "the Java client": script("/usr/bin/java", "--class-path", JARS.join(":"), "Rounds.java"),
});
