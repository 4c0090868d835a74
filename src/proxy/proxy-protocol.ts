/** Reads the header with which a balancer names its client: haproxy.org/download/3.0/doc/proxy-protocol.txt */

import { SocketAddress, isIP } from "node:net";
import type { Address } from "../support/address.ts";

const V1_SIGNATURE = Buffer.from("PROXY ");
const V1_MAX_BYTES = 107;
const V2_SIGNATURE = Buffer.from("\r\n\r\n\0\r\nQUIT\n");
const V2_FIXED_BYTES = 16;
const V2_LOCAL = 0x20;
const V2_PROXY = 0x21;
const V2_TCP4 = 0x11;
const V2_TCP6 = 0x21;

export interface ProxyHeader {
  readonly sizeBytes: number;
  /** Absent when the balancer speaks for itself, or its client has no TCP address. */
  readonly source?: Address;
}

export type ProxyReading = ProxyHeader | "incomplete" | "absent" | "malformed";

/** Takes all that a connection has sent so far. A header is at most 65,551 bytes. */
export function readProxyHeader(bytes: Buffer): ProxyReading {
  const startsWith = (signature: Buffer): boolean =>
    bytes.subarray(0, signature.length).equals(signature.subarray(0, bytes.length));
  if (startsWith(V1_SIGNATURE)) return readV1(bytes);
  return startsWith(V2_SIGNATURE) ? readV2(bytes) : "absent";
}

function readV1(bytes: Buffer): ProxyReading {
  const end = bytes.subarray(0, V1_MAX_BYTES).indexOf("\r\n");
  if (end < 0) return bytes.length < V1_MAX_BYTES ? "incomplete" : "malformed";
  const sizeBytes = end + 2;
  const line = bytes.toString("latin1", 0, end);
  if (/^PROXY UNKNOWN( |$)/.test(line)) return { sizeBytes };
  const [, family, host = "", target = "", port, targetPort] =
    /^PROXY TCP([46]) ([\da-fA-F.:]+) ([\da-fA-F.:]+) (\d{1,5}) (\d{1,5})$/.exec(line) ?? [];
  const isValid =
    [host, target].every((address) => isIP(address) === Number(family)) &&
    [port, targetPort].every((number) => Number(number) <= 0xffff);
  if (!isValid) return "malformed";
  return { sizeBytes, source: { host: family === "6" ? shortest(host) : host, port: Number(port) } };
}

function readV2(bytes: Buffer): ProxyReading {
  if (bytes.length < V2_FIXED_BYTES) return "incomplete";
  const command = bytes[12];
  if (command !== V2_LOCAL && command !== V2_PROXY) return "malformed";
  const sizeBytes = V2_FIXED_BYTES + bytes.readUInt16BE(14);
  if (bytes.length < sizeBytes) return "incomplete";
  const transport = bytes[13];
  if (command === V2_LOCAL || (transport !== V2_TCP4 && transport !== V2_TCP6)) return { sizeBytes };

  // The source and target addresses, then their ports, then extensions that mean nothing here.
  const body = bytes.subarray(V2_FIXED_BYTES, sizeBytes);
  const addressBytes = transport === V2_TCP4 ? 4 : 16;
  if (body.length < 2 * addressBytes + 4) return "malformed";
  const address = body.subarray(0, addressBytes);
  const host =
    transport === V2_TCP4 ? address.join(".") : shortest(address.toString("hex").match(/.{4}/g)!.join(":"));
  return { sizeBytes, source: { host, port: body.readUInt16BE(2 * addressBytes) } };
}

function shortest(ipv6: string): string {
  return new SocketAddress({ address: ipv6, family: "ipv6" }).address;
}
