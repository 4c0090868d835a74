/** Takes each delivery from its arrival to its ack: its turn, its claim, the handler, and any wait to run again. */

import { Fifo } from "../../support/fifo.ts";
import { parseDurationMs } from "../../support/units.ts";
import type { Encoded } from "../base/body.ts";
import { HandlerAbortedError, RequeueError } from "../base/errors.ts";
import { HEADER } from "../base/headers.ts";
import * as limits from "../base/limits.ts";
import type { Handler } from "../base/types.ts";
import { pause, pauseUntil, Slots, Tally } from "../base/waits.ts";
import type { Dedup } from "../dedup/dedup.ts";
import { type Claim, NO_CLAIM } from "../dedup/lease.ts";
import type { Delivery, Host } from "./delivery.ts";
import { chosenIdentity, identityOf } from "./identity.ts";
import { RateLimit } from "./pace.ts";
import { type Result, Run } from "./run.ts";
import type { ConsumerSettings } from "./settings.ts";
import { Settler } from "./settler.ts";

/** How long a delivery stays in hand before it runs again: milliseconds, or until a promise settles. */
type Hold = number | Promise<unknown>;

export class Dispatcher<Body> {
  /** While there is one, no handler starts. */
  paused: Promise<void> | undefined;
  readonly #settings: ConsumerSettings<Body>;
  readonly #handler: Handler<Body>;
  readonly #host: Host;
  readonly #settler: Settler;
  readonly #dedup: Dedup | undefined;
  readonly #scope: string;
  readonly #slots: Slots;
  readonly #rateLimit: RateLimit | undefined;
  /** For each key in hand, the deliveries behind it. It outlives a channel, as a running handler does. */
  readonly #behind = new Map<string, Fifo<Delivery>>();
  /** For each key, a handler that has outlived its run, and when the key stops waiting for it. */
  readonly #overruns = new Map<string, { readonly call: Promise<unknown>; readonly untilMs: number }>();
  readonly #runs = new Set<Run<Body>>();
  readonly #unsettled = new Tally();

  constructor(settings: ConsumerSettings<Body>, handler: Handler<Body>, host: Host) {
    this.#settings = settings;
    this.#handler = handler;
    this.#host = host;
    this.#settler = new Settler(settings, host);
    this.#dedup = settings.dedup ? host.dedup : undefined;
    this.#scope = encodeURIComponent(settings.queue);
    this.#slots = new Slots(settings.concurrency);
    this.#rateLimit = settings.rateLimit && new RateLimit(settings.rateLimit);
  }

  get running(): number {
    return this.#runs.size;
  }

  get holdsKeys(): boolean {
    return this.#behind.size > 0;
  }

  accept(delivery: Delivery): void {
    const line = delivery.key === undefined ? undefined : this.#behind.get(delivery.key);
    if (!line) return void this.#work(delivery);
    line.push(delivery);
    delivery.onRest?.(false);
  }

  idle(): Promise<void> {
    return this.#unsettled.empty();
  }

  abortRuns(): void {
    for (const run of this.#runs) run.abort("CLOSED", "the consumer closed before the handler finished");
  }

  async #work(first: Delivery): Promise<void> {
    const { key } = first;
    const line = key === undefined ? undefined : new Fifo<Delivery>();
    this.#unsettled.add();
    if (line) this.#behind.set(key!, line);
    for (let next: Delivery | undefined = first; next; next = line?.shift()) {
      await this.#process(next);
      next.onRest?.(true);
    }
    if (line) this.#behind.delete(key!);
    this.#unsettled.remove();
  }

