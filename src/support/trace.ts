/** W3C trace context. Between processes, OpenTelemetry carries each field in a variable of its name in capitals. */
export const TRACE_FIELDS = ["traceparent", "tracestate", "baggage"] as const;
