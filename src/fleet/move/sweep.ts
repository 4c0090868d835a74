/** Under `--move`, carries what is left on a node after its publishes have gone elsewhere. */

import { type QueueName, queueRoute } from "../../core/layout.ts";
import { queueKey } from "../../support/queue-key.ts";
import type { Carries } from "./carries.ts";
import type { Group, Groups } from "./groups.ts";
import { failureOf, gateOf, placeOf } from "./layout.ts";
import type { Report } from "./report.ts";
import type { Term } from "./sharing.ts";
import type { Site } from "./site.ts";
import { isCarriable, type Transfers, wouldPushOut } from "./transfer.ts";
import type { Wanted } from "./wanted.ts";

/** A consumer that is only restarting is back within this. */
const UNCONSUMED_MS = 1000;
const QUEUES_AT_ONCE = 32;

export class Sweeper {
  readonly #site: Site;
  readonly #transfers: Transfers;
  readonly #carries: Carries;
  readonly #report: Report;
  readonly #unconsumedSince = new Map<string, Map<string, number>>();

  constructor(site: Site, transfers: Transfers, carries: Carries, report: Report) {
    this.#report = report;
    this.#carries = carries;
    this.#site = site;
    this.#transfers = transfers;
  }

  /** Resolves to whether the node holds anything that it may have to carry. */
  async sweep(term: Term, wanted: Wanted, groups: Groups, node: string): Promise<boolean> {
    const site = this.#site;
    const groupOf = ({ vhost, name }: QueueName): Group | undefined =>
      groups.get(vhost)?.byRoute.get(queueRoute(name));
    const isLeft = (queue: QueueName): boolean => {
      const { vhost, name } = queue;
      if (!wanted.isDrained(vhost, node) || !wanted.carriesFrom(vhost, node) || gateOf(term.layout(), vhost))
        return false;
      const place = placeOf(term.layout(), vhost, queueRoute(name));
      return (
        wanted.step(vhost, place, place.node)?.kind !== "hand over" && (place.node ?? wanted.home) !== node
      );
    };
    const left = [...(await site.count(node, isLeft)).values()].filter(
      (depth) =>
        depth.ready + depth.unacked > 0 &&
        isCarriable(
          term.layout(),
          depth,
          site.queue(depth),
          wanted.isTold("carriesDelays", depth.vhost, node),
        ) &&
        !failureOf(term.layout(), depth)?.remedy,
    );
    const before = this.#unconsumedSince.get(node);
    const since = new Map<string, number>();
    this.#unconsumedSince.set(node, since);
    for (const vhost of new Set(left.map((depth) => depth.vhost))) {
      const names = left.flatMap((depth) => (depth.vhost === vhost && depth.ready > 0 ? [depth.name] : []));
      const idle = await site.unconsumed(node, vhost, names);
      const delayed = await site.delayed(node, vhost, idle);
      for (const [name, note] of delayed) this.#report.notes.set(queueKey({ vhost, name }), note);
      const unconsumed = idle.flatMap((name) => (delayed.has(name) ? [] : [{ vhost, name }]));
      for (const key of unconsumed.map(queueKey)) since.set(key, before?.get(key) ?? site.nowMs());
      const due = unconsumed.filter((queue) => site.nowMs() - since.get(queueKey(queue))! >= UNCONSUMED_MS);
      const isGated = ({ name }: { name: string }): boolean =>
        gateOf(term.layout(), vhost, name)?.first === node;
      await this.#carry(
        term,
        wanted,
        node,
        due.filter((queue) => !(isGated(queue) && groupOf(queue))),
      );

      // The new node has newer messages of these, and nothing can be put ahead of them. So the group comes back,
      // with those behind the older ones, and then leaves again with all of them.
      const dueNames = new Set(due.map(({ name }) => name));
      const split = [...new Set(due.filter(isGated).flatMap((queue) => groupOf(queue) ?? []))].filter(
        ({ queues }) => queues.every((queue) => !isGated(queue) || dueNames.has(queue.name)),
      );
      const shutOf = ({ queues }: Group): string =>
        gateOf(term.layout(), vhost, queues.find(isGated)!.name)!.shut;
      if (split.length === 0) continue;
      const from = shutOf(split[0]!);
      const returning = split.filter((group) => shutOf(group) === from);
      const { gone, more } = await this.#transfers.run(term, wanted, {
        from,
        to: node,
        groups: returning,
        vhosts: [],
        carries: () => "gated",
      });
      if (gone.length > 0 || more) break;
    }
    return left.length > 0;
  }

  /** For messages that have no order with those on the new node: spread, or dead-lettered since the switch. */
  async #carry(term: Term, wanted: Wanted, from: string, all: readonly QueueName[]): Promise<void> {
    if (all.length === 0) return;
    const { vhost } = all[0]!;
    const destination = ({ name }: QueueName): string =>
      placeOf(term.layout(), vhost, queueRoute(name)).node ?? wanted.home;
    const to = destination(all[0]!);
    if (!wanted.facts(to)?.ready) return;
    const bound = all.filter((queue) => destination(queue) === to);
    const crowded = await wouldPushOut(
      this.#site,
      to,
      vhost,
      bound.map(({ name }) => name),
    );
    for (const key of bound.map(queueKey)) this.#report.notes.delete(key);
    for (const [key, note] of crowded) this.#report.notes.set(key, note);
    const queues = bound.filter((queue) => !crowded.has(queueKey(queue))).slice(0, QUEUES_AT_ONCE);
    if (queues.length > 0) await this.#carries.run(term, { from, to }, queues, (catchUp) => catchUp(0));
  }
}
