/** W3C trace context, by way of OpenTelemetry. Until the application registers a propagator, nothing is done. */

import {
  type Attributes,
  type Context,
  context,
  propagation,
  ROOT_CONTEXT,
  SpanKind,
  SpanStatusCode,
  type TextMapGetter,
  trace,
} from "@opentelemetry/api";
import { textOf } from "./headers.ts";
import type { Headers } from "./options.ts";

export type Trace = Context;

const HEADER_GETTER: TextMapGetter<Headers> = {
  keys: (headers) => Object.keys(headers),
  get: (headers, name) => textOf(headers[name]),
};

function isOn(): boolean {
  return propagation.fields().length > 0;
}

/** The trace that a delivery belongs to. It owes nothing to whatever happens to be running. */
export function traceOf(headers: Headers): Trace | undefined {
  return isOn() ? propagation.extract(ROOT_CONTEXT, headers, HEADER_GETTER) : undefined;
}

/** Starts the span of a send and writes it into the headers. Outside a span, it continues what they hold. */
export function startSend(
  destination: string,
  messageId: string,
  headers: Record<string, unknown>,
): Trace | undefined {
  if (!isOn()) return undefined;
  const active = context.active();
  const parent = trace.getSpan(active) ? active : propagation.extract(active, headers, HEADER_GETTER);
  const started = start(parent, "send", SpanKind.PRODUCER, destination, {
    "messaging.message.id": messageId,
  });
  propagation.inject(started, headers);
  return started;
}

export function traceHeaders(current: Trace | undefined): Record<string, string> {
  const headers = {};
  if (current) propagation.inject(current, headers);
  return headers;
}

export function startRun(
  parent: Trace,
  queue: string,
  messageId: string | undefined,
  attempt: number,
): Trace {
  return start(parent, "process", SpanKind.CONSUMER, queue, {
    "messaging.message.id": messageId,
    "warren.attempt": attempt,
  });
}

function start(
  parent: Trace,
  operation: string,
  kind: SpanKind,
  destination: string,
  more: Attributes,
): Trace {
  const attributes = {
    "messaging.system": "rabbitmq",
    "messaging.operation.type": operation,
    "messaging.destination.name": destination,
    ...more,
  };
  const span = trace
    .getTracer("warrenmq")
    .startSpan(`${operation} ${destination}`, { kind, attributes }, parent);
  return trace.setSpan(parent, span);
}

/** `problem` is why the work failed. */
export function endSpan(started: Trace, problem?: string): void {
  const span = trace.getSpan(started)!;
  if (problem !== undefined) span.setStatus({ code: SpanStatusCode.ERROR, message: problem });
  span.end();
}

export function inTrace<Result>(current: Trace | undefined, work: () => Result): Result {
  return current ? context.with(current, work) : work();
}
