/** The servers that are compared, and the means of capping them. */

import { once } from "node:events";
import { readFileSync, writeFileSync } from "node:fs";
import { connect } from "node:net";
import { join } from "node:path";
import { Worker } from "node:worker_threads";
import { Child, run } from "../../src/dev/child.ts";
import { obtainProgram } from "../../src/dev/debian-packages.ts";
import { onCleanup, reservePort, tempDir, until } from "../../test/support/index.ts";

/** A self-signed certificate for 127.0.0.1, and one file with it and its key. */
export async function makeCertificate() {
  const { path, env } = await obtainProgram("openssl", ["openssl"]);
  const [cert, key, both] = ["cert", "key", "both"].map((name) => join(tempDir(), `${name}.pem`));
  const request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 30 -subj /CN=bench";
  await run(
    [path, ...request.split(" "), "-addext", "subjectAltName=IP:127.0.0.1", "-out", cert, "-keyout", key],
    {
      env: { ...process.env, ...env },
    },
  );
  const ca = readFileSync(cert, "utf8");
  writeFileSync(both, ca + readFileSync(key, "utf8"));
  return { cert, key, both, ca };
}

/** HAProxy in TCP mode with its defaults, on a plain port and a TLS one. */
export async function startHaproxy(brokerPort: number, pemFile: string) {
  const { path, env } = await obtainProgram("haproxy", ["haproxy"]);
  const [port, tlsPort, file] = [await reservePort(), await reservePort(), join(tempDir(), "haproxy.cfg")];
  const lines = [
    "defaults\n  mode tcp\n  timeout connect 5s\n  timeout client 1h\n  timeout server 1h\n  maxconn 1000",
    `listen amqp\n  bind 127.0.0.1:${port}\n  bind 127.0.0.1:${tlsPort} ssl crt ${pemFile}`,
    `  server a 127.0.0.1:${brokerPort}\n`,
  ];
  writeFileSync(file, lines.join("\n"));
  const child = new Child([path, "-db", "-f", file], { env: { ...process.env, ...env } });
  onCleanup(() => child.kill());
  await until(async () => {
    const socket = connect(port, "127.0.0.1");
    await once(socket, "connect");
    return socket.destroy();
  });
  return { port, tlsPort, pid: child.pid };
}

/** Lets each process run for 5 ms at a time, in turn, for one of `parts` parts of a core. Returns the way to end that. */
export function capToPartOfCore(pids: number[], parts: number) {
  const stop = new Int32Array(new SharedArrayBuffer(4));
  const source = `
    const { pids, parts, stop } = require("node:worker_threads").workerData;
    for (const pid of pids) process.kill(pid, "SIGSTOP");
    // Far apart, or one would share the cores with the burst of work that the last has just given the others.
    const turns = new Map(pids.map((pid, index) => [Math.floor((index * parts) / pids.length), pid]));
    for (let slot = 0; !stop[0]; slot = (slot + 1) % parts) {
      if (turns.has(slot)) process.kill(turns.get(slot), "SIGCONT");
      Atomics.wait(stop, 0, 0, 5);
      if (turns.has(slot)) process.kill(turns.get(slot), "SIGSTOP");
    }
    for (const pid of pids) process.kill(pid, "SIGCONT");`;
  const worker = new Worker(source, { eval: true, execArgv: [], workerData: { pids, parts, stop } });
  return async () => {
    Atomics.store(stop, 0, 1);
    await once(worker, "exit");
  };
}
