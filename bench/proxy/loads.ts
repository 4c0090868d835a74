/** The loads. Every message is confirmed, delivered and acked, and persistent unless said otherwise. */

import { readdirSync, readFileSync } from "node:fs";
import { setTimeout as sleep } from "node:timers/promises";
import { passiveDeclare } from "../../src/amqp/passive.ts";
import { until } from "../../test/support/until.ts";
import { Connection, publishFrames, type Target } from "./connection.ts";

export interface Shape {
  queues: string[];
  sizeBytes: number;
  unconfirmed: number;
  prefetch: number;
  channels: number;
  /** Pairs of a publishing and a consuming connection. */
  pairs: number;
  persistent?: boolean;
}

export const USUAL = { sizeBytes: 1024, unconfirmed: 500, prefetch: 200, channels: 1, pairs: 1 };

/** CPU time of every thread of these processes, in microseconds. */
export function cpuUs(pids: number[]) {
  const tasks = pids.flatMap((pid) =>
    readdirSync(`/proc/${pid}/task`).map((task) => `/proc/${pid}/task/${task}/schedstat`),
  );
  return tasks.reduce((sum, file) => sum + parseInt(readFileSync(file, "utf8")) / 1000, 0);
}

/** Counts how many of a channel's publishes each confirm settles. */
class Confirms {
  private prefix = 0;
  private readonly ahead = new Set<number>();

  settle(tag: number, multiple: boolean) {
    let count = multiple ? 0 : 1;
    if (!multiple) this.ahead.add(tag);
    else while (this.prefix < tag) if (!this.ahead.delete(++this.prefix)) count++;
    while (this.ahead.size > 0 && this.ahead.delete(this.prefix + 1)) this.prefix++;
    return count;
  }
}

export async function startConsumer(target: Target, queues: string[], prefetch: number, channels = 1) {
  const consumer = await Connection.open(target);
  for (let channel = 1; channel <= channels; channel++) {
    await consumer.openChannel(channel);
    const own =
      queues.length < channels
        ? [queues[channel % queues.length]]
        : queues.filter((_, index) => index % channels === channel - 1);
    await consumer.consume(channel, own, prefetch);
  }
  return consumer;
}

/** Publishes as fast as the path takes it, while keeping the queues short. */
export class Stream {
  private sent = 0;
  private confirmed = 0;
  delivered = 0;
  private running = false;
  longestGapMs = 0;
  private lastConfirmMs = 0;
  private readonly frames: Buffer[];
  private readonly connections: Connection[] = [];
  private readonly pumps: (() => void)[] = [];

  private constructor(private readonly shape: Shape) {
    const { queues, channels, sizeBytes, persistent } = shape;
    const count = Math.max(queues.length, channels);
    this.frames = Array.from({ length: count }, (_, index) =>
      publishFrames(1 + (index % channels), queues[index % queues.length], sizeBytes, persistent),
    );
  }

  static async open(target: Target, shape: Shape) {
    const stream = new Stream(shape);
    for (let pair = 0; pair < shape.pairs; pair++) await stream.addPair(target);
    return stream;
  }

  private async addPair(target: Target) {
    const { queues, channels, prefetch, unconfirmed, pairs } = this.shape;
    const consumer = await startConsumer(target, queues, prefetch, channels);
    const publisher = await Connection.open(target);
    this.connections.push(consumer, publisher);
    const confirms = Array.from({ length: channels + 1 }, () => new Confirms());
    for (let channel = 1; channel <= channels; channel++) await publisher.openChannel(channel, true);
    let inFlight = 0;
    const pump = () => {
      const room = Math.min(
        unconfirmed - inFlight,
        (2 * unconfirmed + prefetch) * pairs - (this.sent - this.delivered),
      );
      if (!this.running || room <= 0) return;
      // Each by itself, as client libraries write them.
      for (let count = 0; count < room; count++)
        publisher.write(this.frames[this.sent++ % this.frames.length]);
      inFlight += room;
    };
    publisher.onConfirm = (channel, tag, multiple) => {
      const count = confirms[channel].settle(tag, multiple);
      inFlight -= count;
      this.confirmed += count;
    };
    publisher.onRead = () => {
      this.longestGapMs = Math.max(this.longestGapMs, performance.now() - this.lastConfirmMs);
      this.lastConfirmMs = performance.now();
      pump();
    };
    consumer.onDelivery = () => this.delivered++;
    consumer.onRead = () => this.pumps.forEach((each) => each());
    this.pumps.push(pump);
  }

