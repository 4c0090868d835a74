import { once } from "node:events";
import { writeFileSync } from "node:fs";
import { connect as connectTcp } from "node:net";
import { join } from "node:path";
import { connect, credentials } from "amqplib";
import { beforeAll, expect, test } from "vitest";
import { socketOf } from "../../src/certs/dialer.ts";
import { Child, run } from "../../src/dev/child.ts";
import { obtainProgram } from "../../src/dev/debian-packages.ts";
import { ADMIN, type Rabbit, runCli, startNode, tempDir, until } from "../support/index.ts";
import { obtainPika } from "../support/pika.ts";
import {
  type Ca,
  complaintsOf,
  DAY_MS,
  greet,
  type Issued,
  logged,
  makeCa,
  open,
  openssl,
  read,
  startTlsWarren,
} from "./pki.ts";

let node: Rabbit;
let ca: Ca;
let server: Issued;
let billing: Issued;
beforeAll(async () => {
  [node, ca] = await Promise.all([startNode(), makeCa()]);
  [server, billing] = [await ca.issueServer(), await ca.issue("billing")];
  await node.api("PUT", "/users/invoices", { password: "pässword", tags: "" });
  await node.api("PUT", "/permissions/%2F/invoices", { configure: ".*", write: ".*", read: ".*" });
});

const logins = { billing: { username: "invoices", password: "pässword" } };
const start = (tls = {}, rest = {}) =>
  startTlsWarren(node, { ...server.files, clientCa: ca.file, logins, ...tls }, rest);
const external = ({ tls }: Issued) => ({ ...tls, credentials: credentials.external() });
const REFUSED = "TLS client refused";

const PIKA = `
import ssl, sys, pika
port, ca, cert, key = sys.argv[1:]
context = ssl.create_default_context(cafile=ca)
context.verify_flags |= ssl.VERIFY_X509_STRICT
context.load_cert_chain(cert, key)
options = pika.ConnectionParameters("localhost", int(port), ssl_options=pika.SSLOptions(context, "localhost"),
                                    credentials=pika.credentials.ExternalCredentials())
with pika.BlockingConnection(options) as connection:
    channel = connection.channel()
    channel.confirm_delivery()
    queue = channel.queue_declare("", exclusive=True).method.queue
    channel.basic_publish("", queue, b"from pika", pika.BasicProperties(user_id="invoices"))
    print(channel.basic_get(queue, auto_ack=True)[2].decode())
`;

test("pika, amqplib and openssl s_client connect with certificates that pass -x509_strict", async () => {
  const dir = tempDir();
  const [caDir, caFile] = [join(dir, "ca"), join(dir, "ca", "ca.pem")];
  const filesOf = (name: string) => ({ cert: join(dir, `${name}.pem`), key: join(dir, `${name}.key`) });
  const [own, app] = [filesOf("proxy"), filesOf("billing")];
  await runCli(["certs", "init", "--ca-dir", caDir]);
  await runCli([
    "certs",
    "issue",
    "proxy",
    "--host",
    "localhost,127.0.0.1",
    "--ca-dir",
    caDir,
    "--cert",
    own.cert,
  ]);
  await runCli(["certs", "issue", "billing", "--ca-dir", caDir, "--cert", app.cert]);
  const verify = (...args: string[]) => openssl(["verify", "-x509_strict", "-CAfile", caFile, ...args]);
  expect(await verify("-purpose", "sslserver", "-verify_ip", "127.0.0.1", own.cert)).toContain(": OK");
  expect(await verify("-purpose", "sslclient", app.cert)).toContain(": OK");
  await expect(verify("-purpose", "sslserver", app.cert)).rejects.toThrow(/purpose/);
  const { port, url, warren } = await start({ ...own, clientCa: caFile });

  const { channel } = await open(url, { ca: read(caFile), cert: read(app.cert), key: read(app.key) });
  const { queue } = await channel.assertQueue("", { exclusive: true });
  const body = Buffer.alloc(3_000_000, "large");
  channel.sendToQueue(queue, body);
  await channel.waitForConfirms();
  expect((await channel.get(queue)).content.equals(body)).toBe(true);

  const { python, env } = await obtainPika();
  const pika = [python, "-c", PIKA, String(port), caFile, app.cert, app.key];
  expect(await run(pika, { env })).toBe("from pika\n");

  const program = await obtainProgram("openssl", ["openssl"]);
  for (const version of ["-tls1_2", "-tls1_3"]) {
    const flags = ["-connect", `127.0.0.1:${port}`, "-CAfile", caFile, "-cert", app.cert, "-key", app.key];
    const strict = [
      "-x509_strict",
      "-verify_return_error",
      "-verify_hostname",
      "localhost",
      "-ign_eof",
      version,
    ];
    const script = String.raw`printf 'AMQP\000\000\011\001' | "$@"`;
    const child = new Child(["sh", "-c", script, "sh", program.path, "s_client", ...flags, ...strict], {
      env: { ...process.env, ...program.env },
    });
    await until(
      () => child.output.includes("PLAIN AMQPLAIN EXTERNAL") && child.output.includes("Verification: OK"),
    );
    await child.kill();
  }
  expect(complaintsOf(warren)).toEqual([]);
});

