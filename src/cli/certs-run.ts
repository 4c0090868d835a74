import { existsSync } from "node:fs";
import { resolve } from "node:path";
import { caFileOf, createAuthority, openAuthority } from "../certs/authority.ts";
import { dateProblem, expiryMs, identityOf, isoTime, summarize } from "../certs/certificate.ts";
import { readText } from "../certs/files.ts";
import { readTrust } from "../certs/material.ts";
import { DEFAULT_LIFETIME_MS, optionsProblem, parseLifetimeMs, type RenewOptions } from "../certs/options.ts";
import { parseCertificates } from "../certs/pem.ts";
import { type Held, readHeld, renewCertificate } from "../certs/renew.ts";
import { MAX_ISSUER_TIMEOUT_MS, renewalTimeMs } from "../certs/schedule.ts";
import { createToken } from "../certs/tokens.ts";
import { UserError } from "../support/errors.ts";
import { printable } from "../support/text.ts";
import { DEFAULT_CA_DIR, type InitOptions, type IssueOptions, type TokenOptions } from "./certs.ts";

const say = (...lines: string[]): void => console.log(lines.map(printable).join("\n"));

export async function init({ caDir, name, lifetime = "" }: InitOptions): Promise<void> {
  const { certificate } = await createAuthority(caDir, { name, lifetimeMs: parseLifetimeMs(lifetime) });
  say(
    `Created "${identityOf(certificate)}" in ${caDir}, valid until ${isoTime(expiryMs(certificate))}.`,
    `Give ${caFileOf(caDir)} to every client and proxy. The rest of the folder is secret.`,
  );
}

export async function issue(name: string, options: IssueOptions): Promise<void> {
  const cert = options.cert ?? `${name.replace(/[^\p{L}\p{N}_.@-]+/gu, "-")}.pem`;
  if (existsSync(cert) && !options.force) {
    throw new UserError(`${cert} exists; use warren certs renew, or --force to replace it`);
  }
  await obtain(cert, options.key ?? keyBeside(cert), undefined, options, name);
}

export async function renew(cert: string, options: IssueOptions): Promise<void> {
  const holdsKey = (await readText(cert)).includes("PRIVATE KEY-----");
  const key = options.key ?? (holdsKey ? cert : keyBeside(cert));
  const held = (await readHeld(cert, key))!;
  const dueMs = renewalTimeMs(held.leaf);
  if (Date.now() < dueMs && !options.force) return say(`${cert} is not due until ${isoTime(dueMs)}.`);
  await obtain(cert, key, held, options);
}

function keyBeside(cert: string): string {
  return `${cert.replace(/\.(pem|crt|cer|cert)$/i, "")}.key`;
}

async function obtain(
  cert: string,
  keyFile: string,
  held: Held | undefined,
  { caDir, command, url, ca, token: given, host: hosts, lifetime, force }: IssueOptions,
  name?: string,
): Promise<void> {
  const key = resolve(keyFile) === resolve(cert) ? cert : keyFile;
  const issuer: RenewOptions =
    url !== undefined
      ? { url, token: given }
      : command !== undefined
        ? { command }
        : { caDir: caDir ?? DEFAULT_CA_DIR };
  const wanted = { cert, key, renew: { ...issuer, name, hosts, lifetime } };
  const problem = optionsProblem(wanted);
  if (problem) {
    const flag = problem.path.at(-1)!.replace("hosts", "host");
    throw new UserError(`--${flag} takes ${problem.takes.replace("caDir", "--ca-dir")}`);
  }
  const leaf = await renewCertificate({
    ...wanted,
    trust: await readTrust(ca),
    held,
    force,
    signal: AbortSignal.timeout(MAX_ISSUER_TIMEOUT_MS),
  });
  say(
    `Wrote ${cert} for "${identityOf(leaf)}", valid until ${isoTime(expiryMs(leaf))}. Its key is in ${key}.`,
  );
}

export async function token(
  name: string,
  { caDir, host = [], lifetime = "", validFor }: TokenOptions,
): Promise<void> {
  const grant = { name, hosts: host, lifetimeMs: parseLifetimeMs(lifetime) ?? DEFAULT_LIFETIME_MS };
  say(await createToken(await openAuthority(caDir), grant, validFor));
}

export async function inspect(file: string, json = false): Promise<void> {
  const entries = parseCertificates(await readText(file), file).map((certificate) => ({
    ...summarize(certificate),
    isCa: certificate.ca,
    renewsAt: certificate.ca ? null : isoTime(renewalTimeMs(certificate)),
    problem: dateProblem(certificate) ?? null,
  }));
  if (entries.some(({ problem }) => problem !== null)) process.exitCode = 1;
  if (json) return console.log(JSON.stringify(entries, null, 2));
  const blocks = entries.map((entry) =>
    Object.entries({
      Identity: entry.identity + (entry.isCa ? " (a CA)" : ""),
      Hosts: entry.hosts.join(", "),
      Issuer: entry.issuer,
      Valid: `${entry.startsAt} to ${entry.expiresAt}`,
      Renewal: entry.renewsAt && `due from ${entry.renewsAt}`,
      Serial: entry.serial,
      "SHA-256": entry.fingerprint,
      Problem: entry.problem && `it ${entry.problem}`,
    }).flatMap(([label, value]) => (value ? [`${label.padEnd(10)}${value}`] : [])),
  );
  say(...blocks.flatMap((lines, index) => (index === 0 ? lines : ["", ...lines])));
}
