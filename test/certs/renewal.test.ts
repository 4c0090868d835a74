import { rmSync, statSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { connect as connectAmqp } from "amqplib";
import { beforeAll, expect, test } from "vitest";
import { createToken } from "../../src/certs/tokens.ts";
import { obtainProgram } from "../../src/dev/debian-packages.ts";
import { connect, type ConnectOptions, type Status } from "../../src/sdk/index.ts";
import { ADMIN, onCleanup, type Rabbit, reservePort, startNode, tempDir, until } from "../support/index.ts";
import {
  type Ca,
  complaintsOf,
  DAY_MS,
  greet,
  HOSTS,
  type Issued,
  logged,
  makeCa,
  read,
  repeat,
  serialOf,
  startTlsWarren,
} from "./pki.ts";

const LIFETIME_S = Number(process.env.WARREN_TEST_CERT_SECONDS ?? 12);
const RENEWALS = 5;

let node: Rabbit;
let ca: Ca;
/** An hour from expiry, so they are due. */
let due: { server: Issued; client: Issued };
beforeAll(async () => {
  [node, ca] = await Promise.all([startNode(), makeCa()]);
  const ageMs = DAY_MS - 3_600_000;
  due = { server: await ca.issueServer({ ageMs }), client: await ca.issue("billing", { ageMs }) };
});

const logins = { billing: ADMIN };

/** Sends to itself without a pause. With no login in the URL, the certificate is the login. */
async function startSdkTraffic(port: number, tls: ConnectOptions["tls"]) {
  const mq = await connect({ url: `amqps://localhost:${port}`, tls });
  onCleanup(() => mq.close({ timeout: 0 }));
  const statuses: Status[] = [];
  let received = 0;
  const queue = `renewal-${port}`;
  mq.on("status", (status) => statuses.push(status));
  await mq.consumeMessage(queue, () => received++);
  const sends = repeat(() => mq.sendMessage(queue, "x"));
  return {
    seen: (type: Status["type"]) => statuses.filter((status) => status.type === type),
    sends: sends.result,
    async stop() {
      const { done, errors } = await sends.stop();
      await until(() => received === done);
      await mq.close();
      return { messages: done, errors };
    },
  };
}

test.concurrent(
  `with ${LIFETIME_S}-second certificates, the proxy and an SDK client renew five times under traffic`,
  { timeout: 60_000 + 10_000 * LIFETIME_S },
  async () => {
    const dir = tempDir();
    const listen = await reservePort();
    const own = { cert: join(dir, "proxy.pem"), key: join(dir, "proxy.key") };
    const { warren, port, url, status } = await startTlsWarren(node, {
      ...own,
      clientCa: ca.file,
      renew: { caDir: ca.dir, name: "proxy", hosts: HOSTS, lifetime: `${LIFETIME_S}s` },
      selfService: { listen, caDir: ca.dir },
      logins,
    });
    const grant = { name: "billing", hosts: [], lifetimeMs: LIFETIME_S * 1000 };
    const renew = {
      url: `https://localhost:${listen}`,
      token: await createToken(ca.authority, grant, 60_000),
    };
    const file = join(dir, "billing.pem");
    const sdk = await startSdkTraffic(port, { ca: ca.file, cert: file, key: file, renew });
    const firstKey = read(file).split("BEGIN PRIVATE")[1];
    // Any moment without a valid certificate, on either side, would fail one of these.
    const handshakes = repeat(async () => {
      const pem = read(file);
      await (await connectAmqp(url, { ca: ca.pem, cert: pem, key: pem })).close();
    }, 100);

    // The proxy's count includes its first certificate.
    await until(
      async () => sdk.seen("certificate-renewed").length >= RENEWALS && (await status()).renewals > RENEWALS,
      {
        timeoutMs: 30_000 + 8000 * LIFETIME_S,
        intervalMs: 250,
      },
    );
    const [shaken, sent] = [await handshakes.stop(), await sdk.stop()];
    const proxy = await status();
    if (process.env.WARREN_TEST_CERT_SECONDS) {
      console.log({ proxy: proxy.renewals - 1, sdk: sdk.seen("certificate-renewed").length, sent, shaken });
    }
    expect([
      ...shaken.errors,
      ...sent.errors,
      ...sdk.seen("certificate-failed"),
      ...sdk.seen("disconnected"),
    ]).toEqual([]);
    expect(Math.min(shaken.done, sent.messages)).toBeGreaterThan(RENEWALS);
    expect(complaintsOf(warren)).toEqual([]);
    expect(read(file)).not.toContain(firstKey);
    expect([own.key, file].map((path) => statSync(path).mode & 0o777)).toEqual([0o600, 0o600]);
  },
);

test.concurrent(
  "with the issuer down, both keep serving, retry and report, and renew once it is back",
  async () => {
    const dir = tempDir();
    const down = join(dir, "down");
    writeFileSync(down, "");
    const { path } = await obtainProgram("openssl", ["openssl"]);
    const signing = `${path} x509 -req -CA ${ca.file} -CAkey ${ca.dir}/ca.key -days 1 -copy_extensions copy`;
    const command = `if [ -e ${down} ]; then echo "the vault is sealed" >&2; exit 2; fi; ${signing}`;
    const tls = { ...due.server.files, clientCa: ca.file, renew: { command }, logins };
    const { warren, port, status } = await startTlsWarren(node, tls);

    const listen = await reservePort();
    const sdk = await startSdkTraffic(port, {
      ca: ca.file,
      ...due.client.files,
      renew: { url: `https://localhost:${listen}` },
    });
    await until(
      async () => sdk.seen("certificate-failed").length >= 2 && (await status()).renewalFailures >= 2,
    );
    expect(sdk.seen("certificate-failed")[0]).toMatchObject({
      error: {
        code: "CERTIFICATE",
        message: expect.stringMatching(/tls\.crt is not renewed: cannot reach the issuer.*ECONNREFUSED/),
      },
    });
    await logged(warren, "certificate not renewed", /ended with 2: the vault is sealed/);
    expect((await status()).renewalError).toMatch(/the vault is sealed/);
    expect((await greet(port, due.client.tls)).serial).toBe(due.server.serial);
    expect(sdk.sends.done).toBeGreaterThan(0);

    rmSync(down);
    await startTlsWarren(node, {
      ...(await ca.issueServer()).files,
      clientCa: ca.file,
      selfService: { listen, caDir: ca.dir },
    });
    await until(async () => sdk.seen("certificate-renewed").length === 1 && (await status()).renewals === 1);
    expect(await status()).toMatchObject({
      renewalError: null,
      certificate: { identity: "proxy", hosts: HOSTS },
    });
    expect((await greet(port, due.client.tls)).serial).toBe(serialOf(read(due.server.files.cert)));
    expect(serialOf(read(due.client.files.cert))).not.toBe(due.client.serial);
    expect((await sdk.stop()).errors).toEqual([]);
  },
);

test.concurrent("the SDK reconnects with the files of that moment, and says why it is refused", async () => {
  const other = await makeCa();
  const trust = join(tempDir(), "trust.pem");
  writeFileSync(trust, ca.pem + other.pem);
  const { port, url } = await startTlsWarren(node, {
    ...(await ca.issueServer()).files,
    clientCa: trust,
    logins,
  });
  const [first, second] = [await other.issue("billing"), await ca.issue("billing")];
  const sdk = await startSdkTraffic(port, { ca: ca.file, ...first.files });
  writeFileSync(first.files.cert, second.cert);
  writeFileSync(first.files.key, second.key);
  await until(() => sdk.seen("certificate-reloaded").length > 0);
  writeFileSync(trust, ca.pem);
  await until(() => sdk.seen("disconnected").length === 2 && sdk.seen("connected").length === 3);
  expect((await sdk.stop()).errors).toEqual([]);

  const unmapped = { ca: ca.file, ...(await ca.issue("shipping")).files };
  for (const [options, code, message] of [
    [
      { url: `amqps://localhost:${port}`, tls: unmapped },
      "LOGIN_REFUSED",
      /refused the certificate as a login/,
    ],
    [{ url, tls: { ca: ca.file } }, "UNREACHABLE", /may need a client certificate/],
    [{ url, tls: { ...unmapped, ca: other.file } }, "UNREACHABLE", /unable to verify|self-signed/],
    [{ url, tls: { ...unmapped, key: second.files.key } }, "CERTIFICATE", /tls\.crt: .* does not match/],
    [{ url, tls: { cert: second.cert, key: second.key } }, "INVALID_OPTION", /^tls.cert must be the path/],
    [{ url: node.url, tls: unmapped }, "INVALID_OPTION", /amqps:/],
  ] as const) {
    await expect(connect(options)).rejects.toMatchObject({ code, message: expect.stringMatching(message) });
  }
});