test("no certificate, another CA's and an expired one are refused, and the log says why", async () => {
  const { warren, port, status } = await start();
  const stranger = await (await makeCa()).issue("billing");
  const expired = await ca.issue("billing", { ageMs: 2 * DAY_MS });
  for (const maxVersion of ["TLSv1.2", "TLSv1.3"]) {
    for (const [tls, reason, identity] of [
      [{}, /sent no certificate/, undefined],
      [stranger.tls, /not from a CA in tls.clientCa/, "billing"],
      [expired.tls, /certificate expired at/, "billing"],
    ] as const) {
      const seen = warren.logs.length;
      await expect(greet(port, { ...tls, ca: ca.pem, maxVersion })).rejects.toThrow();
      const line = await logged(warren, REFUSED, reason, seen);
      expect([line.identity, line.address]).toEqual([identity, expect.stringContaining("127.0.0.1:")]);
    }
  }
  await expect(connect(`amqp://localhost:${port}`)).rejects.toThrow();
  await logged(warren, REFUSED, /does not speak TLS/);
  expect((await status()).refused).toEqual({
    no_certificate: 2,
    untrusted: 2,
    expired: 2,
    denied: 0,
    handshake: 1,
  });
});

test("denying an identity ends its connections and refuses new ones, and no one else's", async () => {
  const { warren, port, url, reload } = await start();
  const denied = await open(url, billing.tls);
  const other = await open(url, (await ca.issue("shipping")).tls);
  await reload({ deny: ["billing"] });
  expect(await denied.closed).toMatch(/320.*the identity 'billing' is denied/);
  await expect(greet(port, billing.tls)).rejects.toThrow();
  await logged(warren, REFUSED, /the identity 'billing' is denied/);
  await other.channel.checkExchange("amq.direct");
  await reload({ deny: [] });
  await greet(port, billing.tls);
});

test("EXTERNAL logs a mapped identity in as its broker user, and an unmapped one may use only PLAIN", async () => {
  const { warren, port, url } = await start();
  const { channel } = await open(`amqps://localhost:${port}`, external(billing));
  // RabbitMQ checks user_id against the login.
  channel.publish("", "nowhere", Buffer.from(""), { userId: "invoices" });
  await channel.waitForConfirms();

  for (const name of ["shipping", "constructor"]) {
    const unmapped = await ca.issue(name);
    await expect(connect(url, external(unmapped))).rejects.toThrow(/403.*no login is mapped to the identity/);
    await open(url, unmapped.tls);
  }
  await expect(connect(url.replace(ADMIN.password, "wrong"), billing.tls)).rejects.toThrow(/403/);
  expect(JSON.stringify(warren.logs) + (await (await warren.get("/api/certificates")).text())).not.toMatch(
    /pässword|PRIVATE/,
  );
});

test("what a client publishes just before it hangs up is not lost in TLS", async () => {
  const { url } = await start();
  const { connection, channel: observer } = await open(url, billing.tls);
  const { queue } = await observer.assertQueue("parting");
  const publisher = (await connect(url, billing.tls)).on("error", () => {});
  const channel = await publisher.createChannel();
  for (let count = 1; count < 2000; count++) channel.sendToQueue(queue, Buffer.alloc(10_000));
  const socket = socketOf(publisher);
  const write = socket.write.bind(socket);
  // amqplib cannot say when its own buffers are empty.
  socket.write = (bytes: Buffer) => (bytes.includes("the last") ? !socket.end(bytes) : write(bytes));
  channel.sendToQueue(queue, Buffer.from("the last"));
  await until(async () => (await observer.checkQueue(queue)).messageCount === 2000);
  expect(await observer.deleteQueue(queue)).toEqual({ messageCount: 2000 });
  await connection.close();
});

