/** A delivery in a consumer's hands, and what the consumer has around it. */

import type { Message as Delivered } from "amqplib";
import { DeadLetterError } from "../base/errors.ts";
import { attemptOf, isFromLaterVersion } from "../base/headers.ts";
import type { Consumer, Outcome, Status } from "../base/types.ts";
import type { Dedup } from "../dedup/dedup.ts";
import type { Outgoing, Sender } from "../send/outgoing.ts";
import type { Attachment } from "./attachment.ts";
import { Received } from "./received.ts";

/** What a consumer needs of its client. */
export interface Host extends Sender {
  readonly closing: AbortSignal;
  readonly consumers: Set<Consumer>;
  dedup: Dedup | undefined;
  sendCopy(copy: Outgoing, signal?: AbortSignal): Promise<unknown>;
  report(status: Status): void;
  record(outcome: Outcome): void;
}

export class Delivery extends Received {
  readonly feed: Attachment;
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

  constructor(feed: Attachment, delivered: Delivered, queue: string) {
    super(delivered, queue, feed.frameMaxBytes);
    this.feed = feed;
    this.attempt = attemptOf(this.headers, queue);
    if (isFromLaterVersion(this.headers))
      this.verdict = new DeadLetterError("a later version of Warren wrote this message");
  }

  ack(): void {
    if (!this.isAcked) this.feed.ack(this.delivered);
    this.isAcked = true;
  }
}
