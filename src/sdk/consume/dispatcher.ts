/** Takes each delivery from its arrival to its ack: its turn, its claim, the handler, and what follows. */

import type { Message as Delivered } from "amqplib";
import { parseDurationMs } from "../../support/units.ts";
import { Fifo } from "../../support/fifo.ts";
import { type Claim, type Claimant, type Dedup, NO_CLAIM } from "../dedup/dedup.ts";
import { DeadLetterError, HandlerAbortedError, RequeueError, type WarrenError } from "../base/errors.ts";
import { attemptOf, failureHeaders, head, HEADER, isFromLaterVersion, textOf } from "../base/headers.ts";
import {
  CLAIM_RETRY_MS,
  MAX_TIMEOUT_MS,
  REQUEUE_DELAY_MS,
  RETRY_REFUSALS,
  SHORT_STRING_BYTES,
} from "../base/limits.ts";
import { copyOf, failureOf, type Outgoing, usableId } from "../send/outgoing.ts";
import { deadQueueOf, queueRoute } from "../base/routes.ts";
import { type Result, Run } from "./run.ts";
import type { ConsumerSettings } from "../settings.ts";
import type { Handler, Headers, Outcome, Status } from "../base/types.ts";
import { backoffMs, pause, Slots, Tally } from "../base/waits.ts";

/** What a consumer needs of its client. */
export interface Host {
  readonly dedup: Dedup | undefined;
  sendCopy(copy: Outgoing, signal: AbortSignal): Promise<unknown>;
  report(status: Status): void;
  record(outcome: Outcome): void;
}

/** The channel that deliveries came on. Whatever is unacked when it closes goes back to the queue. */
export interface Feed {
  /** Does nothing once the channel has closed. */
  ack(delivered: Delivered): void;
  readonly frameMaxBytes: number;
  /** The channel has closed, or is closing. */
  readonly closed: AbortSignal;
  /** No more of its deliveries are started. It aborts no later than `closed`. */
  readonly stopped: AbortSignal;
}

interface Delivery extends Claimant {
  readonly feed: Feed;
  readonly delivered: Delivered;
  readonly headers: Headers;
  readonly id: string | undefined;
  readonly key: string | undefined;
  durationMs: number;
}

export class Dispatcher<Body> {
  readonly #settings: ConsumerSettings<Body>;
  readonly #handler: Handler<Body>;
  readonly #host: Host;
  readonly #dedup: Dedup | undefined;
  readonly #scope: string;
  readonly #slots: Slots;
  /** For each key in hand, the deliveries behind it. It outlives a channel, as a running handler does. */
  readonly #behind = new Map<string, Fifo<Delivery>>();
  readonly #runs = new Set<Run<Body>>();
  readonly #unsettled = new Tally();

  constructor(settings: ConsumerSettings<Body>, handler: Handler<Body>, host: Host) {
    this.#settings = settings;
    this.#handler = handler;
    this.#host = host;
    this.#dedup = settings.dedup ? host.dedup : undefined;
    this.#scope = encodeURIComponent(settings.queue);
    this.#slots = new Slots(settings.concurrency);
  }

  get running(): number {
    return this.#runs.size;
  }

  accept(feed: Feed, delivered: Delivered): void {
    const headers: Headers = delivered.properties.headers ?? {};
    const key = textOf(headers[HEADER.key]);
    const delivery = { feed, delivered, headers, key, id: usableId(delivered.properties), durationMs: 0 };
    const line = key === undefined ? undefined : this.#behind.get(key);
    if (line) line.push(delivery);
    else void this.#work(delivery);
  }

  idle(): Promise<void> {
    return this.#unsettled.empty();
  }

  abortRuns(): void {
    for (const run of this.#runs) run.abort("CLOSED", "the consumer closed before the handler finished");
  }

  async #work(first: Delivery): Promise<void> {
    const { key } = first;
    this.#unsettled.add();
    if (key === undefined) {
      await this.#process(first);
    } else {
      const line = new Fifo<Delivery>();
      this.#behind.set(key, line);
      for (let next: Delivery | undefined = first; next; next = line.shift()) await this.#process(next);
      this.#behind.delete(key);
    }
    this.#unsettled.remove();
  }

