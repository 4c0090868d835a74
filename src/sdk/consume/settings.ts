/** Checks the options of `consumeMessage`. */

import { type BodySettings, bodySettings } from "../base/body.ts";
import * as check from "../base/checks.ts";
import { optionalArguments } from "../base/headers.ts";
import * as limits from "../base/limits.ts";
import { consumerNeeds, isDeadQueue, type Need } from "../base/routes.ts";
import type * as api from "../base/types.ts";
import type { Rule } from "./identity.ts";

export interface ConsumerSettings<Body> extends BodySettings<Body> {
  readonly queue: string;
  readonly queueArguments: api.Headers | undefined;
  readonly needs: readonly Need[];
  readonly declares: boolean;
  readonly concurrency: number;
  readonly prefetch: number;
  readonly timeoutMs: number;
  readonly rateLimit: { readonly max: number; readonly perMs: number } | undefined;
  readonly attempts: number;
  /** After this attempt has failed. */
  readonly retryDelayMs: (attempt: number) => number;
  readonly keepsOrder: boolean;
  readonly replies: boolean;
  readonly dedup: Rule | ((message: api.Message<never>) => unknown) | false;
}

export function consumerSettings<Body>(
  name: string,
  options: api.ConsumeOptions<Body>,
  declares = true,
): ConsumerSettings<Body> {
  return check.readOptions("consumeMessage", options, (given) => settingsOf(name, given, declares));
}

function settingsOf<Body>(
  name: string,
  options: api.ConsumeOptions<Body>,
  declares: boolean,
): ConsumerSettings<Body> {
  const queue = check.queueName(name);
  // A message that is replayed and dies again is news to a reader of dead letters.
  const { retry = {}, rateLimit, dedup = !isDeadQueue(queue) } = options;
  if (typeof dedup !== "function") check.oneOf("dedup", dedup, [true, false, "id", "content"]);
  check.checkKeys("retry", retry, {
    attempts: true,
    delay: true,
    factor: true,
    maxDelay: true,
    ordered: true,
  });
  const replies = check.flag("reply", options.reply, false);
  const keepsOrder = check.flag("retry.ordered", retry.ordered, false);
  declares = check.flag("declare", options.declare, declares);
  const concurrency = check.integer("concurrency", options.concurrency ?? 1, 1, limits.MAX_PREFETCH);
  const usualPrefetch = 2 * concurrency + (keepsOrder || !declares ? limits.ORDERED_PREFETCH : 0);
  const prefetch = options.prefetch ?? Math.min(usualPrefetch, limits.MAX_PREFETCH);
  const delayMs = check.durationMs(
    "retry.delay",
    retry.delay ?? limits.RETRY_DELAY_MS,
    0,
    limits.MAX_DELAY_MS,
  );
  const maxDelay = retry.maxDelay ?? Math.max(delayMs, limits.MAX_RETRY_DELAY_MS);
  const maxDelayMs = check.durationMs("retry.maxDelay", maxDelay, 0, limits.MAX_DELAY_MS);
  const { factor = 2, attempts = replies ? 1 : limits.ATTEMPTS } = retry;
  if (!(Number.isFinite(factor) && factor >= 1))
    throw check.invalid("retry.factor must be a number of at least 1");
  if (rateLimit !== undefined) check.checkKeys("rateLimit", rateLimit, { max: true, per: true });
  const queueArguments = optionalArguments("queueArguments", options.queueArguments);
  const topics = check
    .list("topics", options.topics ?? [])
    .map((topic) => check.brokerName("a topic", topic));
  const bindings = check.list("bindings", options.bindings ?? []).map(checkBinding);
  return {
    ...bodySettings(options),
    queue,
    queueArguments,
    needs: declares ? consumerNeeds(queue, queueArguments, topics, bindings) : [],
    declares,
    concurrency,
    prefetch: check.integer("prefetch", prefetch, concurrency, limits.MAX_PREFETCH),
    timeoutMs: check.durationMs("timeout", options.timeout ?? limits.HANDLER_TIMEOUT_MS),
    rateLimit: rateLimit && {
      max: check.integer("rateLimit.max", rateLimit.max, 1, limits.MAX_RATE),
      perMs: check.durationMs("rateLimit.per", rateLimit.per ?? 1000),
    },
    attempts: check.integer("retry.attempts", attempts, 1, Number.MAX_SAFE_INTEGER),
    retryDelayMs: (attempt) => delayMs && Math.round(Math.min(maxDelayMs, delayMs * factor ** (attempt - 1))),
    keepsOrder,
    replies,
    dedup: dedup === true ? "sealed" : dedup,
  };
}

function checkBinding(binding: api.Binding): api.Binding {
  check.checkKeys("a binding", binding, { exchange: true, routingKey: true, arguments: true, type: true });
  return {
    exchange: check.brokerName("a binding's exchange", binding.exchange),
    routingKey: check.routingKey(binding.routingKey ?? ""),
    arguments: optionalArguments("binding's arguments", binding.arguments),
    type: check.optionalText("a binding's type", binding.type),
  };
}

/** A handler may keep the event loop for all of its timeout, and the broker waits for two heartbeats. 0 is none. */
export function heartbeatFor(timeoutMs: number): number {
  return limits.PATIENT_HEARTBEATS_S.find((heartbeatS) => timeoutMs <= heartbeatS * 1500) ?? 0;
}

export function closeTimeoutMs(options: api.CloseOptions): number {
  check.checkKeys("close", options, { timeout: true });
  return check.durationMs("timeout", options.timeout ?? limits.CLOSE_TIMEOUT_MS, 0);
}
