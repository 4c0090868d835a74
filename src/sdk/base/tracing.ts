/** W3C trace context, by way of OpenTelemetry. Until the application registers a propagator, nothing is done. */

import type { Context, TextMapGetter } from "@opentelemetry/api";
import { context, propagation, ROOT_CONTEXT, SpanKind, SpanStatusCode, trace } from "@opentelemetry/api";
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
export function startSend(to: string, id: string, headers: Record<string, unknown>): Trace | undefined {
  if (!isOn()) return undefined;
  const active = context.active();
  const parent = trace.getSpan(active) ? active : propagation.extract(active, headers, HEADER_GETTER);
  const started = startSpan(parent, to, id);
  propagation.inject(started, headers);
  return started;
}

export function traceHeaders(current: Trace | undefined): Record<string, string> {
  const headers = {};
  if (current) propagation.inject(current, headers);
  return headers;
}

/** The span of a handler's run has an `attempt`, and that of a send has none. */
export function startSpan(parent: Trace, destination: string, id?: string, attempt?: number): Trace {
  const operation = attempt === undefined ? "send" : "process";
  const kind = attempt === undefined ? SpanKind.PRODUCER : SpanKind.CONSUMER;
  const attributes = {
    "messaging.system": "rabbitmq",
    "messaging.operation.type": operation,
    "messaging.destination.name": destination,
    "messaging.message.id": id,
    "warren.attempt": attempt,
  };
  const tracer = trace.getTracer("warrenmq");
  return trace.setSpan(parent, tracer.startSpan(`${operation} ${destination}`, { kind, attributes }, parent));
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
