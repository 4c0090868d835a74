/** PEM as people save it. OpenSSL skips a damaged block in silence, so it only ever sees what this rebuilt. */

import { createPrivateKey, type KeyObject, X509Certificate } from "node:crypto";
import { UserError } from "../support/errors.ts";

const BEGIN = "-----BEGIN ";
const BLOCK = /^([A-Z0-9 ]+)-----([^]*?)-----END \1-----/;

interface Block {
  readonly label: string;
  readonly body: string;
}

/** `source` names the text in errors, which never quote it. */
function blocksOf(text: string, source: string): Block[] {
  if (text.trim() === "") throw new UserError(`${source}: it is empty`);
  const lastLine = text
    .trimEnd()
    .split(/[\r\n]/)
    .at(-1)!;
  const blocks = text
    .split(BEGIN)
    .slice(1)
    .map((part) => BLOCK.exec(part));
  const isCutShort = blocks.includes(null) || BEGIN.startsWith(lastLine);
  if (isCutShort) throw new UserError(`${source}: it is truncated, with a PEM block that has no END line`);
  return blocks.map((match) => ({ label: match![1]!, body: match![2]! }));
}

function rebuild({ label, body }: Block): string {
  const lines = body.replace(/\s/g, "").match(/.{1,64}/g) ?? [];
  return `${BEGIN}${label}-----\n${lines.join("\n")}\n-----END ${label}-----\n`;
}

export type Certificates = readonly [X509Certificate, ...X509Certificate[]];

export function parseCertificates(text: string, source: string): Certificates {
  const [first, ...rest] = blocksOf(text, source)
    .filter(({ label }) => label === "CERTIFICATE")
    .map((block, index) => {
      try {
        return new X509Certificate(rebuild(block));
      } catch {
        throw new UserError(`${source}: certificate ${index + 1} in it is damaged`);
      }
    });
  if (!first) throw new UserError(`${source}: it holds no PEM certificate`);
  return [first, ...rest];
}

export function parsePrivateKey(text: string, source: string): KeyObject {
  const block = blocksOf(text, source).find(({ label }) => label.endsWith("PRIVATE KEY"));
  if (!block) throw new UserError(`${source}: it holds no PEM private key`);
  if (block.label.startsWith("ENCRYPTED") || block.body.includes(",ENCRYPTED")) {
    throw new UserError(`${source}: the key has a passphrase; remove it with openssl pkey`);
  }
  try {
    return createPrivateKey(rebuild(block));
  } catch {
    throw new UserError(`${source}: the private key in it is damaged`);
  }
}

/** The first certificate request in the text, as clean PEM. */
export function findRequest(text: string, source: string): string {
  const block = blocksOf(text, source).find(({ label }) => label.endsWith("CERTIFICATE REQUEST"));
  if (!block) throw new UserError(`${source}: it holds no PEM certificate request`);
  return rebuild(block);
}

export function certificatesPem(certificates: readonly X509Certificate[]): string {
  return certificates.map((certificate) => certificate.toString()).join("");
}

export function privateKeyPem(key: KeyObject): string {
  return key.export({ type: "pkcs8", format: "pem" }).toString();
}
