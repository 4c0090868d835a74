/** What the moves of clients and of queues are made of. */

import type { Method } from "../../amqp/methods.ts";
import { isSureCount, passiveDeclare } from "../../amqp/passive.ts";
import type { Channel } from "../channel/channel.ts";
import type { Client } from "../client/client.ts";
import type { Consumer } from "../consume/consumer.ts";
import type { Delivery } from "../consume/deliveries.ts";
import type { Call, Task } from "../upstream/call.ts";
import type { Lane, LaneOwner } from "../upstream/lane.ts";
import type { Link } from "../upstream/link.ts";

/** So many round trips through a queue without a delivery show that it sends a consumer none. */
const SURE_SILENCES = 3;

/** These tasks are polled, so nobody needs waking. */
export const NOBODY: LaneOwner = { wake() {} };

/** Why a queue cannot be carried, in wire form. */
export class Unmoved extends Error {
  readonly call: Call | undefined;

  constructor(why: string, call?: Call) {
    super(why);
    this.call = call;
  }
}

export interface Held {
  readonly channel: Channel;
  readonly delivery: Delivery;
}

export function ownConsumers(client: Client, queue: string): Consumer[] {
  return client.hub.queues
    .consumersOf(client.vhost, queue)
    .filter(({ channel }) => channel.client === client);
}

export function openLane(link: Link, owner: LaneOwner): Lane {
  const lane = link.stage === "open" ? link.openLane(0xffff, owner) : undefined;
  if (!lane) throw new Unmoved("its connection broke, or has no channel to spare");
  return lane;
}

export function* answered(calls: readonly Call[]): Task<readonly Call[]> {
  while (calls.some(({ done, lane }) => !done && lane.state === "open")) yield;
  const failed = calls.find(({ refusal }) => refusal) ?? calls.find(({ reply }) => !reply);
  if (failed) throw new Unmoved(failed.refusal?.replyText ?? "its connection broke", failed);
  return calls;
}

/** On a lane of their own, so that a refusal closes nothing else. */
export function* ask(link: Link, ...methods: Method[]): Task<readonly Call[]> {
  if (methods.length === 0) return [];
  const lane = openLane(link, NOBODY);
  const calls = methods.map((method) => lane.call(method));
  calls.at(-1)!.onDone = (): void => lane.close();
  return yield* answered(calls);
}

/** Until what their queues have sent these consumers so far has come. */
export function* arrivals(consumers: readonly Consumer[]): Task {
  const lanes = new Set(consumers.flatMap(({ seats }) => seats.map(({ lane }) => lane)));
  yield* answered(Array.from(lanes, (lane) => lane.call({ name: "channel.flow", active: true })));
}

/**
 * Until the queue has nothing more for the client's consumers: it is empty, they are full, or it prefers others.
 * Undefined if it has gone.
 */
export function* settle(
  client: Client,
  link: Link,
  queue: string,
): Task<Method<"queue.declare-ok"> | undefined> {
  const consumers = ownConsumers(client, queue);
  const isFull = ({ channel, seats }: Consumer): boolean =>
    seats.every(
      (seat) =>
        seat.isFull || seat.lane.deliveries.size >= (channel.consumers.plan.globalOnNodes || Infinity),
    );
  const received = (): number => consumers.reduce((sum, { parked }) => sum + parked.length, client.delivered);
  for (let silences = 0; ; yield) {
    const [wereFull, before] = [consumers.every(isFull), received()];
    let counts: Method<"queue.declare-ok">;
    try {
      counts = (yield* ask(link, passiveDeclare(queue)))[0]!.reply as typeof counts;
    } catch (error) {
      if (error instanceof Unmoved && error.message.includes("- no queue '")) return undefined;
      throw error;
    }
    yield* arrivals(consumers);
    silences = received() === before ? silences + 1 : 0;
    if (counts.messageCount === 0 || wereFull || silences === SURE_SILENCES) return counts;
  }
}

/** No pause keeps a message from expiring, and no binding shows one that is dead-lettered to a queue's name. */
export function* checkDeadLetters(link: Link, sources: readonly string[], clockMs: () => number): Task {
  const askedAtMs = clockMs();
  const calls = yield* ask(link, ...sources.map(passiveDeclare));
  for (const { reply } of calls) {
    const counts = reply as Method<"queue.declare-ok">;
    if (counts.messageCount > 0 || !isSureCount(counts, clockMs() - askedAtMs))
      throw new Unmoved(`queue '${counts.queue}' holds messages that it may dead-letter to it by its name`);
  }
}

/** The queue's messages that the client has been handed, or has parked, and has not settled. */
export function deliveriesOf(client: Client, queue: string): Held[] {
  return [...client.channels].flatMap((channel) =>
    channel.allLanes.flatMap((lane) => {
      lane.sendLateAck();
      const all = lane.deliveries.entries().map(([, delivery]) => delivery as Delivery);
      return all.flatMap((delivery) => (delivery.queue === queue ? { channel, delivery } : []));
    }),
  );
}

/** Runs them side by side. If one of them or `check` throws, the others are left where they stand. */
export function* together(tasks: readonly Task<unknown>[], check = (): void => {}): Task {
  for (let live = tasks; ; yield) {
    check();
    live = live.filter((task) => !task.next().done);
    if (live.length === 0) return;
  }
}
