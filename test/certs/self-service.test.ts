import { X509Certificate } from "node:crypto";
import { existsSync, readdirSync, statSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { beforeAll, expect, test } from "vitest";
import { generateKey } from "../../src/certs/authority.ts";
import { askEndpoint } from "../../src/certs/issuers.ts";
import { createToken } from "../../src/certs/tokens.ts";
import { createRequest, signerOf, subjectFor, x509 } from "../../src/certs/x509.ts";
import { reservePort, runCli, startWarren, tempDir, type Warren } from "../support/index.ts";
import { type Ca, DAY_MS, logged, makeCa, read, serialOf } from "./pki.ts";

let ca: Ca;
let partner: Ca;
let warren: Warren;
let url: string;
beforeAll(async () => {
  [ca, partner] = [await makeCa(), await makeCa()];
  const clientCa = join(tempDir(), "trust.pem");
  writeFileSync(clientCa, ca.pem + partner.pem);
  const selfService = { listen: await reservePort(), caDir: ca.dir };
  const tls = { listen: 0, ...(await ca.issueServer()).files, clientCa, deny: ["fired"], selfService };
  // Issuing needs no node.
  const nodes = [{ name: "a", url: `amqp://127.0.0.1:${await reservePort()}` }];
  warren = await startWarren({ nodes, tls }, { waitFor: "alive" });
  url = `https://localhost:${selfService.listen}`;
});

const csrFor = (name?: string, hosts: string[] = []) => createRequest(generateKey(), subjectFor(name, hosts));
const ask = (csr: string, tls = {}, token?: string) =>
  askEndpoint(csr, { url, tls: { ...tls, ca: ca.pem }, token, signal: AbortSignal.timeout(30_000) });
const tokenFor = (name: string, validForMs = 60_000) =>
  createToken(ca.authority, { name, hosts: [], lifetimeMs: DAY_MS }, validForMs);

async function expectRefusal(request: () => Promise<unknown>, reason: RegExp) {
  const seen = warren.logs.length;
  await expect(request()).rejects.toThrow(reason);
  await logged(warren, "certificate request refused", reason, seen);
}

test("a token gets a first certificate, which then renews itself, and no key leaves its folder", async () => {
  const dir = tempDir();
  const cert = join(dir, "billing.pem");
  const issuer = ["--url", url, "--ca", ca.file];
  const token = (await runCli(["certs", "token", "billing", "--ca-dir", ca.dir, "--lifetime", "2h"])).stdout;
  const issued = await runCli(["certs", "issue", "billing", "--cert", cert, ...issuer], {
    env: { WARREN_CERT_TOKEN: token },
  });
  expect(issued).toMatchObject({ code: 0, stderr: "" });
  expect(readdirSync(dir).sort()).toEqual(["billing.key", "billing.pem"]);
  for (const key of [join(dir, "billing.key"), join(ca.dir, "ca.key")])
    expect(statSync(key).mode & 0o777).toBe(0o600);

  const first = serialOf(read(cert));
  expect((await runCli(["certs", "renew", cert, ...issuer])).stdout).toMatch(/is not due until/);
  expect(await runCli(["certs", "renew", cert, "--force", ...issuer])).toMatchObject({ code: 0 });
  const [shown] = JSON.parse((await runCli(["certs", "inspect", cert, "--json"])).stdout);
  expect(shown).toMatchObject({ identity: "billing", hosts: [], isCa: false, problem: null });
  expect(shown.serial).not.toBe(first);
  expect(Date.parse(shown.expiresAt) - Date.parse(shown.startsAt)).toBe(7_200_000);
  const stored = readdirSync(join(ca.dir, "tokens")).map((name) => name + read(join(ca.dir, "tokens", name)));
  expect(JSON.stringify([warren.logs, stored])).not.toContain(token.trim());
});

test("a renewal that asks for another name is refused, and the log says why", async () => {
  const { tls } = await ca.issue("billing");
  await expectRefusal(async () => ask(await csrFor("admin"), tls), /another name than its own: 'admin'/);
  await expectRefusal(
    async () => ask(await csrFor("billing", ["localhost"]), tls),
    /another name.*'localhost'/,
  );
  await expectRefusal(async () => ask(await csrFor("admin"), {}, await tokenFor("billing")), /another name/);
});

test("whatever else a request asks for, it gets only what the caller had", async () => {
  const { tls, leaf } = await ca.issue("billing");
  const greedy = await x509.Pkcs10CertificateRequestGenerator.create({
    ...(await signerOf(generateKey())),
    name: "CN=billing, O=Administrators",
    extensions: [
      new x509.BasicConstraintsExtension(true),
      new x509.ExtendedKeyUsageExtension([x509.ExtendedKeyUsage.serverAuth]),
    ],
  });
  const got = new X509Certificate(await ask(greedy.toString("pem"), tls));
  expect([got.subject, got.ca, got.keyUsage]).toEqual(["CN=billing", false, leaf.keyUsage]);
});

test("no certificate, another CA's, an expired one and a denied identity renew nothing", async () => {
  const csr = await csrFor();
  for (const [issued, reason] of [
    [undefined, /neither a certificate nor a token/],
    [await (await makeCa()).issue("billing"), /not from a CA in tls.clientCa/],
    [await partner.issue("billing"), /a CA that this issuer does not renew for/],
    [await ca.issue("billing", { ageMs: 2 * DAY_MS }), /certificate expired at/],
    [await ca.issue("fired"), /the identity 'fired' is denied/],
  ] as const) {
    await expectRefusal(() => ask(csr, issued?.tls), reason);
  }
});

test("a token serves one key, briefly, and not a denied identity", async () => {
  const token = await tokenFor("billing");
  const csrs = await Promise.all([1, 2, 3, 4].map(() => csrFor()));
  const outcomes = await Promise.allSettled(csrs.map((csr) => ask(csr, {}, token)));
  const winners = csrs.filter((_, index) => outcomes[index].status === "fulfilled");
  expect(winners).toHaveLength(1);
  expect(new X509Certificate(await ask(winners[0], {}, token)).subject).toBe("CN=billing");
  await expectRefusal(async () => ask(await csrFor(), {}, token), /used for another key/);
  await expectRefusal(async () => ask(csrs[0], {}, await tokenFor("billing", -1)), /expired/);
  await expectRefusal(() => ask(csrs[0], {}, "made-up"), /token is unknown/);
  await expectRefusal(async () => ask(csrs[0], {}, await tokenFor("fired")), /is denied/);
});

test("a malformed or oversized request is refused with the cause", async () => {
  const { tls } = await ca.issue("billing");
  const csr = await csrFor("billing");
  const forged = Buffer.from(csr.replace(/-----.*-----/g, ""), "base64");
  forged[forged.length - 1] ^= 1;
  const wrap = (bytes: Buffer) => csr.replace(/\n[^-]+/, `\n${bytes.toString("base64")}\n`);
  for (const [text, reason] of [
    ["", /it is empty/],
    [csr.slice(0, 100), /truncated/],
    [wrap(Buffer.from("junk")), /damaged/],
    [wrap(forged), /not signed by its own key/],
    ["x".repeat(70_000), /more than 65536 bytes/],
  ] as const) {
    await expectRefusal(() => ask(text, tls), reason);
  }
  await ask(csr.replaceAll("\n", "\r\n"), tls);
});

test("K4: the commands overwrite neither a CA nor a certificate, and refuse a newer CA folder", async () => {
  const own = await makeCa();
  const cert = join(tempDir(), "app.pem");
  const issue = (file: string) => runCli(["certs", "issue", "app", "--ca-dir", own.dir, "--cert", file]);
  expect((await runCli(["certs", "init", "--ca-dir", own.dir])).stderr).toMatch(/a CA is never overwritten/);
  const renewed = await runCli(["certs", "renew", own.file, "--force", "--ca-dir", own.dir]);
  expect(renewed.stderr).toMatch(/is a CA's own file/);
  expect(read(own.file)).toBe(own.pem);
  expect((await issue(own.file)).stderr).toMatch(/ca\.pem exists/);
  writeFileSync(join(own.dir, "ca.json"), '{ "version": 2 }');
  expect(await issue(cert)).toMatchObject({
    code: 1,
    stderr: expect.stringMatching(/written by a newer Warren/),
  });
  expect(existsSync(cert)).toBe(false);
});
