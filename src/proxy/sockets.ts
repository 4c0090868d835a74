/** Joins sockets to the core. */

import { type Socket, connect } from "node:net";
import { connect as connectTls } from "node:tls";
import type { Dialer } from "../certs/dialer.ts";
import type { NodeAddress } from "../config/config.ts";
import type { Peer, Transport } from "../core/host.ts";
import type { Address } from "../support/address.ts";
import { messageOf } from "../support/errors.ts";
import { announceOnConnect, proxyHeader } from "../support/proxy-header.ts";
import { noteRead } from "./garbage.ts";

/** Links keep nothing of what they read, so they all read into this. */
const LINK_READ_BUFFER = Buffer.allocUnsafeSlow(256 * 1024);

let isReading = false;
const afterRead: (() => void)[] = [];

/** As `Machine.soon`. What a read causes is written before Node does its own work on the stream. */
export function soon(run: () => void): void {
  if (isReading) afterRead.push(run);
  else process.nextTick(run);
}

function read(peer: Peer, chunk: Buffer, length: number): void {
  isReading = true;
  peer.receive(chunk, length);
  isReading = false;
  for (let run = afterRead.shift(); run; run = afterRead.shift()) run();
}

export function feed(socket: Socket, peer: Peer): void {
  socket.on("data", (chunk: Buffer) => {
    read(peer, chunk, chunk.length);
    noteRead(chunk.length);
  });
}

export class SocketTransport implements Transport {
  protected readonly socket: Socket;
  private peer: Peer | undefined;
  private awaitsDrain = false;

  constructor(socket: Socket) {
    this.socket = socket;
  }

  /** Tells the peer when the socket ends. Feeding it input is left to the caller. */
  bind(peer: Peer): this {
    this.peer = peer;
    this.socket.on("error", (error) => peer.closed(messageOf(error)));
    this.socket.on("end", () => peer.closed("it closed the connection"));
    this.socket.on("close", () => peer.closed("the connection closed"));
    return this;
  }

  write(bytes: Buffer): void {
    if (this.socket.write(bytes) || this.awaitsDrain) return;
    this.awaitsDrain = true;
    this.socket.once("drain", () => {
      this.awaitsDrain = false;
      this.peer?.drained();
    });
  }

  backlogBytes(): number {
    return this.socket.writableLength;
  }

  pause(): void {
    this.socket.pause();
  }

  resume(): void {
    this.socket.resume();
  }

  end(): void {
    this.socket.end();
  }

  destroy(): void {
    this.socket.destroy();
  }
}

class LinkTransport extends SocketTransport {
  /** The socket itself, or the one under its TLS. */
  private readonly tcp: Socket;

  constructor(socket: Socket, tcp: Socket = socket) {
    super(socket);
    this.tcp = tcp;
  }

  /**
   * A reset discards what the system has not sent. After a plain close it would keep trying, and a stale
   * purge or unbind could reach the node when the network heals.
   */
  override destroy(): void {
    const { socket, tcp } = this;
    if (!tcp.connecting && !tcp.destroyed && !socket.destroyed && !socket.writableEnded)
      tcp.resetAndDestroy();
    socket.destroy();
  }
}

/** `client` is named to the node in a PROXY header. */
export function connectLink(
  { host, port, tls }: NodeAddress,
  peer: Peer,
  dialer: Dialer,
  client?: Address,
): Transport {
  if (tls) {
    const tcp = connect({ host, port, noDelay: true });
    if (client) announceOnConnect(tcp, client);
    const secure = connectTls({ ...dialer.options(host), host, socket: tcp });
    feed(secure, peer);
    dialer.watch(secure);
    return new LinkTransport(secure, tcp).bind(peer);
  }
  const callback = (length: number): boolean => {
    read(peer, LINK_READ_BUFFER, length);
    return true;
  };
  const socket = connect({ host, port, noDelay: true, onread: { buffer: LINK_READ_BUFFER, callback } });
  if (client) socket.write(proxyHeader(client, port));
  return new LinkTransport(socket).bind(peer);
}
