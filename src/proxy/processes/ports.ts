/**
 * The listening sockets. They stay open in the main process whatever becomes of a worker, and it deals out each
 * connection unread. Left to the kernel, most long-lived connections would go to one worker.
 */

import { createServer, type Server, type Socket } from "node:net";
import { HANDSHAKE_MS } from "../../core/limits.ts";
import { type Address, formatAddress } from "../../support/address.ts";
import { listen } from "../../support/listen.ts";
import type { Log } from "../../support/log.ts";
import type { Port } from "./process.ts";
import { isForAmqp, type WorkerCalls } from "./protocol.ts";

/** Connections that wait for a worker, as while the only one is replaced. */
const MAX_WAITING = 4096;
const RETRY_MS = 20;
/** A worker that has taken no connection for this long, with some on offer, is passed over. */
const STALL_MS = 1000;

export interface Taker {
  readonly identity: { readonly pid: number };
  readonly calls: Pick<WorkerCalls, "take">;
  /** Those that it serves. */
  readonly ports: Map<Port, Listener>;
  /** It has been ready for clients once. */
  readonly warm: boolean;
  /** Its AMQP connections. */
  connections: number;
}

export interface Listener {
  readonly port: Port;
  readonly server: Server;
  readonly bound: Promise<Address>;
  turn: number;
}

export interface Takers {
  all(): Iterable<Taker>;
  /** The newest generation's, by their numbers. */
  current(): readonly Taker[];
}

export class Ports {
  readonly #takers: Takers;
  readonly #log: Log;
  readonly #listeners = new Map<string, Listener>();
  readonly #offers = new WeakMap<Taker, { count: number; sinceMs: number }>();
  #waiting = 0;

  constructor(takers: Takers, log: Log) {
    this.#takers = takers;
    this.#log = log;
  }

  /** All who ask for one address share one socket, also for port 0. */
  open(taker: Taker, port: Port, address: Address): Promise<Address> {
    const key = `${port} ${formatAddress(address)}`;
    const listener = this.#listeners.get(key) ?? this.#listen(port, address);
    this.#listeners.set(key, listener);
    taker.ports.set(port, listener);
    return listener.bound;
  }

  /** Closes those that no worker of the newest generation serves. */
  closeUnused(): void {
    for (const [key, listener] of this.#listeners) {
      if (this.#serving(listener).length > 0) continue;
      this.#listeners.delete(key);
      listener.server.close();
    }
  }

  #listen(port: Port, address: Address): Listener {
    const server = createServer({ pauseOnConnect: true, noDelay: true }, (socket) => {
      socket.on("error", () => {});
      this.#deal(listener, socket, performance.now() + HANDSHAKE_MS);
    });
    const bound = listen(server, address).then((result) => {
      // Such as running out of descriptors, which must not end the process.
      server.on("error", (error) => this.#log.error({ err: error, port }, "cannot accept a connection"));
      return result;
    });
    const listener = { port, server, bound, turn: 0 };
    return listener;
  }

  #deal(listener: Listener, socket: Socket, deadlineMs: number): void {
    const taker = this.#choose(listener);
    if (!taker) return this.#wait(listener, socket, deadlineMs);
    void this.#offer(taker, listener.port, socket).then((isTaken) => {
      if (!isTaken) this.#wait(listener, socket, deadlineMs);
    });
  }

  #wait(listener: Listener, socket: Socket, deadlineMs: number): void {
    if (socket.destroyed || this.#waiting >= MAX_WAITING || performance.now() > deadlineMs) {
      return void socket.destroy();
    }
    this.#waiting++;
    setTimeout(() => {
      this.#waiting--;
      this.#deal(listener, socket, deadlineMs);
    }, RETRY_MS);
  }

  /** One worker answers the operators, so that the dashboard's charts do not jump from one to another. */
  #choose(listener: Listener): Taker | undefined {
    const awake = this.#serving(listener).filter((taker) => !this.#isStalled(taker));
    const warm = awake.filter((taker) => taker.warm);
    const takers = warm.length > 0 ? warm : awake;
    if (!isForAmqp(listener.port) || takers.length < 2) return takers[0];
    // Each round starts one further on, or applications that connect twice would send all their publishes one way.
    const turn = listener.turn++;
    return takers[(turn + Math.floor(turn / takers.length)) % takers.length];
  }

  async #offer(taker: Taker, port: Port, socket: Socket): Promise<boolean> {
    const counted = Number(isForAmqp(port));
    let connectionsElsewhere = 0;
    for (const other of this.#takers.all()) if (other !== taker) connectionsElsewhere += other.connections;
    const offers = this.#offers.get(taker) ?? { count: 0, sinceMs: 0 };
    this.#offers.set(taker, offers);
    if (offers.count++ === 0) offers.sinceMs = performance.now();
    taker.connections += counted;
    const isTaken = await taker.calls.take({ port, connectionsElsewhere }, socket).catch(() => false);
    if (!isTaken) taker.connections -= counted;
    // Another process has its own copy by now.
    else if (taker.identity.pid !== process.pid) socket.destroy();
    offers.count--;
    offers.sinceMs = performance.now();
    return isTaken;
  }

  #isStalled(taker: Taker): boolean {
    const offers = this.#offers.get(taker);
    return offers !== undefined && offers.count > 0 && performance.now() - offers.sinceMs > STALL_MS;
  }

  #serving(listener: Listener): Taker[] {
    return this.#takers.current().filter(({ ports }) => ports.get(listener.port) === listener);
  }
}
