/** Certificates and keys in their binary form, as Windows and Java export them. */

import { createPrivateKey, X509Certificate } from "node:crypto";

const SEQUENCE = 0x30;
const REJECTED_USES = 0xa0;
/** The object ids of serverAuth, clientAuth and anyExtendedKeyUsage, with their tag and length. */
const TLS_USES = ["06082b06010505070301", "06082b06010505070302", "0604551d2500"];

/** Text may start with "0" too, but holds no such control characters. */
export function isDer(bytes: Buffer): boolean {
  return bytes[0] === SEQUENCE && bytes.subarray(0, 16).some((byte) => byte < 0x09);
}

/** Throws, with the way to convert it, for anything but certificates and keys without a passphrase. */
export function derToPem(bytes: Buffer): string {
  return elementsOf(bytes)
    .map(({ whole }) => pemOf(whole))
    .join("");
}

/** Whether the settings that follow an OpenSSL `TRUSTED CERTIFICATE` let it serve for TLS, and forbid nothing. */
export function isTrustedForTls(bytes: Buffer): boolean {
  const [, settings] = elementsOf(bytes);
  return elementsOf(settings?.content ?? Buffer.alloc(0)).every(({ tag, content }) =>
    tag === SEQUENCE ? TLS_USES.some((use) => content.includes(use, 0, "hex")) : tag !== REJECTED_USES,
  );
}

function pemOf(der: Buffer): string {
  const readers = [
    () => new X509Certificate(der).toString(),
    ...(["pkcs8", "pkcs1", "sec1"] as const).map(
      (type) => () =>
        createPrivateKey({ key: der, format: "der", type }).export({ type: "pkcs8", format: "pem" }),
    ),
  ];
  for (const read of readers) {
    try {
      return read().toString();
    } catch {
      // Nothing but a try tells them apart.
    }
  }
  throw new Error(
    "it is binary, and neither a whole DER certificate nor a DER key without a passphrase; convert a .p12 or " +
      ".pfx with openssl pkcs12 -nodes, a .p7b with openssl pkcs7 -inform der -print_certs, " +
      "and a locked key with openssl pkey",
  );
}

interface Element {
  readonly tag: number;
  readonly whole: Buffer;
  readonly content: Buffer;
}

/** OpenSSL reads the first of several certificates, and ignores the rest in silence. */
function elementsOf(bytes: Buffer): Element[] {
  const elements: Element[] = [];
  for (let rest = bytes; rest.length > 0;) {
    const [tag = 0, length = 0] = rest;
    const start = length < 0x80 ? 2 : 2 + length - 0x80;
    const size = length < 0x80 ? length : rest.subarray(2, start).reduce((sum, byte) => sum * 256 + byte, 0);
    elements.push({
      tag,
      whole: rest.subarray(0, start + size),
      content: rest.subarray(start, start + size),
    });
    rest = rest.subarray(start + size);
  }
  return elements;
}
