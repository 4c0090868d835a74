/** One proxy's part in a round: a moment in which a vhost's clients are paused on every proxy, and queues are carried. */

import { type Method, decodeMethod } from "../../amqp/methods.ts";
import { reason } from "../../amqp/refusal.ts";
import type { Client } from "../client/client.ts";
import type { ClientHub } from "../client/needs.ts";
import type { Consumer } from "../consume/consumer.ts";
import type { Answers, Orders, SharedQueue } from "../drain-orders.ts";
import { REST_MS, TICK_MS } from "../limits.ts";
import type { Task } from "../upstream/call.ts";
import { withTypes } from "./bindings.ts";
import { type ClientMove, consumersOf, isAtRest, NOT_READING, pinnedOf } from "./client-move.ts";
import { QueueMove } from "./queue-move.ts";
import {
  answered,
  checkDeadLetters,
  deliveriesOf,
  ownConsumers,
  settle,
  together,
  Unmoved,
} from "./steps.ts";

export interface RoundOwner {
  moveOf(client: Client): ClientMove | undefined;
  /** Those that wait only for a round, in the order in which they should have one. */
  waiting(): ClientMove[];
  /** If the client is closed, the drain says so. */
  follow(client: Client): void;
}

export function methodIn<Name extends Method["name"]>(base64: string): Method<Name> {
  return decodeMethod(Buffer.from(base64, "base64"), 0) as Method<Name>;
}

/**
 * Above 0 if the client uses the queue. A consumer is fittest to carry it, since it keeps it alive while others let go,
 * and most of all one that is at work.
 */
export function fitnessOf(client: Client, queue: string): number {
  const polls = [...client.channels].some(({ polled }) => polled?.has(queue));
  const consumers = ownConsumers(client, queue);
  const grounds = [
    consumers.some(({ unacked }) => unacked > 0),
    consumers.length > 0,
    polls,
    !!client.owned.declared(queue),
  ];
  return grounds.reduce((fitness, holds) => 2 * fitness + Number(holds), 0);
}

export class Round {
  readonly vhost: string;
  /** By ticks, which run no faster than the clock of the proxy that leads it. */
  readonly untilMs: number;
  isOver = false;
  private readonly hub: ClientHub;
  private readonly owner: RoundOwner;
  private readonly commitByMs: number;
  private readonly keepers = new Map<string, Client>();
  /** From `prepare` on, another proxy may delete these. */
  private queues: readonly string[] = [];
  private deadLetters: Orders["carry"]["deadLetters"] = [];
  private readonly unseated: Consumer[] = [];
  /** Each client that has had an exclusive queue carried, with one of their names. */
  private readonly carried = new Map<Client, string>();

  constructor(hub: ClientHub, owner: RoundOwner, { vhost, forMs }: Orders["hold"]) {
    this.hub = hub;
    this.owner = owner;
    this.vhost = vhost;
    this.untilMs = hub.nowMs + forMs + 2 * TICK_MS;
    this.commitByMs = hub.host.clockMs() + forMs / 3;
  }

  private get clients(): Client[] {
    return [...this.hub.clients].filter(({ vhost, handshake }) => vhost === this.vhost && !handshake);
  }

  *hold({ queues }: Orders["hold"]): Task<Answers["hold"]> {
    const { host } = this.hub;
    const untilMs = host.clockMs() + REST_MS;
    let busy = this.clients;
    for (const client of busy) client.pausedBy = this;
    for (; (busy = busy.filter((client) => !isAtRest(client))).length > 0; yield)
      if (this.isOver || host.clockMs() >= untilMs) return null;
    const running = this.clients.filter(({ isRunning }) => isRunning);
    return queues.map((queue) => {
      let best = 0;
      for (const client of running) {
        const fitness = fitnessOf(client, queue);
        if (fitness > best) this.keepers.set(queue, client);
        best = Math.max(best, fitness);
      }
      return best;
    });
  }

  /** What those who let go hold unacked goes back to the queue, and will be delivered again. */
  *prepare({ keepers }: Orders["prepare"]): Task<boolean> {
    this.queues = keepers.map(([queue]) => queue);
    const own = keepers.filter(([, proxy]) => proxy === this.hub.host.id).map(([queue]) => queue);
    for (const queue of this.keepers.keys()) if (!own.includes(queue)) this.keepers.delete(queue);
    for (const queue of this.queues) {
      for (const consumer of this.hub.queues.consumersOf(this.vhost, queue)) {
        if (consumer.channel.client === this.keepers.get(queue)) continue;
        this.unseated.push(consumer);
        consumer.isMoving = true;
        consumer.channel.consumers.unseat(consumer);
      }
    }
    for (; this.unseated.some(({ seats }) => seats.length > 0); yield) if (this.isOver) return false;
    for (const consumer of this.unseated) consumer.channel.deliveries.unpark(consumer, "requeue");
    const lanes = new Set(this.unseated.flatMap(({ channel }) => [...channel.lanes.values()]));
    for (const queue of this.queues) {
      const others = this.clients.filter((client) => client !== this.keepers.get(queue));
      // One that is still being examined must not be ruled on after it has gone back.
      for (const { deliveries } of others.flatMap(({ channels }) => [...channels]))
        deliveries.suspects.withdraw((delivery) => delivery.queue === queue);
      for (const { delivery } of others.flatMap((client) => deliveriesOf(client, queue))) {
        lanes.add(delivery.lane);
        delivery.giveBack();
        if (delivery.copy) this.hub.copies.release(delivery.copy);
        delivery.copy = undefined;
      }
    }
    try {
      yield* answered(Array.from(lanes, (lane) => lane.call({ name: "channel.flow", active: true })));
      return !this.isOver;
    } catch (error) {
      if (error instanceof Unmoved) return false;
      throw error;
    }
  }