  async #process(delivery: Delivery): Promise<void> {
    const { feed, messageId = "", verdict } = delivery;
    const { queue } = this.#settings;
    const settler = this.#settler;
    if (verdict) return settler.fail(delivery, verdict).then(() => {});
    const slots = delivery.runsAlone ? this.#settings.concurrency : 1;
    let hold: Hold | undefined = Math.max(0, settler.resume(delivery)) || undefined;
    for (;;) {
      if (hold !== undefined) {
        delivery.onRest?.(false);
        // It stays here. A nack would spend a quorum queue's delivery limit, and let others of its key overtake.
        await (typeof hold === "number" ? pause(hold, feed.stopped) : pauseUntil(hold, feed.stopped));
      }
      if (feed.stopped.aborted) return;
      const overrun = delivery.key === undefined ? undefined : this.#overruns.get(delivery.key);
      if (overrun) {
        delivery.onRest?.(false);
        await pauseUntil(overrun.call, feed.stopped, overrun.untilMs - performance.now());
      }
      await this.#slots.take(slots);
      let claim: Claim | "duplicate" | "expired" | "later" = NO_CLAIM;
      let result: Result;
      try {
        claim = await this.#claim(delivery);
        if (claim === "duplicate" || claim === "expired") return settler.ack(delivery, claim);
        if (claim === "later") {
          // Its holder may yet die, so it is neither acked nor charged an attempt.
          hold = limits.CLAIM_RETRY_MS;
          continue;
        }
        result = await this.#run(delivery, claim);
      } catch (error) {
        result = { ok: false, error };
      } finally {
        this.#slots.give(slots);
      }
      if (typeof claim === "string") claim = NO_CLAIM;
      if (result.ok) {
        // Before the record, so that a duplicate finds the reply.
        if (result.reply)
          await Promise.all([settler.reply(delivery, result.reply), this.#keep(delivery, result.reply)]);
        if (!(await claim.complete())) this.#host.report({ type: "repeat-possible", queue, messageId });
        return settler.ack(delivery, "handled");
      }
      await claim.release();
      hold = holdOf(result.error);
      if (hold !== undefined) settler.record(delivery, "requeued", result.error);
      else hold = await settler.fail(delivery, result.error);
      if (hold === undefined) return;
    }
  }

  /** It keeps its slot while Redis is away, so that the deliveries start in order when Redis is back. */
  async #claim(delivery: Delivery): Promise<Claim | "duplicate" | "expired" | "later"> {
    const { feed, headers, attempt } = delivery;
    const { dedup: rule, replies } = this.#settings;
    const expiresAt = headers[HEADER.expiresAt];
    if (this.#dedup && typeof rule === "string") delivery.identity = identityOf(delivery, rule, replies);
    else if (this.#dedup && typeof rule === "function")
      delivery.identity = await chosenIdentity(delivery, rule, this.#settings);
    while (!feed.stopped.aborted) {
      if (this.paused) {
        delivery.onRest?.(false);
        await pauseUntil(this.paused, feed.stopped);
        continue;
      }
      if (delivery.key !== undefined && this.#overruns.has(delivery.key))
        throw new HandlerAbortedError("TIMEOUT", "an earlier handler of its key is still running");
      if (typeof expiresAt === "number" && attempt === 1 && Date.now() > expiresAt) return "expired";
      let claim = this.#dedup ? await this.#dedup.claim(this.#scope, delivery) : NO_CLAIM;
      if (claim === "done") {
        if (!replies || !delivery.properties.replyTo) return "duplicate";
        const reply = await this.#dedup!.keptReply(this.#scope, delivery.identity!);
        if (reply) return this.#settler.reply(delivery, reply).then(() => "duplicate");
        claim = NO_CLAIM;
      }
      if (claim === "busy") break;
      if (claim === "unknown") {
        await pause(limits.CLAIM_RETRY_MS, feed.stopped);
        continue;
      }
      let isLost = false;
      if (this.#rateLimit) {
        if (claim !== NO_CLAIM) claim.onLost = () => (isLost = true);
        await this.#rateLimit.pass(feed.stopped);
      }
      if (!feed.stopped.aborted && !isLost && !this.paused) return claim;
      await claim.release();
    }
    return "later";
  }

  /** A request with no id of its own comes again only while its requester waits. */
  async #keep({ identity, properties }: Delivery, reply: Encoded): Promise<void> {
    const { messageId, correlationId, expiration } = properties;
    const keepMs = (messageId === correlationId && Number(expiration)) || Infinity;
    if (identity !== undefined) await this.#dedup?.keepReply(this.#scope, identity, reply, keepMs);
  }

  async #run(delivery: Delivery, claim: Claim): Promise<Result> {
    const { properties, headers, key } = delivery;
    const replyTo = headers[HEADER.lastingReplyTo] ? undefined : properties.replyTo;
    if (replyTo) count(this.#host.requesters, replyTo, 1);
    const startedMs = performance.now();
    const run = new Run(this.#settings, this.#handler, delivery);
    if (claim !== NO_CLAIM) {
      claim.onLost = () =>
        run.abort("LEASE_LOST", "the lease in Redis ended, so another consumer may take over");
    }
    this.#runs.add(run);
    const result = await run.result;
    this.#runs.delete(run);
    if (run.isInHandler && key !== undefined) {
      // Its key's messages may fill the prefetch, so a handler that never ends must not be waited for unasked.
      const waitMs = this.#settings.keepsOrder ? Infinity : limits.OVERRUN_MS;
      const call = pauseUntil(run.call, this.#host.closing, waitMs).then(() => this.#overruns.delete(key));
      this.#overruns.set(key, { call, untilMs: performance.now() + limits.ORDERED_OVERRUN_MS });
    }
    if (replyTo) count(this.#host.requesters, replyTo, -1);
    delivery.durationMs = performance.now() - startedMs;
    return result;
  }
}

function count(counts: Map<string, number>, name: string, change: number): void {
  counts.set(name, (counts.get(name) ?? 0) + change);
  if (counts.get(name) === 0) counts.delete(name);
}

/** How long to hold a message that is put back, or nothing if the error spends an attempt. */
function holdOf(error: unknown): Hold | undefined {
  if (error instanceof HandlerAbortedError) return error.code === "TIMEOUT" ? undefined : 0;
  if (!(error instanceof RequeueError)) return undefined;
  // A promise that has settled already must not make a loop that never yields.
  if (error.until) return Promise.allSettled([error.until, new Promise((resolve) => setImmediate(resolve))]);
  const delayMs = typeof error.delay === "string" ? parseDurationMs(error.delay) : error.delay;
  return delayMs !== undefined && delayMs >= 0
    ? Math.min(delayMs, limits.MAX_TIMEOUT_MS)
    : limits.REQUEUE_DELAY_MS;
}
