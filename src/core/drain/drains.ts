import { passiveDeclare } from "../../amqp/passive.ts";
import { reason } from "../../amqp/refusal.ts";
import { toText } from "../../amqp/text.ts";
import type { Client } from "../client/client.ts";
import type { ClientHub } from "../client/needs.ts";
import type { Answers, Order, Orders, Step } from "../drain-orders.ts";
import type { QueueName } from "../layout.ts";
import { MOVE_TRIES } from "../limits.ts";
import type { Task } from "../upstream/call.ts";
import type { Link } from "../upstream/link.ts";
import { ClientMove, pinnedOf } from "./client-move.ts";
import { fitnessOf, methodIn, Round, type RoundOwner } from "./round.ts";

interface Job {
  readonly task: Task<unknown>;
  readonly done?: ((result: never) => void) | undefined;
}

/** Takes this proxy's clients off the brokers that are drained. Those with temporary queues move in rounds. */
export class Drains implements RoundOwner {
  private readonly hub: ClientHub;
  /** By the link that is left. One that has switched stays until its broker has stopped, or is in use again. */
  private readonly moves = new Map<Link, ClientMove>();
  private readonly rounds = new Map<string, Round>();
  private readonly followed = new Set<Client>();
  private readonly jobs = new Set<Job>();
  /** What would go with each drained broker, by its address, if that stopped now. */
  private readonly lost = new Map<string | undefined, readonly QueueName[]>();
  private isPolling = false;

  constructor(hub: ClientHub) {
    this.hub = hub;
  }

  /** The round that holds the vhost's clients, if one does. */
  roundIn(vhost: string): Round | undefined {
    return this.rounds.size > 0
      ? [...this.rounds.values()].find((round) => round.vhost === vhost)
      : undefined;
  }

  moveOf(client: Client): ClientMove | undefined {
    return client.links.all().flatMap((link) => this.moves.get(link) ?? [])[0];
  }

  follow(client: Client): void {
    this.followed.add(client);
  }

  private get staying(): ClientMove[] {
    return [...this.moves.values()].filter((move) => !move.hasSwitched && move.isDue);
  }

  waiting(): ClientMove[] {
    const ready = this.staying.filter(
      (move) => move.tries < MOVE_TRIES && move.target && move.needsRound && !move.client.linksPaused,
    );
    return ready.sort((a, b) => a.tries - b.tries);
  }

  tick(): void {
    const { nodes, nowMs } = this.hub;
    if (nodes.some(({ brokers }) => brokers.hasDrained)) this.findClients();
    else if (this.followed.size > 0) this.followed.clear();
    for (const move of this.moves.values()) move.client.guard(() => this.tend(move));
    for (const [id, round] of this.rounds) if (nowMs >= round.untilMs) this.endRound(id, undefined);
    this.poll();
  }

  private findClients(): void {
    for (const client of this.hub.clients) {
      for (const link of client.links.all()) {
        const move = link.broker.isDrained && !this.moves.has(link) && new ClientMove(client, link);
        if (!move || !move.isDue) continue;
        this.moves.set(link, move);
        this.follow(client);
      }
    }
  }

  private tend(move: ClientMove): void {
    const { client, from } = move;
    if (!move.hasSwitched) {
      if (move.isDue) move.prepare();
      // A round may be carrying a departing client's queue, for the sake of others.
      else if (!client.pausedBy) return this.forget(move);
      if (move.isDue && move.maySwitchAlone) this.jobs.add({ task: move.switchAlone() });
      return;
    }
    move.tend();
    const { isDrained, isUsable } = from.broker;
    if (!isUsable && move.mayBeMissing) this.checkQueues(move);
    if (move.isBusy || (isDrained && client.isRunning)) return;
    client.hasMoved = false;
    this.moves.delete(from);
  }

  private forget(move: ClientMove): void {
    this.moves.delete(move.from);
    move.drop();
  }

  /** Had it stayed, it would have been closed with the broker, and would have found out what went with that. */
  private checkQueues(move: ClientMove): void {
    const { client, from } = move;
    const link = client.links.usable(from.node);
    const lost = this.lostTo(move);
    move.mayBeMissing = false;
    if (lost) client.dismiss(reason("CONNECTION_FORCED", `queue '${lost.name}' went with its broker`));
    else if (link) client.owned.checkAway(link);
  }

  private lostTo({ client, from }: ClientMove): QueueName | undefined {
    return this.lost
      .get(from.broker.address)
      ?.find(({ vhost, name }) => vhost === client.vhost && fitnessOf(client, name) > 0);
  }

  /** Tasks wait for answers on many lanes, and for a moment only, so they are polled. */
  private readonly poll = (): void => {
    for (const job of this.jobs) {
      try {
        const { done, value } = job.task.next();
        if (done && this.jobs.delete(job)) job.done?.(value as never);
      } catch (error) {
        this.jobs.delete(job);
        this.hub.reportBroken(error, {});
      }
    }
    if (this.jobs.size === 0 || this.isPolling) return;
    this.isPolling = true;
    this.hub.host.shortly?.(() => {
      this.isPolling = false;
      this.poll();
    });
  };

