import fs from "node:fs";
import { join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { beforeAll, expect, test } from "vitest";
import { type Rabbit, reservePort, runCli, startNode, tempDir, until } from "../support/index.ts";
import {
  type Ca,
  DAY_MS,
  greet,
  HOSTS,
  type Issued,
  logged,
  makeCa,
  open,
  read,
  startTlsWarren,
  startTraffic,
} from "./pki.ts";

let node: Rabbit;
let ca: Ca;
let client: Issued;
beforeAll(async () => {
  [node, ca] = await Promise.all([startNode(), makeCa()]);
  client = await ca.issue("billing");
});

const A_MOMENT_MS = 400;

/** Every version of a file has the same size and times. */
function put(file: string, text: string) {
  fs.writeFileSync(file, text.padEnd(2048, "\n"));
  fs.utimesSync(file, 1_700_000_000, 1_700_000_000);
}

const WRITERS = {
  overwrite: (dir: string, name: string, text: string) => put(join(dir, name), text),
  rename(dir: string, name: string, text: string) {
    put(join(dir, "new"), text);
    fs.renameSync(join(dir, "new"), join(dir, name));
  },
  "symlink swap"(dir: string, name: string, text: string) {
    const data = join(dir, "..data");
    const old = fs.existsSync(data) ? fs.realpathSync(data) : undefined;
    const next = fs.mkdtempSync(join(dir, "..version-"));
    for (const file of old ? fs.readdirSync(old) : []) put(join(next, file), read(join(data, file)));
    put(join(next, name), text);
    fs.symlinkSync(next, `${data}_tmp`);
    fs.renameSync(`${data}_tmp`, data);
    if (!fs.existsSync(join(dir, name))) fs.symlinkSync(join("..data", name), join(dir, name));
    if (old) fs.rmSync(old, { recursive: true });
  },
};

test.concurrent.each(Object.entries(WRITERS))(
  "K1: the same name, size and mtime, three times by %s",
  async (how, write) => {
    const dir = tempDir();
    const first = await ca.issueServer();
    for (const part of ["cert", "key"] as const) write(dir, part, first[part]);
    const files = { cert: join(dir, "cert"), key: join(dir, "key") };
    const stats = () =>
      Object.values(files).map((file) => [fs.statSync(file).size, fs.statSync(file).mtimeMs]);
    const before = stats();
    const { port, url, status } = await startTlsWarren(node, { ...files, clientCa: ca.file });
    const stopTraffic = await startTraffic(url, () => client.tls);

    const tookMs = [];
    for (const [one, other] of [
      ["key", "cert"],
      ["cert", "key"],
      ["key", "cert"],
    ] as const) {
      const next = await ca.issueServer();
      write(dir, one, next[one]);
      await sleep(A_MOMENT_MS);
      write(dir, other, next[other]);
      const writtenMs = performance.now();
      expect(stats()).toEqual(before);
      await until(async () => (await greet(port, client.tls)).serial === next.serial, { intervalMs: 50 });
      tookMs.push(Math.round(performance.now() - writtenMs));
    }

    const traffic = await stopTraffic();
    if (process.env.WARREN_TEST_LOG) console.log(how, { tookMs, ...traffic });
    expect(traffic.errors).toEqual([]);
    expect(Math.min(traffic.messages, traffic.handshakes)).toBeGreaterThan(3);
    expect(await status()).toMatchObject({ reloads: 3, reloadError: null });
  },
);

test("broken files never replace good ones, and show in the log, the status and the metrics", async () => {
  const good = await ca.issueServer();
  const expired = await ca.issueServer({ ageMs: 2 * DAY_MS });
  const clientCa = join(tempDir(), "ca.pem");
  const restore = () => write({ cert: good.cert, key: good.key, ca: ca.pem });
  const write = (texts: Record<string, string>) => {
    for (const [part, text] of Object.entries(texts))
      fs.writeFileSync({ ...good.files, ca: clientCa }[part]!, text);
  };
  restore();
  const { warren, port, url, status, reload } = await startTlsWarren(node, { ...good.files, clientCa });
  const stopTraffic = await startTraffic(url, () => client.tls);

  // Noticed with no signal.
  write({ cert: "" });
  await logged(warren, "certificate files not reloaded", /tls\.crt: it is empty/);
  const shown = await runCli(["status", "--admin", String(warren.adminPort)]);
  expect(shown.stdout).toContain(`tls: not reloaded: ${good.files.cert}: it is empty`);
  expect(shown.stdout).toContain('tls: certificate "proxy" expires');
  const metrics = await (await warren.get("/metrics")).text();
  const expiry = Date.parse(good.leaf.validTo) / 1000;
  expect(metrics).toContain(`warren_certificate_expiry_time_seconds{use="tls.cert"} ${expiry}\n`);
  expect(metrics).toContain('warren_certificate_failing{use="tls.cert"} 1\n');
  expect(metrics).toContain('warren_certificate_reloads_total{files="listener",outcome="failed"} 1\n');

  for (const [texts, error] of [
    [{ cert: good.cert.slice(0, 300) }, /tls\.crt: it is truncated/],
    [{ cert: expired.cert, key: expired.key }, /tls\.crt: the certificate expired at/],
    [{ key: expired.key }, /tls\.crt: the certificate does not match the key in .*tls\.key/],
    [{ ca: "" }, /ca\.pem: it is empty/],
  ] as const) {
    restore();
    write(texts);
    await reload();
    expect((await status()).reloadError).toMatch(error);
    expect((await greet(port, client.tls)).serial).toBe(good.serial);
  }

  restore();
  await reload();
  expect(await status()).toMatchObject({
    reloadError: null,
    reloads: 0,
    certificate: { serial: good.serial },
  });
  expect((await stopTraffic()).errors).toEqual([]);
});

test("a config whose new files are broken changes nothing, and one with good files takes them", async () => {
  const [first, second] = [await ca.issueServer(), await ca.issueServer()];
  const { port, reload } = await startTlsWarren(node, { ...first.files, clientCa: ca.file });
  expect((await reload({ cert: second.files.cert, deny: ["billing"] })).reason).toMatch(/does not match/);
  expect((await reload({ listen: await reservePort() })).reason).toMatch(/needs a restart/);
  expect((await greet(port, client.tls)).serial).toBe(first.serial);
  await reload(second.files);
  expect((await greet(port, client.tls)).serial).toBe(second.serial);
});

test("a CA is rotated in three steps, and only connections from the old one are closed", async () => {
  // With one name for both, only the keys tell them apart.
  const [old, fresh] = [await makeCa({ name: "Root" }), await makeCa({ name: "Root" })];
  const dir = tempDir();
  const trust = join(dir, "trust.pem");
  fs.writeFileSync(trust, old.pem);
  const [server, app, laggard] = [
    await old.issueServer(),
    await old.issue("app"),
    await old.issue("laggard"),
  ];
  const listen = await reservePort();
  const { url, port, status, reload } = await startTlsWarren(node, {
    ...server.files,
    clientCa: trust,
    renew: { caDir: old.dir, hosts: HOSTS },
    selfService: { listen, caDir: old.dir },
  });
  const left = await open(url, laggard.tls);

  fs.writeFileSync(trust, old.pem.trim() + fresh.pem);
  await until(async () => (await status()).authorities.length === 2);

  await reload({
    renew: { caDir: fresh.dir },
    selfService: { listen, caDir: fresh.dir, previousCa: old.file },
  });
  const renew = (file: string, ...issuer: string[]) => runCli(["certs", "renew", file, "--force", ...issuer]);
  expect(await renew(server.files.cert, "--ca-dir", fresh.dir)).toMatchObject({ code: 0 });
  expect(await renew(app.files.cert, "--url", `https://localhost:${listen}`, "--ca", trust)).toMatchObject({
    code: 0,
  });
  const renewed = { cert: read(app.files.cert), key: app.key, ca: fresh.pem };
  await until(() => greet(port, renewed));
  const moved = await open(url, renewed);
  await expect.poll(async () => (await status()).authorities.map(({ clients }) => clients)).toEqual([1, 1]);

  fs.writeFileSync(trust, fresh.pem);
  expect(await left.closed).toMatch(/320.*its CA is no longer trusted/);
  await expect(greet(port, { ...laggard.tls, ca: fresh.pem })).rejects.toThrow();
  await moved.channel.checkExchange("amq.direct");
});
