/** Self-service: signs a CSR for the identity that the caller has proved, and for no other. */

import type { X509Certificate } from "node:crypto";
import type { IncomingMessage, ServerResponse } from "node:http";
import { createServer, type Server } from "node:https";
import type { TLSSocket } from "node:tls";
import type { Logger } from "pino";
import { formatAddress } from "../support/address.ts";
import { messageOf } from "../support/errors.ts";
import { KiB } from "../support/units.ts";
import { denial, judge, type Policy, serverOptions } from "./admission.ts";
import { type Authority, openAuthority, sign } from "./authority.ts";
import { authorityId, expiryMs, isoTime, lifetimeMsOf } from "./certificate.ts";
import { readText } from "./files.ts";
import { ENDPOINT_PATH, readAll } from "./issuers.ts";
import { parseCertificates } from "./pem.ts";
import { claimToken, findGrant } from "./tokens.ts";
import { foreignNames, parseRequest, type Subject, subjectFor, subjectOf } from "./x509.ts";

const MAX_REQUEST_BYTES = 64 * KiB;
const MAX_CONNECTIONS = 256;
/** Signing shares a thread with the traffic. */
const MAX_SIGNING_AT_ONCE = 16;
const REQUEST_TIMEOUT_MS = 10_000;

export interface EndpointPolicy extends Policy {
  readonly caDir: string;
  /** A file of CAs whose certificates are renewed too, from `caDir`. */
  readonly previousCa: string | undefined;
}

/** What a caller may be given. */
interface Entitlement {
  readonly subject: Subject;
  readonly lifetimeMs: number;
  readonly token?: string;
}

interface Caller {
  readonly address: string;
  identity?: string | undefined;
}

class Refused extends Error {
  readonly status: number;

  constructor(status: number, reason: string) {
    super(reason);
    this.status = status;
  }
}

/** Rejects if the endpoint could not issue. */
export async function checkIssuer(caDir: string, previousCa: string | undefined): Promise<void> {
  await renewedAuthorities(await openAuthority(caDir), previousCa);
}

/** Not all of `clientCa`: another organisation's CA could then have any name signed by ours. */
async function renewedAuthorities(authority: Authority, previousCa: string | undefined): Promise<string[]> {
  const previous = previousCa === undefined ? [] : parseCertificates(await readText(previousCa), previousCa);
  return [authority.certificate, ...previous].map(authorityId);
}

export class Endpoint {
  readonly server: Server;
  readonly counts = { issued: 0, refused: 0, failed: 0 };
  readonly #policy: () => EndpointPolicy;
  readonly #log: Logger;
  #signing = 0;

  constructor(policy: () => EndpointPolicy, log: Logger) {
    this.#policy = policy;
    this.#log = log;
    const timeouts = { requestTimeout: REQUEST_TIMEOUT_MS, connectionsCheckingInterval: 1000 };
    this.server = createServer({ ...serverOptions(policy().material), ...timeouts }, (request, response) => {
      void this.#answer(request, response);
    });
    this.server.setTimeout(REQUEST_TIMEOUT_MS);
    this.server.maxConnections = MAX_CONNECTIONS;
    this.server.maxRequestsPerSocket = 1;
  }

  refresh(): void {
    this.server.setSecureContext(serverOptions(this.#policy().material));
  }

  async #answer(request: IncomingMessage, response: ServerResponse): Promise<void> {
    const { remoteAddress: host = "", remotePort: port = 0 } = request.socket;
    const caller: Caller = { address: formatAddress({ host, port }) };
    const send = (status: number, type: string, text: string): void =>
      void response.writeHead(status, { "content-type": type, connection: "close" }).end(text);
    if (request.method !== "POST" || request.url !== ENDPOINT_PATH) {
      return send(404, "text/plain", `POST a certificate request to ${ENDPOINT_PATH}\n`);
    }
    try {
      const certificate = await this.#issue(request, caller);
      this.counts.issued++;
      const fields = { serial: certificate.serialNumber, expiresAt: isoTime(expiryMs(certificate)) };
      this.#log.info({ ...caller, ...fields }, "certificate issued");
      send(200, "application/pem-certificate-chain", certificate.toString());
    } catch (error) {
      const fields = { ...caller, reason: messageOf(error) };
      if (error instanceof Refused) {
        this.counts.refused++;
        this.#log.warn(fields, "certificate request refused");
        send(error.status, "text/plain", `${error.message}\n`);
      } else {
        this.counts.failed++;
        this.#log.error(fields, "cannot issue a certificate");
        send(503, "text/plain", "the CA cannot issue; the proxy's log says why\n");
      }
    }
  }

  async #issue(request: IncomingMessage, caller: Caller): Promise<X509Certificate> {
    const text = await readAll(request, MAX_REQUEST_BYTES).catch((error: unknown) => {
      throw new Refused(400, messageOf(error));
    });
    const policy = this.#policy();
    const authority = await openAuthority(policy.caDir);
    const token = /^bearer +(\S+)$/i.exec(request.headers.authorization ?? "")?.[1];
    const entitlement = await (token === undefined
      ? byCertificate(request.socket as TLSSocket, authority, policy, caller)
      : byToken(token, authority, policy, caller));

    if (this.#signing >= MAX_SIGNING_AT_ONCE) throw new Refused(429, "too many requests at once; try again");
    this.#signing++;
    return signRequest(text, authority, entitlement).finally(() => this.#signing--);
  }
}

async function byCertificate(
  socket: TLSSocket,
  authority: Authority,
  policy: EndpointPolicy,
  caller: Caller,
): Promise<Entitlement> {
  const { leaf, peer, refusal } = judge(socket, policy);
  caller.identity = peer?.identity;
  if (!leaf || !peer) throw new Refused(401, "it sent neither a certificate nor a token");
  if (refusal) throw new Refused(403, refusal.reason);
  if (!(await renewedAuthorities(authority, policy.previousCa)).some((id) => peer.lineage.has(id))) {
    throw new Refused(403, "its certificate is from a CA that this issuer does not renew for");
  }
  return { subject: subjectOf(leaf), lifetimeMs: lifetimeMsOf(leaf) };
}

async function byToken(
  token: string,
  authority: Authority,
  { deny }: Policy,
  caller: Caller,
): Promise<Entitlement> {
  const grant = await findGrant(authority, token);
  if (!grant) throw new Refused(403, "the token is unknown or has expired");
  const { name, hosts, lifetimeMs, expiresAt } = grant;
  caller.identity = name;
  if (Date.parse(expiresAt) <= Date.now()) throw new Refused(403, `the token expired at ${expiresAt}`);
  const refusal = denial([name, ...hosts], deny);
  if (refusal) throw new Refused(403, refusal.reason);
  return { subject: subjectFor(name, hosts), lifetimeMs, token };
}

async function signRequest(
  text: string,
  authority: Authority,
  { subject, lifetimeMs, token }: Entitlement,
): Promise<X509Certificate> {
  const request = await parseRequest(text).catch((error: unknown) => {
    throw new Refused(400, messageOf(error));
  });
  const [foreign] = foreignNames(request, subject);
  if (foreign !== undefined) {
    throw new Refused(403, `it asks for another name than its own: '${foreign.slice(0, 255)}'`);
  }
  if (
    token !== undefined &&
    !(await claimToken(authority, token, new Uint8Array(request.publicKey.rawData)))
  ) {
    throw new Refused(403, "the token has been used for another key");
  }
  return sign(authority, request.publicKey, subject, lifetimeMs);
}
