/** The worker's health checks and metrics. */

import type { Server } from "node:http";
import { createAdaptorServer } from "@hono/node-server";
import { Hono } from "hono";
import { collectDefaultMetrics, Counter, Gauge, Histogram, Registry } from "prom-client";
import type { Address } from "../support/address.ts";
import { listen } from "../support/listen.ts";
import type { Log } from "../support/log.ts";
import type { Worker } from "./worker.ts";

const DURATION_BUCKETS_SECONDS = [0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10, 30, 120];
const MAX_CONNECTIONS = 64;
const IDLE_TIMEOUT_MS = 10_000;

/** It serves until the process exits, so that /readyz fails while running handlers finish. */
export async function serveMonitor(worker: Worker, address: Address, log: Log): Promise<Address> {
  const server = createAdaptorServer({ fetch: createApp(worker, log).fetch }) as Server;
  server.maxConnections = MAX_CONNECTIONS;
  server.timeout = IDLE_TIMEOUT_MS;
  const bound = await listen(server, address);
  server.on("error", (error) => log.error({ err: error }, "the admin server cannot accept a connection"));
  return bound;
}

function createApp(worker: Worker, log: Log): Hono {
  const registry = createRegistry(worker, log);
  registry.setDefaultLabels({ queue: worker.queue });
  return new Hono()
    .get("/healthz", (context) => context.text("ok\n"))
    .get("/readyz", (context) => (worker.ready ? context.text("ready\n") : context.text("not ready\n", 503)))
    .get("/metrics", async (context) =>
      context.text(await registry.metrics(), 200, { "content-type": registry.contentType }),
    );
}

function createRegistry(worker: Worker, log: Log): Registry {
  const registry = new Registry();
  const named = (name: string, help: string): { name: string; help: string; registers: Registry[] } => ({
    name: `warren_worker_${name}`,
    help,
    registers: [registry],
  });
  const counter = (name: string, help: string, label: string, totals: Record<string, number>): Counter =>
    new Counter({
      ...named(name, help),
      labelNames: [label],
      collect() {
        this.reset();
        for (const [value, total] of Object.entries(totals)) this.inc({ [label]: value }, total);
      },
    });
  const gauge = (name: string, help: string, read: () => number): Gauge =>
    new Gauge({
      ...named(name, help),
      collect() {
        this.set(read());
      },
    });

  const { outcomes, failures, restarts, emits } = worker.counts;
  counter("messages_total", "Deliveries, by what became of them.", "outcome", outcomes);
  counter("failures_total", "Messages that a handler did not finish.", "cause", failures);
  counter("restarts_total", "Long-lived processes that ended and were started again.", "cause", restarts);
  counter("emits_total", "Emits and published outputs.", "result", emits);
  gauge("ready", "1 while /readyz passes.", () => Number(worker.ready));
  gauge("processes", "Handlers running now.", () => worker.supervisor.running);
  gauge("messages_in_hand", "Messages in a handler or waiting for one.", () => worker.messagesInHand);
  new Counter({
    ...named("dropped_log_lines_total", "Log lines dropped while the log's reader was stalled."),
    collect() {
      this.reset();
      this.inc(log.droppedLines());
    },
  });
  const durations = new Histogram({
    ...named("handler_seconds", "Time from taking a message to its result."),
    buckets: DURATION_BUCKETS_SECONDS,
  });
  worker.client.on("outcome", ({ durationMs }) => {
    if (durationMs > 0) durations.observe(durationMs / 1000);
  });
  collectDefaultMetrics({ register: registry });
  return registry;
}
