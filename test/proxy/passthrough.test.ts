/** AMQP 1.0 on the same port. */

import { once } from "node:events";
import { connect as connectSocket } from "node:net";
import rhea from "rhea";
import { beforeAll, expect, onTestFinished, test } from "vitest";
import {
  AMQP_1_0_HEADER,
  encodeOutcome,
  encodePlainInit,
  OFFER_OF_PLAIN,
  SASL_HEADER,
} from "../../src/amqp/sasl.ts";
import { proxyHeader } from "../../src/support/proxy-header.ts";
import { makeCa, startTlsWarren } from "../certs/pki.ts";
import { Relay } from "../fleet/relay.ts";
import { ADMIN, type Rabbit, startNodes, startWarren, until, type Warren } from "../support/index.ts";
import { declare, open, range } from "./fleet.ts";

let a: Rabbit;
let b: Rabbit;
let warren: Warren;
beforeAll(async () => {
  [a, b] = await startNodes(2, { plugins: ["rabbitmq_amqp1_0"] });
  warren = await startWarren({ nodes: [a] });
});

async function connect(port: number, options: object = ADMIN) {
  const connection = rhea
    .create_container()
    .connect({ host: "127.0.0.1", port, reconnect: false, ...options });
  const closed = new Promise((resolve) => connection.on("disconnected", resolve));
  connection.on("error", () => {}).on("connection_error", () => {});
  onTestFinished(() => connection.close());
  const isOpen = await Promise.race([
    once(connection, "connection_open").then(Boolean, () => false),
    closed.then(() => false),
  ]);
  return { connection, closed, isOpen };
}

/** Sends these bytes, and resolves to all that comes back until Warren hangs up. */
async function say(port: number, ...parts: Buffer[]) {
  const socket = connectSocket(port, "127.0.0.1");
  const answer: Buffer[] = [];
  socket.on("data", (chunk: Buffer) => answer.push(chunk)).write(Buffer.concat(parts));
  await once(socket, "close");
  return Buffer.concat(answer);
}

const plain = (username: string, password: string) =>
  encodePlainInit(Buffer.from(`\0${username}\0${password}`));
const answerWith = (code: number) => Buffer.concat([SASL_HEADER, OFFER_OF_PLAIN, encodeOutcome(code)]);

test("messages pass both ways, whole and in order, also when they are more than the buffers hold", async () => {
  const queue = await declare(await open({}, warren.port), "shared");
  const { connection } = await connect(warren.port);
  const bodies = range(40).map((index) => Buffer.alloc(200_000, `${index};`));
  const received: Buffer[] = [];
  const sender = connection.open_sender(`/amq/queue/${queue}`);
  await once(sender, "sendable");
  for (const body of bodies) sender.send({ body: rhea.message.data_section(body) });
  connection
    .open_receiver(`/amq/queue/${queue}`)
    .on("message", ({ message }) => received.push(message.body.content));
  await until(() => received.length === bodies.length);
  expect(received.every((body, index) => body.equals(bodies[index]))).toBe(true);
});

test("only a right password gets in: not ANONYMOUS, EXTERNAL, no SASL, or a second exchange", async () => {
  const init = plain(ADMIN.username, ADMIN.password);
  const initWith = (mechanism: string) => {
    const fields = Buffer.from([0xa3, mechanism.length, ...Buffer.from(mechanism), 0xa0, 0]);
    return Buffer.from([
      0,
      0,
      0,
      14 + fields.length,
      2,
      1,
      0,
      0,
      0,
      0x53,
      0x41,
      0xc0,
      fields.length + 1,
      2,
      ...fields,
    ]);
  };
  expect((await connect(warren.port, { ...ADMIN, password: "wrong" })).isOpen).toBe(false);
  expect((await connect(warren.port, { username: "anonymous" })).isOpen).toBe(false);
  expect((await connect(warren.port, {})).isOpen).toBe(false);
  expect(await say(warren.port, AMQP_1_0_HEADER)).toEqual(SASL_HEADER);
  for (const frame of [initWith("ANONYMOUS"), initWith("EXTERNAL"), initWith("PLAIN"), Buffer.alloc(8)])
    expect(await say(warren.port, SASL_HEADER, frame, AMQP_1_0_HEADER)).toEqual(answerWith(1));
  await say(warren.port, SASL_HEADER, init, SASL_HEADER, initWith("ANONYMOUS"));
  await until(() => warren.logs.some(({ reason }) => reason === "it did not go on with AMQP 1.0"));
  expect(JSON.stringify(warren.logs)).not.toContain(ADMIN.password);
});

test("a user in loopbackUsers is refused from another machine", async () => {
  const behind = await startWarren({ nodes: [a], proxyProtocol: { from: ["127.0.0.1"] } });
  const from = (host: string) => Buffer.from(proxyHeader({ host, port: 40_000 }, behind.port));
  const login = [SASL_HEADER, plain("guest", "guest"), Buffer.alloc(8)];
  expect(await say(behind.port, from("192.0.2.7"), ...login)).toEqual(answerWith(1));
  await say(behind.port, from("127.0.0.1"), ...login);
  const reasons = () =>
    behind.logs.flatMap(({ msg, reason }) => (msg === "AMQP 1.0 client refused" ? reason : []));
  await expect
    .poll(reasons)
    .toEqual(["its user can only connect via localhost", "it did not go on with AMQP 1.0"]);
  await behind.kill();
});

test("over TLS a client needs its certificate and a password, and is closed once it is denied", async () => {
  const ca = await makeCa();
  const [server, client] = [await ca.issueServer(), await ca.issue("billing")];
  const files = { ...server.files, clientCa: ca.file, logins: { billing: ADMIN } };
  const { warren: secure, port, reload } = await startTlsWarren(a, files);
  const tls = { transport: "tls", servername: "localhost", ca: ca.pem };
  const certified = { ...tls, cert: client.cert, key: client.key };
  expect((await connect(port, { ...tls, ...ADMIN })).isOpen).toBe(false);
  expect((await connect(port, { ...certified, enable_sasl_external: true })).isOpen).toBe(false);
  const { isOpen, closed } = await connect(port, { ...certified, ...ADMIN });
  expect(isOpen).toBe(true);
  await reload({ deny: ["billing"] });
  await closed;
  await secure.kill();
});

test("a client waits out a pause of the only broker, on the same connection", async () => {
  const queue = await declare(await open({}, warren.port), "shared");
  const { connection, closed } = await connect(warren.port);
  const sender = connection.open_sender(`/amq/queue/${queue}`);
  await once(sender, "sendable");
  const events: string[] = [];
  sender.on("accepted", () => events.push("accepted"));
  void closed.then(() => events.push("closed"));
  a.freeze();
  try {
    await warren.untilState("a", "down");
    sender.send({ body: "during the pause" });
  } finally {
    a.thaw();
  }
  await warren.untilState("a", "up");
  sender.send({ body: "after it" });
  await expect.poll(() => events).toEqual(["accepted", "accepted"]);
});

test("a client is closed when the home moves, and its next connection goes to the new one", async () => {
  const relay = await Relay.to(a);
  await warren.kill();
  warren = await startWarren({ nodes: [relay.entry, b] });
  await until(async () => (await warren.nodes()).every(({ stale }) => !stale));
  const { isOpen, closed } = await connect(warren.port);
  expect(isOpen).toBe(true);
  relay.cut();
  await closed;
  expect((await connect(warren.port)).isOpen).toBe(true);
});
