/** A delivery in a consumer's hands, and what the consumer has around it. */

import type { Message as Delivered } from "amqplib";
import { attemptOf } from "../base/headers.ts";
import type { Outcome, Status } from "../base/types.ts";
import type { Claimant, Dedup } from "../dedup/dedup.ts";
import type { Outgoing } from "../send/outgoing.ts";
import { Received } from "./received.ts";

/** What a consumer needs of its client. */
export interface Host {
  readonly dedup: Dedup | undefined;
  sendCopy(copy: Outgoing, signal?: AbortSignal): Promise<unknown>;
  /** While a handler runs, a send to its message's `replyTo` is a reply. Returns what ends that. */
  expectReply(replyTo: string): () => void;
  report(status: Status): void;
  record(outcome: Outcome): void;
}

/** The channel that deliveries came on. Whatever is unacked when it closes goes back to the queue. */
export interface Feed {
  /** Once for each delivery. Does nothing once the channel has closed. */
  ack(delivered: Delivered): void;
  /** Gives nothing once the channel has closed. */
  get(queue: string): Promise<Delivered | undefined>;
  readonly frameMaxBytes: number;
  /** The channel has closed, or is closing. */
  readonly closed: AbortSignal;
  /** No more of its deliveries are started. It aborts no later than `closed`. */
  readonly stopped: AbortSignal;
}

export class Delivery extends Received implements Claimant {
  readonly feed: Feed;
  attempt: number;
  durationMs = 0;
  identity: string | undefined;
  token: string | undefined;
  isAcked = false;
  /** No other handler of its consumer may run beside its own. */
  runsAlone = false;
  /** It is dead-lettered for this without a run. */
  verdict: Error | undefined;
  /** Called each time it starts to wait, and when the consumer is done with it. */
  onRest: ((isDone: boolean) => void) | undefined;

  constructor(feed: Feed, delivered: Delivered, queue: string) {
    super(delivered, queue);
    this.feed = feed;
    this.attempt = attemptOf(this.headers, queue);
  }

  ack(): void {
    if (!this.isAcked) this.feed.ack(this.delivered);
    this.isAcked = true;
  }
}