  /** A step of a round that is over here gets no answer. */
  obey(broker: string, order: Order, done: (answer: Answers[Step]) => void): void {
    const round = this.rounds.get(order.round);
    const run = (task: Task<unknown> | undefined): void => {
      if (task) this.jobs.add({ task, done });
      this.poll();
    };
    switch (order.step) {
      case "survey":
        this.lost.set(broker, order.queues);
        return done(this.survey(order));
      case "hold":
        if (this.roundIn(order.vhost) || !this.hub.isLone) return done(null);
        this.rounds.set(order.round, new Round(this.hub, this, order));
        return run(this.rounds.get(order.round)!.hold(order));
      case "prepare":
        return run(round?.prepare(order));
      case "carry":
        return run(round?.carry(order));
      case "end":
        this.endRound(order.round, order);
        return done(true);
      case "finish":
        this.lost.set(broker, order.lost);
        return done(this.finish(order));
    }
  }

  private endRound(id: string, verdict: Orders["end"] | undefined): void {
    const round = this.rounds.get(id);
    if (!round) return;
    this.rounds.delete(id);
    round.isOver = true;
    this.poll();
    round.end(verdict);
  }

  private survey({ queues, declares, autoDelete }: Orders["survey"]): Answers["survey"] {
    const { catalog, host, clients } = this.hub;
    for (const { vhost, declare } of declares)
      if (!catalog.queue(vhost, methodIn<"queue.declare">(declare).queue))
        catalog.declared(vhost, methodIn<"queue.declare">(declare), host.clockMs());
    // It may have been deleted and made again through another proxy, which a sidecar never reads.
    for (const { vhost, name } of autoDelete)
      if (catalog.queue(vhost, name)?.autoDelete === false)
        catalog.declared(
          vhost,
          { ...passiveDeclare(name), passive: false, autoDelete: true },
          host.clockMs(),
        );
    this.findClients();
    const staying = this.staying.filter(({ tries }) => tries < MOVE_TRIES);
    const running = [...clients].filter(({ isRunning }) => isRunning);
    const vhostOf = ({ client }: ClientMove): string => client.vhost;
    return {
      staying: staying.map(vhostOf),
      waiting: this.waiting().map(vhostOf),
      busyLinks: [...this.moves.values()].filter(({ isBusy }) => isBusy).length,
      used: queues.filter(({ vhost, name, isDurable }) =>
        running.some(
          (client) =>
            client.vhost === vhost && (isDurable ? client.consumes(name) : fitnessOf(client, name) > 0),
        ),
      ),
      unknown: staying.flatMap(({ client }) =>
        pinnedOf(client).flatMap(({ queue: name }) =>
          catalog.queue(client.vhost, name) ? [] : { vhost: client.vhost, name },
        ),
      ),
    };
  }

  /** Closes those that the broker's stop would close. The others' links are replaced then, as after any failure. */
  private finish({ obstacles, surveyed }: Orders["finish"]): Answers["finish"] {
    if (!surveyed.includes(this.hub.host.id ?? "")) return { closed: [], stayed: [], unacked: 0 };
    const close = (client: Client, why: string): void =>
      client.guard(() => client.dismiss(reason("CONNECTION_FORCED", `its broker is drained, and ${why}`)));
    for (const { client, from, problem } of this.staying) {
      const [, why = problem] = obstacles.find(([vhost]) => vhost === client.vhost) ?? [];
      if (!client.links.canDoWithout(from) || pinnedOf(client).length > 0)
        close(client, `it cannot move: ${why}`);
    }
    const busy = [...this.moves.values()].filter(({ isBusy }) => isBusy);
    for (const move of busy)
      if (move.awaitsReply) close(move.client, "a call of its own has had no direct reply");
    const closed = [...this.followed].flatMap((client) =>
      client.closeReason ? { ...client.describe(), why: toText(client.closeReason.replyText) } : [],
    );
    for (const client of this.followed)
      if (!client.isRunning || client.closeReason) this.followed.delete(client);
    const lanes = busy.flatMap(({ from }) => from.allLanes);
    const passed = [...this.hub.clients].filter(({ passesTo }) => passesTo?.isDrained);
    const stayed = [
      ...this.staying.map(({ client, problem }) => ({ ...client.describe(), why: toText(problem) })),
      ...[...this.moves.values()].flatMap((move) => {
        const { client, hasSwitched } = move;
        const queue = hasSwitched && client.isRunning && !client.closeReason && this.lostTo(move);
        return queue ? { ...client.describe(), why: toText(`queue '${queue.name}' is still there`) } : [];
      }),
      ...passed.map((client) => ({ ...client.describe(), why: "it speaks AMQP 1.0" })),
    ];
    return { closed, stayed, unacked: lanes.reduce((sum, { deliveries }) => sum + deliveries.size, 0) };
  }

  destroy(): void {
    for (const move of this.moves.values()) this.forget(move);
    this.jobs.clear();
  }
}