  async #process(delivery: Delivery): Promise<void> {
    const { feed, headers, id } = delivery;
    if (isFromLaterVersion(headers)) {
      return this.#onFailure(delivery, new DeadLetterError("a later version of Warren wrote this message"));
    }
    while (!feed.stopped.aborted) {
      await this.#slots.take();
      const claim = await this.#claim(delivery);
      if (typeof claim === "string") {
        this.#slots.give();
        if (claim === "duplicate" || claim === "expired") return this.#ack(delivery, claim);
        // Its holder may yet die, so it is neither acked nor charged an attempt.
        await pause(CLAIM_RETRY_MS, feed.stopped);
        continue;
      }
      const result = await this.#run(delivery, claim);
      this.#slots.give();
      if (result.ok) {
        if (!(await claim.complete())) {
          this.#host.report({ type: "repeat-possible", queue: this.#settings.queue, messageId: id! });
        }
        return this.#ack(delivery, "handled");
      }
      await claim.release();
      const holdMs = holdMsOf(result.error);
      if (holdMs === undefined) return this.#onFailure(delivery, result.error);
      this.#record(delivery, "requeued", result.error);
      // It stays here. A nack would spend a quorum queue's delivery limit, and let others of its key overtake.
      await pause(holdMs, feed.stopped);
    }
  }

  /** It keeps its slot while Redis is away, so that the deliveries start in order when Redis is back. */
  async #claim(delivery: Delivery): Promise<Claim | "duplicate" | "expired" | "later"> {
    const { feed, headers, id } = delivery;
    const expiresAt = headers[HEADER.expiresAt];
    while (!feed.stopped.aborted) {
      if (typeof expiresAt === "number" && Date.now() > expiresAt) return "expired";
      if (!this.#dedup || id === undefined) return NO_CLAIM;
      const claim = await this.#dedup.claim(this.#scopeOf(headers), id, delivery);
      if (claim === "done") return "duplicate";
      if (claim === "busy") break;
      if (claim === "unknown") await pause(CLAIM_RETRY_MS, feed.stopped);
      else if (feed.stopped.aborted) await claim.release();
      else return claim;
    }
    return "later";
  }

  /** One id may be sent to several topics, such as an order's id for each event in its life. */
  #scopeOf(headers: Headers): string {
    const topic = textOf(headers[HEADER.topic]);
    if (topic === undefined) return this.#scope;
    return `${this.#scope}/${encodeURIComponent(head(topic, SHORT_STRING_BYTES))}`;
  }

  async #run(delivery: Delivery, claim: Claim): Promise<Result> {
    const startedMs = performance.now();
    const run = new Run(this.#settings, this.#handler, delivery.delivered);
    if (claim !== NO_CLAIM) {
      claim.onLost = () =>
        run.abort("LEASE_LOST", "the lease in Redis ended, so another consumer may take over");
    }
    this.#runs.add(run);
    const result = await run.result;
    this.#runs.delete(run);
    delivery.durationMs = performance.now() - startedMs;
    return result;
  }

  /** The original is acked only once its copy is confirmed. If its channel closes first, it comes again. */
  async #onFailure(delivery: Delivery, error: unknown): Promise<void> {
    const { feed, delivered, headers } = delivery;
    const { queue, attempts, retryDelayMs } = this.#settings;
    const attempt = attemptOf(headers, queue);
    const isFinal = attempt >= attempts || error instanceof DeadLetterError;
    let refusals = 0;
    let refusal: WarrenError | undefined;
    for (let failures = 0; !feed.closed.aborted; failures++) {
      // If the dead letter fails too, the two take turns, so that mending either route frees the consumer.
      const isDead = isFinal || (refusals >= RETRY_REFUSALS && refusal !== undefined);
      const route = isDead ? queueRoute(deadQueueOf(queue)) : queueRoute(queue, retryDelayMs(attempt));
      const failure = failureOf(queue, attempt, error, isDead ? refusal : undefined);
      const copy = copyOf(delivered, route, failureHeaders(headers, queue, failure), feed.frameMaxBytes);
      try {
        await this.#host.sendCopy(copy, feed.closed);
        return this.#ack(delivery, isDead ? "dead-lettered" : "retried", error);
      } catch (caught) {
        if (feed.closed.aborted) break;
        const problem = caught as WarrenError;
        refusal =
          !isDead && (problem.code === "REFUSED" || problem.code === "UNROUTABLE") ? problem : undefined;
        if (refusal) refusals++;
        this.#host.report({ type: "copy-failed", queue, error: problem });
        await pause(backoffMs(failures), feed.stopped);
        if (feed.stopped.aborted) break;
      }
    }
    this.#record(delivery, "requeued", error);
  }

  #ack(delivery: Delivery, type: Outcome["type"], error?: unknown): void {
    delivery.feed.ack(delivery.delivered);
    this.#record(delivery, type, error);
  }

  #record({ delivered, headers, durationMs }: Delivery, type: Outcome["type"], error: unknown): void {
    const { queue } = this.#settings;
    const messageId = delivered.properties.messageId as string | undefined;
    this.#host.record({ type, queue, messageId, attempt: attemptOf(headers, queue), durationMs, error });
  }
}

/** How long to hold a message that is put back, or nothing if the error spends an attempt. */
function holdMsOf(error: unknown): number | undefined {
  if (error instanceof HandlerAbortedError) return error.code === "TIMEOUT" ? undefined : 0;
  if (!(error instanceof RequeueError)) return undefined;
  const delayMs = typeof error.delay === "string" ? parseDurationMs(error.delay) : error.delay;
  return delayMs !== undefined && delayMs >= 0 ? Math.min(delayMs, MAX_TIMEOUT_MS) : REQUEUE_DELAY_MS;
}
