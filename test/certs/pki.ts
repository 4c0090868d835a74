/** Certificates, and traffic over them, for the TLS tests. */

import { X509Certificate } from "node:crypto";
import { once } from "node:events";
import { mkdtempSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { connect as connectTls } from "node:tls";
import { connect } from "amqplib";
import { vi } from "vitest";
import { caFileOf, createAuthority, generateKey, sign } from "../../src/certs/authority.ts";
import { privateKeyPem } from "../../src/certs/pem.ts";
import { createRequest, parseRequest, subjectFor } from "../../src/certs/x509.ts";
import { obtainProgram } from "../../src/dev/debian-packages.ts";
import { run } from "../../src/dev/child.ts";
import {
  ADMIN,
  onCleanup,
  type Rabbit,
  reservePort,
  startWarren,
  tempDir,
  until,
  type Warren,
} from "../support/index.ts";

export const DAY_MS = 86_400_000;
export const HOSTS = ["localhost", "127.0.0.1"];
export const read = (file: string) => readFileSync(file, "utf8");
export const serialOf = (pem: string) => new X509Certificate(pem).serialNumber;

export type Ca = Awaited<ReturnType<typeof makeCa>>;
export type Issued = Awaited<ReturnType<Ca["issue"]>>;

export async function makeCa(options: { name?: string; lifetimeMs?: number } = {}) {
  const dir = tempDir();
  const authority = await createAuthority(dir, options);
  const file = caFileOf(dir);
  const pem = read(file);

  /** `ageMs` turns the clock back meanwhile, so not in concurrent tests. `tls` is ready for a client's socket options. */
  async function issue(name: string, { hosts = [] as string[], lifetimeMs = DAY_MS, ageMs = 0 } = {}) {
    const privateKey = generateKey();
    const subject = subjectFor(name, hosts);
    const { publicKey } = await parseRequest(await createRequest(privateKey, subject));
    const clock = ageMs === 0 ? undefined : vi.spyOn(Date, "now").mockReturnValue(Date.now() - ageMs);
    const leaf = await sign(authority, publicKey, subject, lifetimeMs).finally(() => clock?.mockRestore());
    const [cert, key] = [leaf.toString(), privateKeyPem(privateKey)];
    const folder = mkdtempSync(join(dir, "issued-"));
    const files = { cert: join(folder, "tls.crt"), key: join(folder, "tls.key") };
    writeFileSync(files.cert, cert);
    writeFileSync(files.key, key);
    return { cert, key, files, leaf, serial: leaf.serialNumber, tls: { cert, key, ca: pem } };
  }

  return {
    dir,
    file,
    pem,
    authority,
    issue,
    issueServer: (more = {}) => issue("proxy", { hosts: HOSTS, ...more }),
  };
}

export async function openssl(args: string[], cwd?: string) {
  const { path, env } = await obtainProgram("openssl", ["openssl"]);
  return run([path, ...args], { env: { ...process.env, ...env }, cwd });
}

export async function startTlsWarren(node: Rabbit, tls: object, rest: object = {}) {
  const port = await reservePort();
  const configWith = (more: object = {}) => ({
    nodes: [node],
    ...rest,
    tls: { listen: port, ...tls, ...more },
  });
  const warren = await startWarren(configWith());
  return {
    warren,
    port,
    url: `amqps://${ADMIN.username}:${ADMIN.password}@localhost:${port}`,
    status: async () => (await certificatesOf(warren))[0],
    /** Resolves to the log's line on the outcome. */
    reload: async (more: object = {}) => {
      const seen = warren.logs.length;
      warren.reload(configWith(more));
      return until(() => warren.logs.slice(seen).find(({ msg }) => /^config (not )?reloaded/.test(msg)));
    },
  };
}

export async function certificatesOf(warren: Warren): Promise<Record<string, any>[]> {
  return (await warren.get("/api/certificates")).json();
}

export function logged(warren: Warren, msg: string, reason: RegExp, from = 0) {
  return until(
    () => warren.logs.slice(from).find((line) => line.msg.startsWith(msg) && reason.test(line.reason)),
    {
      what: `the log says "${msg}" with ${reason}`,
    },
  );
}

export const complaintsOf = (warren: Warren) =>
  warren.logs.filter(({ level }) => ["warn", "error"].includes(level));

/** Opens AMQP, and records why it closes. */
export async function open(url: string, options: object) {
  const connection = await connect(url, options);
  const closed = new Promise<string>((resolve) => connection.on("close", (error) => resolve(String(error))));
  connection.on("error", () => {});
  return { connection, closed, channel: await connection.createConfirmChannel() };
}

/** A TLS connection that the proxy has answered in AMQP, so it was let in. */
export async function greet(port: number, options: object) {
  const socket = connectTls({ host: "localhost", port, ...options });
  let session: Buffer | undefined;
  socket.on("session", (ticket) => (session = ticket));
  try {
    await once(socket, "secureConnect");
    const { serialNumber: serial } = socket.getPeerCertificate();
    socket.write("AMQP\x00\x00\x09\x01");
    await new Promise((resolve, reject) => {
      socket.on("data", resolve).on("error", reject);
      socket.on("close", () => reject(new Error("the proxy hung up")));
    });
    return { serial, session, resumed: socket.isSessionReused() };
  } finally {
    socket.destroy();
  }
}

/** Repeats a step until it is stopped, and keeps every failure. */
export function repeat(step: () => Promise<unknown>, pauseMs = 20) {
  const result = { done: 0, errors: [] as string[] };
  const stopped = new AbortController();
  const loop = (async () => {
    while (!stopped.signal.aborted) {
      await step().then(
        () => result.done++,
        (error) => result.errors.push(String(error)),
      );
      await sleep(pauseMs);
    }
  })();
  const stop = async () => {
    stopped.abort();
    await loop;
    return result;
  };
  onCleanup(stop);
  return { result, stop };
}

/** One lasting connection that publishes and reads back, and a stream of new ones. */
export async function startTraffic(url: string, options: () => object) {
  const { channel } = await open(url, options());
  const { queue } = await channel.assertQueue("", { exclusive: true });
  const messages = repeat(async () => {
    channel.sendToQueue(queue, Buffer.from("x"));
    await channel.waitForConfirms();
    if (!(await channel.get(queue, { noAck: true }))) throw new Error("a confirmed message is missing");
  });
  const handshakes = repeat(async () => (await connect(url, options())).close(), 50);
  return async () => {
    const [sent, shaken] = await Promise.all([messages.stop(), handshakes.stop()]);
    return { messages: sent.done, handshakes: shaken.done, errors: [...sent.errors, ...shaken.errors] };
  };
}
