/** The ledger that the models share, and the checks on it. */

import type { Method } from "../../src/amqp/methods.ts";
import { Random } from "../support/random.ts";

/** A rule spreads the queue named "spread". */
export const QUEUES = ["plain", "spread"];

export function idIn(body: Buffer) {
  return body.readUInt32BE(0);
}

export class World {
  readonly random: Random;
  readonly transcript: string[] = [];
  /** The first broken check. It is kept here because the core catches whatever is thrown through it. */
  violation: string | undefined;
  nowMs = 0;
  readonly confirmedByNode = new Set<number>();
  readonly nackedByNode = new Set<number>();
  readonly settledByClient = new Set<number>();
  /** Published with no error, whether or not a confirm was asked for. */
  readonly mustArrive = new Set<number>();
  readonly confirmed = new Set<number>();
  readonly uncommitted = new Set<number>();
  duplicates = 0;
  timeouts = 0;
  /** Order holds only while the same nodes take publishes. */
  steady = true;
  private readonly messages: { size: number; stream?: string; enqueued: boolean }[] = [];
  private readonly lastInStream = new Map<string, number>();

  constructor(
    seed: number,
    private readonly recording: boolean,
  ) {
    this.random = new Random(seed);
  }

  note(who: string, channel?: number, method?: Method, messageId?: number) {
    if (!this.recording) return;
    const { name = "", ...fields } = method ?? {};
    const shown = Object.entries(fields).filter(([, value]) => value && !Buffer.isBuffer(value));
    const parts = [who, channel, name, ...shown.map(([key, value]) => `${key}=${String(value)}`)];
    if (messageId !== undefined) parts.push(`#${messageId}`);
    this.transcript.push(`${String(this.nowMs).padStart(6)} ms  ${parts.join(" ").trim()}`);
  }

  check(condition: unknown, violation: string) {
    if (condition) return;
    this.violation ??= violation;
    throw new Error(this.violation);
  }

  newMessage(stream: string | undefined) {
    const size = this.random.chance(0.03) ? 4000 + this.random.below(14_000) : 4 + this.random.below(40);
    const id = this.messages.push({ size, stream, enqueued: false }) - 1;
    const body = Buffer.alloc(size, id);
    body.writeUInt32BE(id);
    return body;
  }

  checkBody(body: Buffer) {
    const id = idIn(body);
    const intact =
      body.length === this.messages[id]?.size && body.subarray(4).equals(Buffer.alloc(body.length - 4, id));
    this.check(intact, `message ${id} is damaged`);
  }

  enqueued(id: number) {
    const message = this.messages[id];
    this.check(!this.uncommitted.has(id), `message ${id} reached a node before its commit`);
    if (message.enqueued) this.duplicates++;
    message.enqueued = true;
    if (!message.stream || !this.steady) return;
    this.check((this.lastInStream.get(message.stream) ?? -1) < id, `message ${id} was overtaken`);
    this.lastInStream.set(message.stream, id);
  }

  confirmedToClient(id: number) {
    this.check(this.confirmedByNode.has(id), `message ${id} was confirmed, and by no node`);
    this.confirmed.add(id);
  }
}
