/** Who is at the other end of a TLS connection, kept so that it can be judged again when trust changes. */

import { X509Certificate } from "node:crypto";
import type { DetailedPeerCertificate, TLSSocket } from "node:tls";
import { authorityId, hasSigned, namesOf } from "./certificate.ts";
import type { Trust } from "./material.ts";

const MAX_CHAIN_LENGTH = 10;

export interface TlsPeer {
  readonly identity: string;
  readonly names: readonly string[];
  /** The `authorityId` of the peer itself and of every CA above it. */
  readonly lineage: ReadonlySet<string>;
}

/** The peer's own certificate first, and nothing if it sent none. */
export function chainOf(socket: TLSSocket): X509Certificate[] {
  const chain: X509Certificate[] = [];
  let next: Partial<DetailedPeerCertificate> | undefined = socket.getPeerCertificate(true);
  while (next?.raw && chain.length < MAX_CHAIN_LENGTH) {
    chain.push(new X509Certificate(next.raw));
    next = next.issuerCertificate === next ? undefined : next.issuerCertificate;
  }
  return chain;
}

/** Node links a chain by names alone, so each signature is checked here. */
export function peerOf(chain: readonly X509Certificate[], trust: Trust | undefined): TlsPeer | undefined {
  const [leaf, ...sent] = chain;
  if (!leaf) return undefined;
  const candidates = [...(trust?.certificates ?? []), ...sent.filter(({ ca }) => ca)];
  const found = new Map([[leaf.fingerprint256, leaf]]);
  for (const certificate of found.values()) {
    for (const candidate of candidates) {
      const isNew = !found.has(candidate.fingerprint256);
      if (isNew && hasSigned(candidate, certificate)) found.set(candidate.fingerprint256, candidate);
    }
  }
  const names = namesOf(leaf);
  return { identity: names[0] ?? "", names, lineage: new Set([...found.values()].map(authorityId)) };
}

export function isTrusted(peer: TlsPeer, trust: Trust): boolean {
  return [...peer.lineage].some((id) => trust.roots.has(id));
}
