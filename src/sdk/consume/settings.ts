/** Checks the options of `consumeMessage`. */

import { type BodySettings, bodySettings } from "../base/body.ts";
import {
  brokerName,
  checkKeys,
  durationMs,
  flag,
  integer,
  invalid,
  list,
  oneOf,
  optionalText,
  queueName,
  routingKey,
} from "../base/checks.ts";
import { optionalArguments } from "../base/headers.ts";
import * as limits from "../base/limits.ts";
import { consumerNeeds, isDeadQueue, type Need, type Route, undeclared } from "../base/routes.ts";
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

const CONSUME_KEYS = {
  concurrency: true,
  prefetch: true,
  timeout: true,
  retry: true,
  rateLimit: true,
  reply: true,
  decode: true,
  schema: true,
  maxUnpackedBytes: true,
  topics: true,
  bindings: true,
  queueArguments: true,
  declare: true,
  dedup: true,
} as const;

export function consumerSettings<Body>(
  name: string,
  options: api.ConsumeOptions<Body>,
  clientDeclares = true,
): ConsumerSettings<Body> {
  checkKeys("consumeMessage", options, CONSUME_KEYS);
  const queue = queueName(name);
  // A message that is replayed and dies again is news to a reader of dead letters.
  const { retry = {}, rateLimit, dedup = !isDeadQueue(queue) } = options;
  if (typeof dedup !== "function") oneOf("dedup", dedup, [true, false, "id", "content"]);
  checkKeys("retry", retry, { attempts: true, delay: true, factor: true, maxDelay: true, ordered: true });
  const replies = flag("reply", options.reply, false);
  const keepsOrder = flag("retry.ordered", retry.ordered, false);
  const declares = flag("declare", options.declare, clientDeclares);
  const concurrency = integer("concurrency", options.concurrency ?? 1, 1, limits.MAX_PREFETCH);
  const usualPrefetch = 2 * concurrency + (keepsOrder || !declares ? limits.ORDERED_PREFETCH : 0);
  const prefetch = options.prefetch ?? Math.min(usualPrefetch, limits.MAX_PREFETCH);
  const delayMs = durationMs("retry.delay", retry.delay ?? limits.RETRY_DELAY_MS, 0, limits.MAX_DELAY_MS);
  const maxDelay = retry.maxDelay ?? Math.max(delayMs, limits.MAX_RETRY_DELAY_MS);
  const maxDelayMs = durationMs("retry.maxDelay", maxDelay, 0, limits.MAX_DELAY_MS);
  const { factor = 2, attempts = replies ? 1 : limits.ATTEMPTS } = retry;
  if (!(Number.isFinite(factor) && factor >= 1)) throw invalid("retry.factor must be a number of at least 1");
  if (rateLimit !== undefined) checkKeys("rateLimit", rateLimit, { max: true, per: true });
  const queueArguments = optionalArguments("queueArguments", options.queueArguments);
  const topics = list("topics", options.topics ?? []).map((topic) => brokerName("a topic", topic));
  const bindings = list("bindings", options.bindings ?? []).map(checkBinding);
  return {
    ...bodySettings(options),
    queue,
    queueArguments,
    needs: declares ? consumerNeeds({ queue, queueArguments, topics, bindings }) : [],
    declares,
    concurrency,
    prefetch: integer("prefetch", prefetch, concurrency, limits.MAX_PREFETCH),
    timeoutMs: durationMs("timeout", options.timeout ?? limits.HANDLER_TIMEOUT_MS),
    rateLimit: rateLimit && {
      max: integer("rateLimit.max", rateLimit.max, 1, limits.MAX_RATE),
      perMs: durationMs("rateLimit.per", rateLimit.per ?? 1000),
    },
    attempts: integer("retry.attempts", attempts, 1, Number.MAX_SAFE_INTEGER),
    retryDelayMs: (attempt) => delayMs && Math.round(Math.min(maxDelayMs, delayMs * factor ** (attempt - 1))),
    keepsOrder,
    replies,
    dedup: dedup === true ? "content" : dedup,
  };
}

function checkBinding(binding: api.Binding): api.Binding {
  checkKeys("a binding", binding, { exchange: true, routingKey: true, arguments: true, type: true });
  return {
    exchange: brokerName("a binding's exchange", binding.exchange),
    routingKey: routingKey(binding.routingKey ?? ""),
    arguments: optionalArguments("binding's arguments", binding.arguments),
    type: optionalText("a binding's type", binding.type),
  };
}

export function allowed({ declares }: { readonly declares: boolean }, route: Route): Route {
  return declares ? route : undeclared(route);
}

/** A handler may keep the event loop for all of its timeout, and the broker waits for two heartbeats. 0 is none. */
export function heartbeatFor(timeoutMs: number): number {
  return limits.PATIENT_HEARTBEATS_S.find((heartbeatS) => timeoutMs <= heartbeatS * 1500) ?? 0;
}

export function closeTimeoutMs(options: api.CloseOptions): number {
  checkKeys("close", options, { timeout: true });
  return durationMs("timeout", options.timeout ?? limits.CLOSE_TIMEOUT_MS, 0);
}
