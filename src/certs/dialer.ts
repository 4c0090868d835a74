/** The client's side of TLS: links, probes, the management API, the SDK and Redis all dial through one of these. */

import { isIP, type Socket } from "node:net";
import { type ConnectionOptions, TLSSocket } from "node:tls";
import type { Material } from "./material.ts";
import { chainOf, isTrusted, peerOf, type TlsPeer } from "./peer.ts";

export class Dialer {
  /** Without any, Node's public CAs are trusted and no certificate is shown. */
  readonly #material: () => Material | undefined;
  readonly #open = new Map<TLSSocket, TlsPeer>();

  constructor(material: () => Material | undefined) {
    this.#material = material;
  }

  /** For one connection: the files may have changed by the next. */
  options(host: string | undefined): ConnectionOptions {
    const secureContext = this.#material()?.context;
    return {
      // Said outright, or NODE_TLS_REJECT_UNAUTHORIZED could turn it off.
      rejectUnauthorized: true,
      ...(secureContext && { secureContext }),
      ...(host !== undefined && isIP(host) === 0 && { servername: host }),
    };
  }

  /** Lets `closeDistrusted` find the connection. A plain socket is ignored. */
  watch(socket: Socket): void {
    if (!(socket instanceof TLSSocket) || socket.destroyed) return;
    const record = (): void => {
      const peer = peerOf(chainOf(socket), this.#material()?.trust);
      if (!peer || socket.destroyed) return;
      this.#open.set(socket, peer);
      socket.once("close", () => this.#open.delete(socket));
      // The CA may have been removed during the handshake.
      this.#judge(socket, peer);
    };
    if (socket.authorized) record();
    else socket.once("secureConnect", record);
  }

  /** Ends each connection whose server's CA is no longer in the file. */
  closeDistrusted(): void {
    for (const [socket, peer] of this.#open) this.#judge(socket, peer);
  }

  #judge(socket: TLSSocket, peer: TlsPeer): void {
    const trust = this.#material()?.trust;
    if (trust && !isTrusted(peer, trust)) socket.destroy(new Error("the server's CA is no longer trusted"));
  }
}

/** amqplib has no public way to its socket. */
export function socketOf(model: { readonly connection: object }): Socket {
  return (model.connection as { stream: Socket }).stream;
}
