/** What follows a run: the reply, the retry or the dead letter, and the ack. */

import { type Encoded, encodeBody } from "../base/body.ts";
import { delayed } from "../base/delays.ts";
import { DeadLetterError, type WarrenError } from "../base/errors.ts";
import { failureHeaders, head, HEADER } from "../base/headers.ts";
import { MAX_TIMEOUT_MS, REMEMBERED_RETRIES, RETRY_REFUSALS, SHORT_STRING_BYTES } from "../base/limits.ts";
import { allowed, deadQueueOf, queueRoute, replyRoute } from "../base/routes.ts";
import type { Outcome } from "../base/types.ts";
import { backoffMs, pause } from "../base/waits.ts";
import { replyOf } from "../send/copy.ts";
import { failureOf } from "../send/failure.ts";
import type { Delivery, Host } from "./delivery.ts";
import type { ConsumerSettings } from "./settings.ts";

export class Settler {
  readonly #settings: ConsumerSettings<unknown>;
  readonly #host: Host;
  /** Retries in place, by digest. The message says nothing of them when its channel closes and it comes again. */
  readonly #inPlace = new Map<string, { readonly attempt: number; readonly dueMs: number }>();

  constructor(settings: ConsumerSettings<unknown>, host: Host) {
    this.#settings = settings;
    this.#host = host;
  }

  ack(delivery: Delivery, type: Outcome["type"], error?: unknown): void {
    delivery.ack();
    if (this.#inPlace.size > 0) this.#inPlace.delete(delivery.digest);
    this.record(delivery, type, error);
  }

  record({ messageId, attempt, durationMs }: Delivery, type: Outcome["type"], error: unknown): void {
    this.#host.record({ type, queue: this.#settings.queue, messageId, attempt, durationMs, error });
  }

  /** The work is done whether or not anybody is left to hear of it. */
  async reply(delivery: Delivery, body: Encoded, reason?: string): Promise<void> {
    const replyTo = head(delivery.properties.replyTo!, SHORT_STRING_BYTES);
    const isLasting = this.#settings.declares && delivery.headers[HEADER.lastingReplyTo];
    const route = isLasting ? queueRoute(replyTo) : replyRoute(replyTo);
    await this.#host.sendCopy(replyOf(delivery, route, body, reason)).catch((error: WarrenError) => {
      this.#host.report({ type: "reply-dropped", replyTo, error });
    });
  }

  /** Takes up a retry in place where a closed channel left it. Returns how long it has still to wait. */
  resume(delivery: Delivery): number {
    const retry =
      this.#inPlace.size > 0 && delivery.delivered.fields.redelivered && this.#inPlace.get(delivery.digest);
    if (!retry) return 0;
    delivery.attempt = retry.attempt;
    return retry.dueMs - performance.now();
  }

  /** Spends an attempt. Resolves to a delay if the next one is to be made here, with the message still in hand. */
  async fail(delivery: Delivery, error: unknown): Promise<number | undefined> {
    const { attempts, retryDelayMs, keepsOrder, declares } = this.#settings;
    const isFinal = delivery.attempt >= attempts || error instanceof DeadLetterError;
    const staysHere = !declares || (keepsOrder && delivery.key !== undefined);
    if ((isFinal || !staysHere) && (await this.#handOn(delivery, error, isFinal))) return undefined;
    const delayMs = Math.min(retryDelayMs(delivery.attempt), MAX_TIMEOUT_MS);
    this.record(delivery, "retried", error);
    if (this.#inPlace.size >= REMEMBERED_RETRIES) this.#inPlace.clear();
    this.#inPlace.set(delivery.digest, { attempt: ++delivery.attempt, dueMs: performance.now() + delayMs });
    return delayMs;
  }

  /**
   * The original is acked only once its copy is confirmed. If its channel closes first, it comes again.
   * False if a delay queue does not answer, so that the retry had better wait here.
   */
  async #handOn(delivery: Delivery, error: unknown, isFinal: boolean): Promise<boolean> {
    const { feed, headers, attempt } = delivery;
    const { queue, queueArguments, retryDelayMs, replies, declares } = this.#settings;
    let refusals = 0;
    let refusal: WarrenError | undefined;
    if (isFinal && replies && delivery.properties.replyTo) {
      const failure = failureOf(queue, attempt, error);
      await this.reply(delivery, encodeBody(failure.error), String(failure.reason));
    }
    for (let failures = 0; !feed.closed.aborted; failures++) {
      // If the dead letter fails too, the two take turns, so that mending either route frees the consumer.
      const isDead = isFinal || (refusals >= RETRY_REFUSALS && refusal !== undefined);
      const route = isDead
        ? queueRoute(deadQueueOf(queue))
        : delayed(queueRoute(queue, queueArguments), retryDelayMs(attempt));
      const failure = failureOf(queue, attempt, error, isDead ? refusal : undefined);
      try {
        await this.#host.sendCopy(
          delivery.copy(allowed(declares, route), failureHeaders(headers, queue, failure)),
          feed.closed,
        );
        this.ack(delivery, isDead ? "dead-lettered" : "retried", error);
        return true;
      } catch (caught) {
        if (feed.closed.aborted) break;
        const problem = caught as WarrenError;
        refusal =
          !isDead && (problem.code === "REFUSED" || problem.code === "UNROUTABLE") ? problem : undefined;
        if (refusal) refusals++;
        this.#host.report({ type: "copy-failed", queue, error: problem });
        if (!isDead && problem.code === "TIMEOUT") return false;
        await pause(backoffMs(failures), feed.stopped);
        if (feed.stopped.aborted) break;
      }
    }
    this.record(delivery, "requeued", error);
    return true;
  }
}
