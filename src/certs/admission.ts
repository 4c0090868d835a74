/** The server's side of TLS: which clients are let in. The listener and the self-service endpoint share it. */

import { constants, type X509Certificate } from "node:crypto";
import type { TlsOptions, TLSSocket } from "node:tls";
import { dateProblem } from "./certificate.ts";
import type { Material } from "./material.ts";
import { chainOf, isTrusted, peerOf, type TlsPeer } from "./peer.ts";

export const HANDSHAKE_TIMEOUT_MS = 10_000;

export const REFUSAL_CAUSES = ["handshake", "no_certificate", "untrusted", "expired", "denied"] as const;
export type RefusalCause = (typeof REFUSAL_CAUSES)[number];

export interface Policy {
  readonly material: Material;
  readonly deny: ReadonlySet<string>;
}

export interface TlsRefusal {
  readonly cause: RefusalCause;
  readonly reason: string;
}

export interface Admission {
  readonly leaf: X509Certificate | undefined;
  readonly peer: TlsPeer | undefined;
  readonly refusal: TlsRefusal | undefined;
}

const NO_CERTIFICATE: TlsRefusal = { cause: "no_certificate", reason: "it sent no certificate" };
const UNKNOWN_CA = /^UNABLE_TO_(GET_ISSUER|VERIFY_LEAF)|SELF_SIGNED|SIGNATURE_FAILURE/;

/** Every connection to a server with these options must pass `judge` before anything is read from it. */
export function serverOptions({ options, trust }: Material): TlsOptions {
  return {
    ...options,
    requestCert: trust !== undefined,
    // Node's own refusal reports only a reset, with no reason and no identity.
    rejectUnauthorized: false,
    // A resumed session skips verification, so it would outlive its certificate.
    secureOptions: constants.SSL_OP_NO_TICKET | constants.SSL_OP_NO_RENEGOTIATION,
    handshakeTimeout: HANDSHAKE_TIMEOUT_MS,
  };
}

export function judge(socket: TLSSocket, policy: Policy): Admission {
  const { trust } = policy.material;
  const chain = trust ? chainOf(socket) : [];
  const [leaf] = chain;
  const peer = peerOf(chain, trust);
  const refusal = (leaf && verificationRefusal(socket, leaf)) ?? standingRefusal(peer, policy);
  return { leaf, peer, refusal };
}

function verificationRefusal(socket: TLSSocket, leaf: X509Certificate): TlsRefusal | undefined {
  const problem = dateProblem(leaf);
  if (problem) return { cause: "expired", reason: `its certificate ${problem}` };
  if (socket.authorized) return undefined;
  const code = String(socket.authorizationError);
  const what = UNKNOWN_CA.test(code) ? "is not from a CA in tls.clientCa" : "does not verify";
  return { cause: "untrusted", reason: `its certificate ${what} (${code})` };
}

/** What ends even a connection that is open. Expiry does not: a renewal must not need a new connection. */
export function standingRefusal(
  peer: TlsPeer | undefined,
  { material, deny }: Policy,
): TlsRefusal | undefined {
  if (!material.trust) return undefined;
  if (!peer) return NO_CERTIFICATE;
  if (!isTrusted(peer, material.trust)) return { cause: "untrusted", reason: "its CA is no longer trusted" };
  return denial(peer.names, deny);
}

export function denial(names: readonly string[], deny: ReadonlySet<string>): TlsRefusal | undefined {
  const name = names.find((candidate) => deny.has(candidate));
  return name === undefined ? undefined : { cause: "denied", reason: `the identity '${name}' is denied` };
}
