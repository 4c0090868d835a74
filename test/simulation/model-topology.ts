/** A modelled node's queues, exchanges and bindings. */

import type { Copy } from "./ledger.ts";
import { EXCHANGE, QUEUES } from "./world.ts";

export interface Message {
  id: number;
  copy: Copy;
  /** When it was published, or dead-lettered. */
  bornAt: number;
  /** How often it has come back to its queue. */
  returns: number;
  ordinal: number;
  exchange: string;
  routingKey: string;
  properties: Buffer;
  body: Buffer;
  /** Survives a kill. */
  stored: boolean;
  redelivered: boolean;
}

export interface Queue<Consumer = any> {
  name: string;
  ready: Message[];
  consumers: Consumer[];
  owner?: object;
}

export function putBack(queue: Queue, message: Message) {
  message.redelivered = true;
  queue.ready.push(message);
  queue.ready.sort((a, b) => a.ordinal - b.ordinal);
}

export class Topology {
  readonly queues = new Map<string, Queue>();
  /** The scratch exchanges, which fan out, with their queues. */
  exchanges = new Map<string, Set<string>>();

  constructor() {
    for (const name of QUEUES) this.declare(name);
  }

  declare(name: string, owner?: object) {
    if (!this.queues.has(name)) this.queues.set(name, { name, ready: [], consumers: [], owner });
    return this.queues.get(name)!;
  }

  delete(name: string) {
    this.queues.delete(name);
    for (const bound of this.exchanges.values()) bound.delete(name);
  }

  /** Undefined if there is no such exchange. */
  route(exchange: string, routingKey: string) {
    const isShared = exchange === "" || exchange === EXCHANGE;
    const names = isShared ? (routingKey === "both" ? QUEUES : [routingKey]) : this.exchanges.get(exchange);
    return names && [...names].flatMap((name) => this.queues.get(name) ?? []);
  }

  /** What the fleet's sync does. True if anything changed. */
  match(home: Topology) {
    const before = this.describe();
    for (const { name, owner } of this.queues.values())
      if (!owner && !home.queues.has(name)) this.delete(name);
    for (const { name, owner } of home.queues.values()) if (!owner) this.declare(name);
    this.exchanges = structuredClone(home.exchanges);
    return this.describe() !== before;
  }

  private describe() {
    const bindings = [...this.exchanges].map(([name, bound]) => `${name}:${bound.size}`);
    return [...this.queues.keys(), ...bindings].sort().join();
  }
}