  /** Messages a second, and microseconds of CPU per message for each group of processes. */
  async measure<Group extends string>(durationMs: number, groups: Record<Group, number[]>) {
    this.running = true;
    for (const pump of this.pumps) pump();
    await sleep(durationMs / 5);
    const entries = Object.entries<number[]>({ ...groups, generator: [process.pid] });
    const [startMs, before, cpuBefore] = [
      performance.now(),
      this.delivered,
      entries.map(([, pids]) => cpuUs(pids)),
    ];
    this.longestGapMs = 0;
    await sleep(durationMs);
    const count = this.delivered - before;
    const rate = (count * 1000) / (performance.now() - startMs);
    const cpu = Object.fromEntries(
      entries.map(([name, pids], index) => [name, (cpuUs(pids) - cpuBefore[index]) / count]),
    );
    this.running = false;
    await until(() => this.confirmed === this.sent && this.delivered === this.sent, { intervalMs: 5 });
    return { rate, gapMs: this.longestGapMs, ...(cpu as Record<Group | "generator", number>) };
  }

  async close() {
    await Promise.all(this.connections.map((connection) => connection.close()));
  }
}

export async function streamOnce<Group extends string>(
  target: Target,
  shape: Shape,
  durationMs: number,
  groups: Record<Group, number[]>,
) {
  const stream = await Stream.open(target, shape);
  const result = await stream.measure(durationMs, groups);
  await stream.close();
  return result;
}

export function publishAndWait(publisher: Connection, frames: Buffer) {
  publisher.write(frames);
  return new Promise((resolve) => (publisher.onConfirm = resolve));
}

/** Confirm latency in microseconds, with one publish at a time. */
export async function oneAtATime(
  target: Target,
  queue: string,
  sizeBytes: number,
  durationMs: number,
  persistent = true,
) {
  const consumer = await startConsumer(target, [queue], USUAL.prefetch);
  const publisher = await Connection.open(target);
  await publisher.openChannel(1, true);
  const frames = publishFrames(1, queue, sizeBytes, persistent);
  const samples: number[] = [];
  for (const endMs = performance.now() + durationMs; performance.now() < endMs;) {
    const startMs = performance.now();
    await publishAndWait(publisher, frames);
    samples.push((performance.now() - startMs) * 1000);
  }
  await Promise.all([publisher.close(), consumer.close()]);
  samples.sort((a, b) => a - b);
  return { p50: samples[samples.length >> 1], p99: samples[Math.floor(samples.length * 0.99)] };
}

/** Connect, publish with a confirm, close: cycles a second from that many clients at a time. */
export async function shortLived(target: Target, queue: string, clients: number, durationMs: number) {
  const consumer = await startConsumer(target, [queue], USUAL.prefetch);
  const frames = publishFrames(1, queue, USUAL.sizeBytes);
  const result = await cycleRate(clients, durationMs, async () => {
    const publisher = await Connection.open(target);
    await publisher.openChannel(1, true);
    await publishAndWait(publisher, frames);
    await publisher.close();
  });
  await consumer.close();
  return result;
}

export async function cycleRate(clients: number, durationMs: number, cycle: () => Promise<void>) {
  const startMs = performance.now();
  let cycles = 0;
  const client = async () => {
    for (; performance.now() - startMs < durationMs; cycles++) await cycle();
  };
  await Promise.all(Array.from({ length: clients }, client));
  return { rate: (cycles * 1000) / (performance.now() - startMs) };
}

/** Connect, declare a temporary queue, consume it, close. */
export async function visitTemporaryQueue(target: Target) {
  const client = await Connection.open(target);
  await client.openChannel(1);
  const declare = { ...passiveDeclare(""), passive: false, exclusive: true, autoDelete: true };
  const { queue } = (await client.call(1, declare)) as { queue: string };
  await client.consume(1, [queue], USUAL.prefetch);
  await client.close();
}

/** Runs `work` for each index, a few at a time. */
export async function inParallel<Result>(
  count: number,
  work: (index: number, worker: number) => Promise<Result>,
  workers = 8,
) {
  const results: Result[] = [];
  let next = 0;
  const run = async (_: unknown, worker: number) => {
    for (let index = next++; index < count; index = next++) results[index] = await work(index, worker);
  };
  await Promise.all(Array.from({ length: workers }, run));
  return results;
}

export async function declareQueues(target: Target, queues: string[], table?: Buffer) {
  const connections = await inParallel(4, async () => {
    const connection = await Connection.open(target);
    await connection.openChannel(1);
    return connection;
  });
  await inParallel(queues.length, (index, worker) => connections[worker].declare(1, queues[index], table), 4);
  await Promise.all(connections.map((connection) => connection.close()));
}
