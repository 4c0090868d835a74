/** Takes a TCP connection through the TLS handshake to the core, and ends it if its standing changes. */

import type { Socket } from "node:net";
import { createServer, type Server, type TLSSocket } from "node:tls";
import { reason } from "../amqp/refusal.ts";
import { fromText } from "../amqp/text.ts";
import {
  HANDSHAKE_TIMEOUT_MS,
  judge,
  type Policy,
  REFUSAL_CAUSES,
  type RefusalCause,
  serverOptions,
  standingRefusal,
  type TlsRefusal,
} from "../certs/admission.ts";
import type { TlsPeer } from "../certs/peer.ts";
import type { Client } from "../core/client/client.ts";
import type { Credentials, Origin } from "../core/host.ts";
import type { Hub } from "../core/hub.ts";
import { codeOf, messageOf } from "../support/errors.ts";
import type { Log } from "../support/log.ts";
import { admit } from "./listener.ts";

/** Past this, refusals for one cause are only counted until the next second. */
const MAX_LINES_PER_SECOND = 20;

const HANDSHAKE_PROBLEMS: Readonly<Record<string, string>> = {
  ECONNRESET: "it hung up during the TLS handshake; it may not trust the proxy's certificate",
  ERR_TLS_HANDSHAKE_TIMEOUT: `its TLS handshake took more than ${HANDSHAKE_TIMEOUT_MS / 1000} s`,
  ERR_SSL_WRONG_VERSION_NUMBER: "it does not speak TLS; use amqps:// for this port",
};

export interface ListenerPolicy extends Policy {
  readonly logins: ReadonlyMap<string, Credentials>;
}

/** Node gives no public way from a TLS socket to the TCP socket that it wraps. */
type Wrapped = TLSSocket & { readonly _parent: Socket };

export class TlsListener {
  readonly refused = Object.fromEntries(REFUSAL_CAUSES.map((cause) => [cause, 0])) as Record<
    RefusalCause,
    number
  >;
  readonly #hub: Hub;
  readonly #policy: () => ListenerPolicy;
  readonly #log: Log;
  readonly #origins = new WeakMap<Socket, Origin>();
  readonly #clients = new Map<Client, TlsPeer | undefined>();
  #logged = { second: 0, lines: new Map<RefusalCause, number>() };
  #server: Server;

  constructor(hub: Hub, policy: () => ListenerPolicy, log: Log) {
    this.#hub = hub;
    this.#policy = policy;
    this.#log = log;
    this.#server = this.#createServer();
  }

  /** For `Gate.createServer`, so a health check never gets this far. */
  readonly serve = (socket: Socket, origin: Origin): void => {
    this.#origins.set(socket, origin);
    this.#server.emit("connection", socket);
  };

  /** Applies the current policy, to new connections and to open ones. */
  refresh(): void {
    this.#server = this.#createServer();
    const policy = this.#policy();
    for (const [client, peer] of this.#clients) {
      const refusal = standingRefusal(peer, policy);
      if (!refusal) continue;
      this.#clients.delete(client);
      this.#hub.guard(client, () => client.close(reason("CONNECTION_FORCED", fromText(refusal.reason))));
    }
  }

  /** The open connections whose certificates come from this CA. */
  clientsOf(authorityId: string): number {
    return [...this.#clients.values()].filter((peer) => peer?.lineage.has(authorityId)).length;
  }

  /** It never listens. Each set of files gets a new one, so that no option or session carries over. */
  #createServer(): Server {
    return createServer(serverOptions(this.#policy().material))
      .on("secureConnection", (socket) => this.#secured(socket as Wrapped))
      .on("tlsClientError", (error, socket) => {
        const detail = "reason" in error ? String(error.reason) : messageOf(error);
        const text = HANDSHAKE_PROBLEMS[codeOf(error) ?? ""] ?? `its TLS handshake failed: ${detail}`;
        this.#refuse(socket as Wrapped, { cause: "handshake", reason: text });
      });
  }

  #secured(socket: Wrapped): void {
    socket.on("error", () => {});
    const origin = this.#origins.get(socket._parent)!;
    try {
      const policy = this.#policy();
      const { peer, refusal } = judge(socket, policy);
      if (refusal) return this.#refuse(socket, refusal, peer?.identity);
      const certificate = peer && { identity: peer.identity, login: policy.logins.get(peer.identity) };
      const client = admit(this.#hub, socket, { ...origin, ...(certificate && { certificate }) });
      this.#clients.set(client, peer);
      socket.once("close", () => this.#clients.delete(client));
    } catch (error) {
      // Anyone can send a certificate, and one that Node cannot take apart must not end the process.
      this.#refuse(socket, {
        cause: "untrusted",
        reason: `its certificate cannot be read: ${messageOf(error)}`,
      });
    }
  }

  #refuse(socket: Wrapped, { cause, reason: text }: TlsRefusal, identity?: string): void {
    const address = this.#origins.get(socket._parent)?.address;
    socket.destroy();
    const total = ++this.refused[cause];
    const second = Math.floor(performance.now() / 1000);
    if (second !== this.#logged.second) this.#logged = { second, lines: new Map() };
    const lines = (this.#logged.lines.get(cause) ?? 0) + 1;
    this.#logged.lines.set(cause, lines);
    if (lines > MAX_LINES_PER_SECOND) return;
    this.#log.warn({ address, identity: identity?.slice(0, 255), reason: text, total }, "TLS client refused");
  }
}