test("without clientCa no certificate is asked for, and adding it closes those who have none", async () => {
  const { url, reload } = await start({ clientCa: undefined, logins: undefined });
  const { closed } = await open(url, { ca: ca.pem });
  await expect(connect(url, external(billing))).rejects.toThrow(/mechanism/);
  await reload({ clientCa: ca.file });
  expect(await closed).toMatch(/320.*no certificate/);
});

test("a chain through an intermediate CA, from another tool, is accepted under its URI", async () => {
  const dir = tempDir();
  const make = (name: string, subject: string, ...more: string[]) =>
    openssl(
      [
        "req",
        "-x509",
        "-config",
        "/dev/null",
        "-newkey",
        "rsa:2048",
        "-nodes",
        "-subj",
        subject,
        "-keyout",
        `${name}.key`,
        "-out",
        name,
        ...more,
      ],
      dir,
    );
  const isCa = ["-addext", "basicConstraints=critical,CA:TRUE"];
  await make("root", "/CN=Root", ...isCa);
  await make("middle", "/CN=Middle", ...isCa, "-CA", "root", "-CAkey", "root.key");
  const id = "spiffe://example.org/billing";
  await make(
    "leaf",
    "/O=Acme",
    "-addext",
    `subjectAltName=URI:${id}`,
    "-CA",
    "middle",
    "-CAkey",
    "middle.key",
  );
  const text = (name: string) => read(join(dir, name));
  const clientCa = join(dir, "trust");
  writeFileSync(clientCa, text("root") + ca.pem);
  const { url } = await start({ clientCa, logins: { [id]: logins.billing } });

  const tls = { ca: ca.pem, cert: text("leaf") + text("middle"), key: text("leaf.key") };
  const { closed } = await open(url, { ...tls, credentials: credentials.external() });
  writeFileSync(clientCa, ca.pem);
  expect(await closed).toMatch(/its CA is no longer trusted/);
});

test.concurrent(
  "Q8: health checks log nothing, a PROXY header comes before TLS, and a stalled handshake is ended",
  async () => {
    const { warren, port } = await start({}, { proxyProtocol: { from: ["127.0.0.1"] } });
    const HEADER = "PROXY TCP4 203.0.113.9 127.0.0.1 4000 5671\r\n";
    const dial = async (bytes: string) => {
      const socket = connectTcp(port, "127.0.0.1").on("error", () => {});
      await once(socket, "connect");
      await new Promise((resolve) => socket.write(bytes, resolve));
      return socket;
    };
    for (let check = 0; check < 60; check++) {
      const socket = await dial(check % 3 === 0 ? HEADER : "");
      if (check % 2 === 0) socket.resetAndDestroy();
      else socket.end();
    }
    const stalled = await dial(`${HEADER}\x16\x03\x01`);
    await greet(port, { ...billing.tls, socket: await dial(HEADER) });
    await once(stalled.resume(), "close");
    await logged(warren, REFUSED, /handshake took more than 10 s/);
    expect(complaintsOf(warren)).toMatchObject([{ address: "203.0.113.9:4000" }]);
  },
);

test.concurrent(
  "an expired certificate cannot resume a session, though its open connection stays",
  async () => {
    const { warren, port, url } = await start();
    const brief = await ca.issue("brief", { lifetimeMs: 10_000 });
    const versions = [{ maxVersion: "TLSv1.2" }, { maxVersion: "TLSv1.3" }];
    const sessions = await Promise.all(versions.map((version) => greet(port, { ...brief.tls, ...version })));
    const { channel } = await open(url, brief.tls);
    await until(() => Date.now() > Date.parse(brief.leaf.validTo));

    for (const [index, { session }] of sessions.entries()) {
      expect(session).toBeDefined();
      const seen = warren.logs.length;
      await expect(greet(port, { ...brief.tls, ...versions[index], session })).rejects.toThrow();
      await logged(warren, REFUSED, /certificate expired at/, seen);
      await expect(greet(port, { ca: ca.pem, ...versions[index], session })).rejects.toThrow();
    }
    await channel.checkExchange("amq.direct");
  },
);