  *carry({ queues, quotas, deadLetters }: Orders["carry"]): Task<Answers["carry"]> {
    this.deadLetters = deadLetters;
    const [, quota = 0] = quotas.find(([proxy]) => proxy === this.hub.host.id) ?? [];
    const waiting = this.owner.waiting().filter(({ client }) => client.pausedBy === this);
    const work = new Map<Client, SharedQueue[]>(waiting.slice(0, quota).map(({ client }) => [client, []]));
    for (const queue of queues) {
      const keeper = this.keepers.get(methodIn<"queue.declare">(queue.declare).queue);
      if (keeper) work.set(keeper, [...(work.get(keeper) ?? []), queue]);
    }
    const failures: Answers["carry"][number][] = [];
    yield* together(Array.from(work, ([client, shared]) => this.move(client, shared, failures)));
    return failures;
  }

  /** Carries these queues, and takes the client and its exclusive queues off the broker if it is there. */
  private *move(client: Client, shared: readonly SharedQueue[], failures: Answers["carry"][number][]): Task {
    const move = this.owner.moveOf(client);
    const from = client.links.usable(this.hub.home!);
    const to = move ? move.target : from;
    const declares = shared.map(({ declare }) => methodIn<"queue.declare">(declare));
    let queues: QueueMove[] = [];
    const { host } = this.hub;
    const readsByMs = host.clockMs() + REST_MS;
    const check = (isTaking: boolean) => (): void => {
      if (isTaking && client.linksPaused && host.clockMs() > readsByMs) throw new Unmoved(NOT_READING);
      if (this.isOver || (isTaking && host.clockMs() > this.commitByMs))
        throw new Unmoved("it took too long");
      if (client.links.usable(from!.node) !== from || to!.stage !== "open")
        throw new Unmoved("its connection broke");
    };
    this.owner.follow(client);
    try {
      if (!from || !to || to.broker.isDrained) throw new Unmoved(move?.problem ?? "its connection broke");
      const bindings = shared.map((queue, index) =>
        withTypes(
          queue.bindings.map((binding) => methodIn<"queue.bind">(binding)),
          client.owned.declared(declares[index]!.queue)?.bindings ?? [],
        ),
      );
      queues = [
        ...declares.map((declare, index) => new QueueMove(client, [from, to], declare, bindings[index]!)),
        ...(move ? client.owned.exclusives() : []).map(
          (queue) => new QueueMove(client, [from, to], queue.method, queue.bindings),
        ),
      ];
      const staying = move ? this.stayingFor(client, queues) : [];
      const sources = this.deadLetters.flatMap(({ source, key }) =>
        queues.some(({ queue }) => (key ?? queue) === queue) ? source : [],
      );
      const takes = [
        checkDeadLetters(from, sources, () => host.clockMs()),
        ...queues.map((queue) => queue.take()),
        ...staying.map((name) => settle(client, from, name)),
      ];
      yield* together(takes, check(true));
      const puts = queues.map((queue) => queue.put());
      yield* together(puts, check(false));
      const exclusive = queues.find(
        ({ queue, isCommitted }) => isCommitted && client.owned.isExclusive(queue),
      );
      if (exclusive) this.carried.set(client, exclusive.queue);
      move?.switchOver();
    } catch (error) {
      if (!(error instanceof Unmoved)) client.broken(error);
      const why = error instanceof Unmoved ? error.message : "Warren hit an internal error";
      const isBroken = queues.some(({ isCommitted }) => isCommitted);
      failures.push(...declares.map(({ queue }) => ({ queue, why, isBroken })));
      if (move) Object.assign(move, { tries: move.tries + 1, problem: why });
      if (isBroken) this.close(client, `a temporary queue could not be carried off a drained broker: ${why}`);
    }
    for (const queue of queues) queue.end();
    while (!this.isOver && consumersOf(client).some(({ isChangingSeats }) => isChangingSeats)) yield;
  }

  /** Auto-delete queues on other brokers, where the client takes a new seat before it leaves the old one. */
  private stayingFor(client: Client, moved: readonly QueueMove[]): string[] {
    const consumers = pinnedOf(client).filter(
      ({ queue, isMoving }) => !isMoving && !moved.some((each) => each.queue === queue),
    );
    if (consumers.some(({ method }) => method.exclusive))
      throw new Unmoved("it is the exclusive consumer of an auto-delete queue on another broker");
    return [...new Set(consumers.map(({ queue }) => queue))];
  }

  private close(client: Client, text: string): void {
    this.owner.follow(client);
    client.guard(() => client.dismiss(reason("CONNECTION_FORCED", text)));
  }

  /** With no verdict, nothing that may have been touched is trusted. The tasks must have seen `isOver`. */
  end(verdict: Orders["end"] | undefined): void {
    const { clients } = this;
    const doubt = (queue: string): string =>
      `queue '${queue}' may have missed messages as it left a drained broker`;
    if (!verdict?.sound.includes(this.hub.host.id ?? ""))
      for (const [client, queue] of this.carried) this.close(client, doubt(queue));
    for (const queue of this.queues.filter((each) => verdict?.broken.includes(each) ?? true))
      for (const client of clients) if (fitnessOf(client, queue) > 0) this.close(client, doubt(queue));
    for (const consumer of this.unseated) consumer.endMove();
    for (const client of clients) {
      if (client.pausedBy === this) client.pausedBy = undefined;
      client.links.wake();
    }
  }
}
