import { chmodSync, rmSync, statSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { beforeAll, describe, expect, test } from "vitest";
import { askCommand } from "../../src/certs/issuers.ts";
import type { TlsOptions } from "../../src/certs/options.ts";
import { renewalTimeMs, retryDelayMs } from "../../src/certs/schedule.ts";
import { type CertificateEvent, CertificateStore } from "../../src/certs/store.ts";
import { loadConfig, parseConfig } from "../../src/config/config.ts";
import { run } from "../../src/dev/child.ts";
import { isRunning, onCleanup, reservePort, runCli, tempDir, until } from "../support/index.ts";
import { type Ca, DAY_MS, HOSTS, type Issued, makeCa, openssl, read, serialOf } from "./pki.ts";

let ca: Ca;
let second: Ca;
let good: Issued;
let expired: Issued;
beforeAll(async () => {
  [ca, second] = [await makeCa(), await makeCa()];
  [good, expired] = [await ca.issueServer(), await ca.issueServer({ ageMs: 2 * DAY_MS })];
});

function write(texts: Partial<Record<"cert" | "key" | "ca", string | Buffer>> = {}) {
  const dir = tempDir();
  const files = { cert: join(dir, "tls.crt"), key: join(dir, "tls.key"), ca: join(dir, "ca.crt") };
  const all = { cert: good.cert, key: good.key, ca: ca.pem + second.pem, ...texts };
  for (const part of ["cert", "key", "ca"] as const) writeFileSync(files[part], all[part]);
  return files;
}

async function open(options: TlsOptions) {
  const store = await CertificateStore.open(options, "server");
  onCleanup(() => store.close());
  const events: CertificateEvent[] = [];
  store.subscribe((event) => events.push(event));
  return Object.assign(store, { events });
}

const der = (pem: string) =>
  Buffer.concat([...pem.matchAll(/-----\n([^-]+)-----END/g)].map(([, body]) => Buffer.from(body, "base64")));

describe("reading", () => {
  test.each<[string, (pem: string) => string | Buffer]>([
    ["CRLF", (pem) => pem.replaceAll("\n", "\r\n")],
    ["text before it", (pem) => `Bag Attributes\n    friendlyName: é\n-------\n${pem}`],
    ["no final newline", (pem) => pem.trim()],
    ["blocks joined with no newline", (pem) => pem.replaceAll("-----\n-----", "----------")],
    ["a byte order mark", (pem) => `\ufeff${pem}`],
    ["UTF-16", (pem) => Buffer.from(`\ufeff${pem}`, "utf16le")],
    ["UTF-16, big end first", (pem) => Buffer.from(`\ufeff${pem}`, "utf16le").swap16()],
    ["its armour taken off, as DER,", der],
    ["indentation and blank lines", (pem) => pem.replaceAll("\n", " \n\n  ")],
  ])("PEM with %s loads like a clean one", async (_, save) => {
    const store = await open(
      write({ cert: save(good.cert), key: save(good.key), ca: save(ca.pem + second.pem) }),
    );
    expect(store.material.options).toEqual((await open(write())).material.options);
  });

  test("keys and chains load in the forms that cert-manager, step and Vault write", async () => {
    const dir = tempDir();
    for (const generate of [
      ["genrsa", "-traditional"],
      ["ecparam", "-genkey", "-name", "secp384r1"],
      ["genpkey", "-algorithm", "ed25519"],
    ]) {
      await openssl([...generate, "-out", "key"], dir);
      const cert = await openssl(
        ["req", "-x509", "-key", "key", "-subj", "/CN=a", "-CA", ca.file, "-CAkey", join(ca.dir, "ca.key")],
        dir,
      );
      const key = read(join(dir, "key"));
      expect(
        (
          await open(write({ cert: der(cert), key: der(key.replace(/^[^]*END EC PARAMETERS-+/, "")) }))
        ).status().certificate?.serial,
      ).toBe(serialOf(cert));
      const { cert: bundle } = write({ cert: key + cert + ca.pem });
      expect((await open({ cert: bundle, key: bundle })).status().certificate?.serial).toBe(serialOf(cert));
      // A renewal keeps such a key.
      const { cert: file, key: keyFile } = write({ key });
      rmSync(file);
      await open({ cert: file, key: keyFile, renew: { caDir: ca.dir, name: "a", hosts: HOSTS } });
      expect(read(keyFile)).toBe(key);
    }
  });

  test("a TRUSTED CERTIFICATE is a CA unless its settings say otherwise", async () => {
    const trusted = (...settings: string[]) =>
      openssl(["x509", "-in", second.file, "-trustout", ...settings]);
    const authorities = async (text: string) => (await open(write({ ca: text }))).material.options.ca;
    const both = await authorities(ca.pem + second.pem);
    for (const settings of [[], ["-addtrust", "clientAuth", "-setalias", "ours"]]) {
      expect(await authorities(ca.pem + (await trusted(...settings)))).toBe(both);
    }
    for (const settings of [
      ["-addreject", "clientAuth"],
      ["-addtrust", "emailProtection"],
    ]) {
      expect(await authorities(ca.pem + (await trusted(...settings)))).toBe(await authorities(ca.pem));
      await expect(authorities(await trusted(...settings))).rejects.toThrow(/trust settings.*openssl x509/);
    }
  });

  test("a broken file is an error at start-up that names it", async () => {
    const early = await ca.issueServer({ ageMs: -DAY_MS });
    const clientOnly = await ca.issue("billing");
    const locked = await openssl(["pkey", "-in", good.files.key, "-aes256", "-passout", "pass:secret"]);
    const bundle = await openssl(["crl2pkcs7", "-nocrl", "-certfile", ca.file]);
    for (const [texts, error] of [
      [{ cert: "" }, /tls\.crt: it is empty/],
      [{ key: "\n" }, /tls\.key: it is empty/],
      [{ ca: "" }, /ca\.crt: it is empty/],
      [{ key: good.key.slice(0, 90) }, /tls\.key: it is truncated/],
      [{ cert: good.cert.replace(/\n.{64}/, "") }, /tls\.crt: certificate 1 in it is damaged/],
      [{ cert: "0 certificates" }, /tls\.crt: it holds no PEM certificate/],
      [{ ca: der(ca.pem + second.pem).subarray(0, -1) }, /ca\.crt: it is binary, and neither a whole DER/],
      [{ key: der(locked) }, /tls\.key: it is binary.*a locked key with openssl pkey/],
      [{ ca: bundle }, /ca\.crt: it is a PKCS #7 bundle; convert it with openssl pkcs7/],
      [{ ca: der(bundle) }, /ca\.crt: it is binary.*\.p7b with openssl pkcs7/],
      [{ cert: expired.cert, key: expired.key }, /tls\.crt: the certificate expired at/],
      [{ cert: early.cert, key: early.key }, /tls\.crt: the certificate is not valid until/],
      [{ key: expired.key }, /tls\.crt: the certificate does not match the key in .*tls\.key/],
      [{ cert: clientOnly.cert, key: clientOnly.key }, /tls\.crt: the certificate is not for a server/],
      [{ cert: good.cert + second.pem }, /tls\.crt: no other certificate in it signed/],
      [{ key: locked }, /tls\.key: the key has a passphrase/],
      [{ ca: good.cert }, /ca\.crt: it holds no root CA/],
      [{ ca: "x".repeat(2 ** 20 + 1) }, /ca\.crt: it is larger than 1 MiB/],
    ] as const) {
      await expect(open(write(texts))).rejects.toThrow(error);
    }
    await expect(open({ ca: tempDir() })).rejects.toThrow(/it is not a file/);
    await expect(open({ ca: join(tempDir(), "none") })).rejects.toThrow(/none: there is no such file/);
  });

  test("a bundle that is cut anywhere inside a certificate is refused", async () => {
    const files = write();
    for (let length = 1; length < second.pem.trim().length; length += length < 40 ? 1 : 13) {
      writeFileSync(files.ca, ca.pem + second.pem.slice(0, length));
      await expect(open(files)).rejects.toThrow(/ca\.crt: it is truncated/);
    }
  });

  test("a chain that is cut after its first certificate does not replace the whole one", async () => {
    const dir = tempDir();
    const make = (name: string, issuer: string, issuerKey: string) =>
      openssl(
        [
          "req",
          "-x509",
          "-newkey",
          "ed25519",
          "-nodes",
          "-subj",
          `/CN=${name}`,
          "-keyout",
          name,
          "-CA",
          issuer,
          "-CAkey",
          issuerKey,
        ],
        dir,
      );
    const middle = await make("middle", ca.file, join(ca.dir, "ca.key"));
    writeFileSync(join(dir, "middle.pem"), middle);
    const leaf = await make("leaf", "middle.pem", "middle");
    const files = write({ cert: leaf + middle, key: read(join(dir, "leaf")) });
    const store = await open(files);
    writeFileSync(files.cert, leaf);
    await store.reload();
    expect(store.status().reloadError).toMatch(/tls\.crt: it is truncated/);
    expect(store.material.options.cert).toBe(leaf + middle);
  });

  test("the proxy exits with one line that names the file, relative to its config", async () => {
    const files = write({ cert: expired.cert, key: expired.key });
    const config = join(files.cert, "..", "warren.yaml");
    writeFileSync(
      config,
      `nodes: [{ name: a, url: 'amqp://127.0.0.1:${await reservePort()}' }]\ntls: { cert: tls.crt, key: tls.key }`,
    );
    const { code, stderr } = await runCli(["proxy", "--config", config]);
    expect([code, stderr]).toEqual([
      1,
      expect.stringContaining(`error: ${files.cert}: the certificate expired at`),
    ]);
    expect((await loadConfig(config)).tls?.key).toBe(files.key);
  });

  test("a broken CA file holds up no new certificate, nor a broken certificate a change of CAs", async () => {
    const files = write();
    const store = await open(files);
    const next = await ca.issueServer();
    for (const [part, text] of Object.entries({ cert: next.cert, key: next.key, ca: "" }))
      writeFileSync(files[part], text);
    await store.reload();
    expect(store.status()).toMatchObject({
      certificate: { serial: next.serial },
      authorities: [{}, {}],
      reloadError: expect.stringMatching(/ca\.crt: it is empty/),
    });
    rmSync(files.key);
    writeFileSync(files.ca, ca.pem);
    await store.reload();
    expect(store.status()).toMatchObject({
      certificate: { serial: next.serial },
      authorities: [{}],
      reloadError: expect.stringMatching(/tls\.key: there is no such file/),
    });
  });

  test("reloads that overlap apply a change once", async () => {
    const files = write();
    const store = await open(files);
    writeFileSync(files.ca, ca.pem);
    await Promise.all([store.reload(), store.reload(), store.reload()]);
    expect(store.events.map(({ type }) => type)).toEqual(["reloaded"]);
  });
});

describe("renewing", () => {
  test("it is due with five days or a third of its lifetime left, whichever is less", async () => {
    for (const [lifetimeMs, leftMs] of [
      [90 * DAY_MS, 5 * DAY_MS],
      [3 * DAY_MS, DAY_MS],
      [30_000, 10_000],
    ]) {
      const { leaf } = await ca.issue("a", { lifetimeMs });
      const left = (random: number) => Date.parse(leaf.validTo) - renewalTimeMs(leaf, random);
      expect([left(0), left(1)]).toEqual([leftMs, 0.9 * leftMs]);
    }
  });

  test("retries back off, and close in on the expiry", () => {
    expect([1, 2, 3, 2000].map((failures) => retryDelayMs(failures, DAY_MS, 0))).toEqual([
      1000, 2000, 4000, 300_000,
    ]);
    expect([8000, 100, -1].map((remainingMs) => retryDelayMs(9, remainingMs, 0))).toEqual([
      2000, 500, 10_000,
    ]);
    expect(retryDelayMs(3, DAY_MS, 1)).toBe(2000);
  });

  test("K2: first uses at the same time share one key", async () => {
    const dir = tempDir();
    const options = {
      cert: join(dir, "a.pem"),
      key: join(dir, "a.key"),
      renew: { caDir: ca.dir, name: "a", hosts: HOSTS },
    };
    const stores = await Promise.all([1, 2, 3, 4, 5].map(() => open(options)));
    expect(new Set(stores.map(({ material }) => material.options.key)).size).toBe(1);
  });

  test("an expired certificate is replaced at start-up, a deleted one later, and a damaged one never", async () => {
    const renew = { caDir: ca.dir };
    const files = write({ cert: expired.cert, key: expired.key });
    const store = await open({ ...files, renew });
    expect(store.status()).toMatchObject({ renewals: 1, certificate: { identity: "proxy", hosts: HOSTS } });
    rmSync(files.cert);
    rmSync(files.key);
    await until(() => store.status().renewals === 2);
    expect(store.status()).toMatchObject({
      reloadError: null,
      certificate: { serial: serialOf(read(files.cert)) },
    });
    await expect(open({ ...write({ cert: good.cert.slice(0, 99) }), renew })).rejects.toThrow(/truncated/);
  });

  test("a file that holds a key keeps its group's access, but never everyone's", async () => {
    for (const [before, after] of [
      [0o640, 0o640],
      [0o644, 0o600],
    ]) {
      const { cert } = write({ cert: expired.cert + expired.key });
      chmodSync(cert, before);
      await open({ cert, key: cert, renew: { caDir: ca.dir } });
      expect(statSync(cert).mode & 0o777).toBe(after);
    }
  });

  test("a host that is added to the options is added to the certificate", async () => {
    const hosts = [...HOSTS, "proxy.example"];
    const store = await open({ ...write(), renew: { caDir: ca.dir, hosts } });
    await store.renewal;
    expect(store.status().certificate?.hosts.toSorted()).toEqual(hosts.toSorted());
  });

  test("an issuer's bad answer leaves the file alone", async () => {
    const due = await ca.issueServer({ ageMs: 0.9 * DAY_MS });
    for (const [command, error] of [
      [["true"], /answer: it is empty/],
      [["echo", "Error: permission denied"], /answer: it holds no PEM certificate/],
      [["cat", good.files.cert], /does not match the key in the request/],
      [["cat", due.files.cert], /no later than the current one/],
      [["yes"], /more than 1048576 bytes/],
      [[join(tempDir(), "missing")], /no such program/],
    ] as const) {
      const store = await open({ ...due.files, renew: { command } });
      await store.renewal;
      store.close();
      expect(store.status().renewalError).toMatch(error);
      expect(read(due.files.cert)).toBe(due.cert);
    }
  });

  test("a hung issuer command is ended with its descendants", async () => {
    const cwd = tempDir();
    const deadline = new AbortController();
    const asking = askCommand("", {
      command: "sleep 600 & echo $! > pid; wait",
      cwd,
      name: "a",
      signal: deadline.signal,
    });
    const pid = await until(() => Number(read(join(cwd, "pid"))));
    deadline.abort();
    await expect(asking).rejects.toThrow(/did not finish in time/);
    await until(() => !isRunning(pid));
  });

  test("the SDK loads the X.509 library only to renew", async () => {
    // The library cannot load without reflect-metadata, which leaves this mark.
    const script = `
      const { connect } = await import(${JSON.stringify(new URL("../../dist/sdk/index.js", import.meta.url))});
      for (const tls of JSON.parse(process.argv[1])) {
        await connect({ url: "amqps://127.0.0.1:" + process.argv[2], tls }).catch(({ code }) => console.log(code));
        console.log("getMetadata" in Reflect);
      }`;
    const options = JSON.stringify([good.files, { ...good.files, renew: { caDir: ca.dir } }]);
    const output = await run([
      process.execPath,
      "--input-type=module",
      "-e",
      script,
      options,
      String(await reservePort()),
    ]);
    expect(output.trim().split("\n")).toEqual(["UNREACHABLE", "false", "UNREACHABLE", "true"]);
  });
});

describe("the config", () => {
  const nodes = [{ name: "a", url: "amqp://rabbit" }];
  const tls = { cert: "a.pem", key: "a.key" };

  test("clientCa shuts the plain listener, unless it is asked for", () => {
    expect(parseConfig({ nodes, tls }).listen).toEqual({ host: "127.0.0.1", port: 5672 });
    expect(parseConfig({ nodes, tls: { ...tls, clientCa: "ca.pem" } }).listen).toBeUndefined();
    expect(parseConfig({ nodes, listen: 5000, tls: { ...tls, clientCa: "ca.pem" } }).listen?.port).toBe(5000);
  });

  test.each([
    [{ tls: { ...tls, clientCa: null } }, "tls.clientCa takes a path"],
    [{ tls: { ...tls, clientCa: "" } }, "tls.clientCa takes a path"],
    [{ tls: { ...tls, deny: ["a"] } }, "tls.deny takes effect only with tls.clientCa"],
    [{ tls: { ...tls, renew: { caDir: "ca", command: "x" } } }, "tls.renew takes exactly one of"],
    [{ tls: { ...tls, renew: { url: "http://issuer" } } }, "tls.renew.url takes https://"],
    [{ tls: { ...tls, renew: { caDir: "ca", hosts: "a:5671" } } }, "tls.renew.hosts takes"],
    [{ tls: { ...tls, renew: { caDir: "ca", lifetime: 30 } } }, "tls.renew.lifetime takes a duration"],
    [{ nodeTls: { cert: "a.pem" } }, "nodeTls.key takes the private key's path too"],
    [{ nodeTls: { ca: "ca.pem" } }, "nodeTls takes effect only on amqps://"],
  ])("%j is refused", (config, error) => {
    expect(() => parseConfig({ nodes, ...config })).toThrow(error);
  });
});
