/** A set of TLS files, read and validated. Node accepts most broken sets, and then fails every handshake. */

import type { KeyObject, X509Certificate } from "node:crypto";
import { createSecureContext, type SecureContext, type SecureContextOptions } from "node:tls";
import { messageOf, UserError } from "../support/errors.ts";
import { authorityId, CLIENT_AUTH, dateProblem, hasSigned, SERVER_AUTH } from "./certificate.ts";
import { readText } from "./files.ts";
import {
  type Certificates,
  certificatesPem,
  parseCertificates,
  parsePrivateKey,
  privateKeyPem,
} from "./pem.ts";

/** Paths. `cert` and `key` come together, and may be one file. */
export interface TlsFiles {
  readonly cert?: string | undefined;
  readonly key?: string | undefined;
  readonly ca?: string | undefined;
}

/** The text of each file, or why it could not be read. */
export type Contents = { readonly [Part in keyof TlsFiles]?: string | Error | undefined };

export type Role = "server" | "client";

export interface Material {
  /** Our own certificate. */
  readonly leaf: X509Certificate | undefined;
  /** The CAs that are sent with it. */
  readonly issuers: readonly X509Certificate[];
  readonly trust: Trust | undefined;
  /** Complete, since `setSecureContext` resets whatever is left out. */
  readonly options: SecureContextOptions;
  readonly context: SecureContext;
}

export interface Trust {
  readonly certificates: readonly X509Certificate[];
  /** By `authorityId`. OpenSSL trusts an intermediate CA only by way of one of these. */
  readonly roots: ReadonlyMap<string, X509Certificate>;
}

export async function readContents({ cert, key, ca }: TlsFiles): Promise<Contents> {
  const read = async (file: string | undefined): Promise<string | Error | undefined> =>
    file === undefined ? undefined : readText(file).catch((error: unknown) => error as Error);
  const certText = await read(cert);
  return { cert: certText, key: key === cert ? certText : await read(key), ca: await read(ca) };
}

/** Throws an error that names the file at fault. */
export function toMaterial(files: TlsFiles, contents: Contents, role: Role): Material {
  const text = (part: keyof Contents): string => {
    const content = contents[part];
    if (content instanceof Error) throw content;
    return content ?? "";
  };
  const options: SecureContextOptions = { minVersion: "TLSv1.2" };
  let leaf: X509Certificate | undefined;
  let issuers: X509Certificate[] = [];
  if (files.cert !== undefined && files.key !== undefined) {
    const certificates = parseCertificates(text("cert"), files.cert);
    const key = parsePrivateKey(text("key"), files.key);
    const chain = checkChain(certificates, key, { source: files.cert, keySource: files.key, role });
    Object.assign(options, { cert: certificatesPem(chain), key: privateKeyPem(key) });
    [leaf, ...issuers] = chain;
  }
  const trust = files.ca === undefined ? undefined : parseTrust(text("ca"), files.ca);
  if (trust) options.ca = certificatesPem(trust.certificates);
  try {
    return { leaf, issuers, trust, options, context: createSecureContext(options) };
  } catch (error) {
    throw new UserError(`${files.cert ?? files.ca}: OpenSSL refuses it: ${messageOf(error)}`);
  }
}

/** A chain that is cut between two certificates is valid PEM. Only the chain before it shows what is gone. */
export function losesIntermediate({ leaf, issuers }: Material, before: Material): boolean {
  if (!leaf || issuers.length > 0) return false;
  return before.issuers.some((ca) => ca.subject !== ca.issuer && hasSigned(ca, leaf));
}

export async function readTrust(file: string | undefined): Promise<Trust | undefined> {
  return file === undefined ? undefined : parseTrust(await readText(file), file);
}

export function parseTrust(text: string, source: string): Trust {
  const certificates = parseCertificates(text, source);
  const roots = certificates.filter(({ subject, issuer }) => subject === issuer);
  if (roots.length === 0) {
    throw new UserError(
      `${source}: it holds no root CA; add the self-signed certificate at the top of the chain`,
    );
  }
  if (roots.every(dateProblem)) throw new UserError(`${source}: the CA ${dateProblem(roots[0]!)}`);
  return { certificates, roots: new Map(roots.map((root) => [authorityId(root), root])) };
}

interface ChainCheck {
  readonly source: string;
  readonly keySource: string;
  readonly role: Role | undefined;
}

/** Returns the chain with the key's own certificate first. */
export function checkChain(
  certificates: Certificates,
  key: KeyObject,
  { source, keySource, role }: ChainCheck,
): Certificates {
  const leaf = certificates.find((certificate) => certificate.checkPrivateKey(key));
  if (!leaf) throw new UserError(`${source}: the certificate does not match the key in ${keySource}`);
  const problem = dateProblem(leaf);
  if (problem) throw new UserError(`${source}: the certificate ${problem}`);
  const purposes = leaf.keyUsage as string[] | undefined;
  if (role && purposes && !purposes.includes(role === "server" ? SERVER_AUTH : CLIENT_AUTH)) {
    const advice = role === "server" ? "; issue it with a host name" : "";
    throw new UserError(`${source}: the certificate is not for a ${role}${advice}`);
  }

  const rest = certificates.filter((certificate) => certificate !== leaf);
  const issuers = rest.filter((certificate) => hasSigned(certificate, leaf));
  if (rest.length > 0 && issuers.length === 0) {
    throw new UserError(`${source}: no other certificate in it signed the one for the key`);
  }
  if (issuers.length > 0 && issuers.every(dateProblem)) {
    throw new UserError(`${source}: the CA certificate in it ${dateProblem(issuers[0]!)}`);
  }
  return [leaf, ...rest];
}
