/** PEM as people save it. OpenSSL skips a damaged block in silence, so it only ever sees what this rebuilt. */

import { createPrivateKey, type KeyObject, X509Certificate } from "node:crypto";
import { UserError } from "../support/errors.ts";
import { isTrustedForTls } from "./der.ts";

const BEGIN = "-----BEGIN ";
const BLOCK = /^([A-Z0-9 ]+)-----([^]*?)-----END \1-----/;

/** For a file that holds no certificate to use, by what it holds instead. */
const ADVICE = new Map([
  ["PKCS7", "it is a PKCS #7 bundle; convert it with openssl pkcs7 -print_certs"],
  ["CERTIFICATE REQUEST", "it holds a request, not the certificate that a CA issues for one"],
  [
    "TRUSTED CERTIFICATE",
    "its trust settings forbid a use or allow no TLS; to drop them, pass it through openssl x509",
  ],
]);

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
  const blocks = blocksOf(text, source);
  const [first, ...rest] = blocks
    .filter(({ label }) => /^(X509 |TRUSTED )?CERTIFICATE$/.test(label))
    .flatMap((block, index) => {
      try {
        const certificate = new X509Certificate(rebuild(block));
        // A system's bundle also lists the CAs that it distrusts.
        return isTrustedForTls(Buffer.from(block.body, "base64")) ? [certificate] : [];
      } catch {
        throw new UserError(`${source}: certificate ${index + 1} in it is damaged`);
      }
    });
  if (first) return [first, ...rest];
  const advice = blocks.map(({ label }) => ADVICE.get(label)).find(Boolean);
  throw new UserError(`${source}: ${advice ?? "it holds no PEM certificate"}`);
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
