/** The built-in CA: a folder with a key and a self-signed certificate. docs/tls.md gives its format. */

import { generateKeyPairSync, type KeyObject, randomBytes, X509Certificate } from "node:crypto";
import { existsSync } from "node:fs";
import { basename, dirname, join } from "node:path";
import { UserError } from "../support/errors.ts";
import { CLIENT_AUTH, expiryMs, SERVER_AUTH } from "./certificate.ts";
import { createFile, PRIVATE, PUBLIC, readIfPresent, readText } from "./files.ts";
import { checkChain } from "./material.ts";
import { parseCertificates, parsePrivateKey, privateKeyPem } from "./pem.ts";
import { altNamesExtension, signerOf, type Subject, subjectFor, x509 } from "./x509.ts";

const FORMAT_VERSION = 1;
export const DEFAULT_CA_LIFETIME_MS = 3650 * 86_400_000;

/** For peers whose clocks are behind. */
const MAX_BACKDATE_MS = 5 * 60_000;

export interface Authority {
  readonly dir: string;
  readonly certificate: X509Certificate;
  readonly key: KeyObject;
}

export function caFileOf(dir: string): string {
  return join(dir, "ca.pem");
}

export function hasAuthority(dir: string): boolean {
  return existsSync(join(dir, "ca.json"));
}

export function isAuthorityFile(file: string): boolean {
  return /^ca\.(pem|key|json)$/.test(basename(file)) && hasAuthority(dirname(file));
}

export function generateKey(): KeyObject {
  return generateKeyPairSync("ec", { namedCurve: "P-256" }).privateKey;
}

/** The default name differs for each CA, so that the old and the new can be told apart in a rotation. */
export async function createAuthority(
  dir: string,
  { name = `Warren CA ${randomBytes(3).toString("hex")}`, lifetimeMs = DEFAULT_CA_LIFETIME_MS } = {},
): Promise<Authority> {
  const key = generateKey();
  const signer = await signerOf(key);
  const certificate = await x509.X509CertificateGenerator.createSelfSigned({
    ...signer,
    ...validity(lifetimeMs, Infinity),
    name: subjectFor(name).name,
    extensions: [
      new x509.BasicConstraintsExtension(true, 0, true),
      new x509.KeyUsagesExtension(x509.KeyUsageFlags.keyCertSign | x509.KeyUsageFlags.cRLSign, true),
      await x509.SubjectKeyIdentifierExtension.create(signer.keys.publicKey),
    ],
  });
  // The version comes last: a folder without it was never in use.
  const files = [
    [join(dir, "ca.key"), privateKeyPem(key), PRIVATE],
    [caFileOf(dir), `${certificate.toString("pem")}\n`, PUBLIC],
    [join(dir, "ca.json"), `${JSON.stringify({ version: FORMAT_VERSION })}\n`, PUBLIC],
  ] as const;
  const taken = (file: string): UserError => new UserError(`${file} exists, and a CA is never overwritten`);
  for (const [file] of files) if (existsSync(file)) throw taken(file);
  for (const [file, text, mode] of files) if (!(await createFile(file, text, mode))) throw taken(file);
  return openAuthority(dir);
}

export async function openAuthority(dir: string): Promise<Authority> {
  if (!(await readRecord(join(dir, "ca.json")))) {
    throw new UserError(`${dir} holds no CA; make one with warren certs init`);
  }
  const source = caFileOf(dir);
  const keySource = join(dir, "ca.key");
  const key = parsePrivateKey(await readText(keySource), keySource);
  // Other CAs may have been added to the file, to be trusted during a rotation.
  const certificates = parseCertificates(await readText(source), source);
  const own = certificates.find((certificate) => certificate.checkPrivateKey(key)) ?? certificates[0];
  const [certificate] = checkChain([own], key, { source, keySource, role: undefined });
  return { dir, certificate, key };
}

/** Reads one of the folder's JSON files, if it exists. */
export async function readRecord(file: string): Promise<Record<string, unknown> | undefined> {
  const text = await readIfPresent(file);
  if (text === undefined) return undefined;
  let record: Record<string, unknown> | null = null;
  try {
    record = JSON.parse(text) as typeof record;
  } catch {
    // Reported below, like a record with no version.
  }
  const version = record?.["version"];
  if (Number(version) > FORMAT_VERSION) throw new UserError(`${file} was written by a newer Warren; upgrade`);
  if (!record || version !== FORMAT_VERSION) throw new UserError(`${file} is damaged`);
  return record;
}

export function createRecord(file: string, fields: object): Promise<boolean> {
  return createFile(file, `${JSON.stringify({ version: FORMAT_VERSION, ...fields })}\n`, PRIVATE);
}

/** Takes nothing from a request but its key. */
export async function sign(
  authority: Authority,
  publicKey: x509.PublicKey,
  subject: Subject,
  lifetimeMs: number,
): Promise<X509Certificate> {
  const { keys, signingAlgorithm } = await signerOf(authority.key);
  const certificate = await x509.X509CertificateGenerator.create({
    ...validity(lifetimeMs, expiryMs(authority.certificate)),
    subject: subject.name,
    issuer: new x509.X509Certificate(authority.certificate.toString()).subjectName,
    publicKey,
    signingKey: keys.privateKey,
    signingAlgorithm,
    extensions: [
      new x509.BasicConstraintsExtension(false, undefined, true),
      new x509.KeyUsagesExtension(x509.KeyUsageFlags.digitalSignature, true),
      new x509.ExtendedKeyUsageExtension(subject.serves ? [SERVER_AUTH, CLIENT_AUTH] : [CLIENT_AUTH]),
      await x509.SubjectKeyIdentifierExtension.create(publicKey),
      await x509.AuthorityKeyIdentifierExtension.create(keys.publicKey),
      ...altNamesExtension(subject),
    ],
  });
  return new X509Certificate(certificate.toString("pem"));
}

/** The backdating counts toward the lifetime, so that a renewal, which copies the lifetime, never grows it. */
function validity(
  lifetimeMs: number,
  latestMs: number,
): { serialNumber: string; notBefore: Date; notAfter: Date } {
  const startMs = 1000 * Math.floor((Date.now() - Math.min(MAX_BACKDATE_MS, lifetimeMs / 10)) / 1000);
  return {
    // The first digit keeps the number positive and its length fixed.
    serialNumber: `4${randomBytes(16).toString("hex").slice(1)}`,
    notBefore: new Date(startMs),
    notAfter: new Date(Math.min(startMs + lifetimeMs, latestMs)),
  };
}
