/** All that the core needs from outside. The proxy gives it sockets and clocks; the simulator, models. */

import type { Method } from "../amqp/methods.ts";
import type { SpreadRule } from "./fleet-view.ts";

/** A byte stream as the core writes to it. No method calls back into the core before it returns. */
export interface Transport {
  /** Keeps `bytes` only if `backlogBytes` is above zero afterwards. */
  write(bytes: Buffer): void;
  /** Written, and not yet taken by the system. */
  backlogBytes(): number;
  pause(): void;
  resume(): void;
  /** Closes once the backlog is written. */
  end(): void;
  destroy(): void;
}

/** The core's end of a byte stream. */
export interface Peer {
  /** A client keeps parts of `chunk`. A link keeps none, so its chunks may share one buffer. */
  receive(chunk: Buffer, length?: number): void;
  /** The backlog has been written. */
  drained(): void;
  closed(cause: string): void;
}

export interface Credentials {
  readonly username: string;
  readonly password: string;
}

/** What the listener knows of a client. */
export interface Origin {
  readonly address: string;
  readonly loopback: boolean;
  /** Its verified certificate, and the broker login that SASL EXTERNAL maps it to, if any. */
  readonly certificate?: { readonly identity: string; readonly login: Credentials | undefined };
}

/** Where in its node a link goes, and for whom. */
export interface Route {
  /** As the view lists it. Absent for a node that is a single broker. */
  readonly broker: string | undefined;
  readonly origin: Origin | undefined;
}

/** A purge, or a delete of a queue or a vhost. Names are in wire form. */
export interface Removal {
  readonly vhost: string;
  /** Undefined for the whole vhost. */
  readonly queue: string | undefined;
  readonly isPurge: boolean;
  /** The nodes that take part. */
  readonly nodes: readonly string[];
  /** Those that failed in the middle of it. */
  readonly failed: readonly string[];
}

/** A client's change of topology, or purge, that the home has accepted. */
export interface AcceptedChange {
  readonly vhost: string;
  /** With its names resolved. */
  readonly method: Method;
  /** `exclusive` if it concerns an exclusive queue, and `temporary` if something else that does not last. */
  readonly life: "lasting" | "temporary" | "exclusive";
  readonly home: string;
  /** The nodes that took it, the home among them. */
  readonly takers: readonly string[];
}

export interface Host {
  /** What the other proxies know this one by. */
  readonly id?: string;
  connect(node: string, peer: Peer, route: Route): Transport;
  /** Real elapsed time. Deadlines run on `Hub.nowMs`, which skips time in which the process was stalled. */
  clockMs(): number;
  /** Since 1970. Only for what a broker takes as a date. */
  wallMs(): number;
  /** Unique, and fit for a queue name. */
  randomName(): string;
  /** Asks for one call of `Hub.flush`, soon. */
  scheduleFlush(): void;
  /** Runs it in a millisecond or so. */
  shortly?(run: () => void): void;
  /** A link broke: the node may have failed. */
  suspect(node: string): void;
  /** The node refused what the home accepted. It takes no publishes until the next view says so. */
  repair(node: string, reason: string): void;
  /** Has the other proxies note a declare that leads to a stream, given as a frame. `done` comes later. */
  shareStream(vhost: string, method: Buffer, done: () => void): void;
  /** Whether the node's copy of a queue lately had messages ready, by a count that needs no client's link. */
  hasReady?(node: string, vhost: string, queue: string): boolean;
  /** Whether no other proxy serves the fleet, so that every client's publish passes through this one. */
  isAlone?(): boolean;
  /** Calls `ready` later, when a purge may begin or with why it may not. Returns what ends it. */
  beginPurge?(vhost: string, queue: string, ready: (refusal: string | undefined) => void): () => void;
  /**
   * Whether it is written down that a node other than the home may hold this route's messages, or with no route any of
   * the vhost's. If not, that begins, and the clients are woken when it is done.
   */
  mayPublish?(node: string, vhost: string, route: string | undefined): boolean;
  /** `done` comes later, with the reason if a node that takes no part may hold messages that it would destroy. */
  checkRemoval?(removal: Removal, done: (refusal: string | undefined) => void): void;
  /**
   * True if the client may be answered at once. Otherwise `done` is called once the nodes that lack the change are
   * fenced, with false if it must be made again.
   */
  changed(change: AcceptedChange, done: (stands: boolean) => void): boolean;
  log(level: "debug" | "info" | "warn" | "error", fields: object, message: string): void;
}

export interface Settings {
  readonly spread: readonly SpreadRule[];
  readonly loopbackUsers: readonly string[];
  /** Some node is told each client's address, so a link may pass only to a client from the same host. */
  readonly passesAddresses?: boolean;
  readonly holdForMs: number;
  /** Unconfirmed publishes and waiting commands of one client, past which it is not read. */
  readonly clientBytes: number;
  /** Every byte of a message that is in memory, over all clients. */
  readonly processBytes: number;
  readonly messageBytes: number;
  /** The memory of settled messages. Without it, nothing is stamped or suppressed. */
  readonly duplicateBytes?: number;
}
