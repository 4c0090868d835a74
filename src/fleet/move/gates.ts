/** The loop that opens each shut queue once its first node has handed out what it had. */

import type { Gate, QueueName } from "../../core/layout.ts";
import { UserError } from "../../support/errors.ts";
import { queueKey } from "../../support/queue-key.ts";
import type { QueueDepth } from "../rabbit/depths.ts";
import { isUnderVhostGate, withGates, withoutGates } from "./layout.ts";
import type { Sharing, Term } from "./sharing.ts";
import { describeQueue, hasBacklog, type Site } from "./site.ts";

const BUSY_EVERY_MS = 50;
/** While no consumer waits behind a gate. */
const IDLE_EVERY_MS = 500;
/** Counting may take up only one part in this many of a broker's time. */
const COST_SHARE = { busy: 2, idle: 10 };
const CONFIRMS_MS = 3000;
const DELIVERIES_MS = 250;
/** A gate that gets no nearer to opening for this long opens anyway. */
export const STUCK_MS = 30_000;
/** The same while consumers hold messages: they are at work, and would get nothing more from an open queue. */
export const STUCK_AT_WORK_MS = 600_000;

interface Watch {
  /** No publish is still on its way to the first node. */
  confirmed: boolean;
  fewest: number;
  progressAtMs: number;
}

interface Shut {
  readonly vhost: string;
  readonly gate: Gate;
}

export class Gates {
  readonly #site: Site;
  readonly #sharing: Sharing;
  readonly #busy: ReadonlySet<Gate>;
  readonly #watches = new WeakMap<Gate, Watch>();

  constructor(site: Site, sharing: Sharing, busy: ReadonlySet<Gate>) {
    this.#site = site;
    this.#sharing = sharing;
    this.#busy = busy;
  }

  /** Resolves to how long to rest. */
  async turn(term: Term): Promise<number> {
    const all = term
      .layout()
      .vhosts.flatMap(({ name: vhost, gates }) =>
        gates.flatMap((gate) => (this.#busy.has(gate) ? [] : [{ vhost, gate }])),
      );
    const rests = await Promise.all(
      Array.from(new Set(all.map(({ gate }) => gate.first)), (first) =>
        this.#look(
          term,
          first,
          all.filter(({ gate }) => gate.first === first),
        ),
      ),
    );
    return Math.min(Infinity, ...rests);
  }

  #watch(gate: Gate): Watch {
    if (!this.#watches.has(gate))
      this.#watches.set(gate, { confirmed: false, fewest: Infinity, progressAtMs: this.#site.nowMs() });
    return this.#watches.get(gate)!;
  }

  async #look(term: Term, first: string, all: readonly Shut[]): Promise<number> {
    const site = this.#site;
    if (site.isAbsent(first)) {
      await this.#giveUp(term, first, all, `node ${site.nameOf(first)} is down with the older messages`);
      return BUSY_EVERY_MS;
    }
    const where = (some: readonly Shut[]): { vhosts: string[]; nodes: string[] } => ({
      vhosts: [...new Set(some.map(({ vhost }) => vhost))],
      nodes: [first],
    });
    const fresh = all.filter(({ gate }) => !this.#watch(gate).confirmed);
    if (
      fresh.length > 0 &&
      (await term.settle({ for: "publishes", ...where(fresh), withinMs: CONFIRMS_MS })).settled
    )
      for (const { gate } of fresh) this.#watch(gate).confirmed = true;

    const confirmed = all.filter(({ gate }) => this.#watch(gate).confirmed);
    const named = confirmed.flatMap(({ vhost, gate: { queue } }) =>
      queue === undefined ? [] : [{ vhost, name: queue }],
    );
    const wholes = new Set(confirmed.flatMap(({ vhost, gate }) => (gate.queue === undefined ? [vhost] : [])));
    const keys = new Set(named.map(queueKey));
    const isUnder = ({ vhost, name }: QueueName): boolean =>
      wholes.has(vhost) && isUnderVhostGate(term.layout(), vhost, name);
    const beganMs = site.nowMs();
    const count = (): Promise<Map<string, QueueDepth> | undefined> =>
      site
        .count(first, (queue) => keys.has(queueKey(queue)) || isUnder(queue))
        .catch((error: unknown) => {
          if (error instanceof UserError) return undefined;
          throw error;
        });
    let depths = await count();
    const costMs = site.nowMs() - beganMs;
    const depthOf = ({ vhost, gate }: Shut): QueueDepth | undefined =>
      gate.queue === undefined ? undefined : depths?.get(queueKey({ vhost, name: gate.queue }));

    const opened = new Set<Gate>();
    const isEmpty = (shut: Shut): boolean => depths !== undefined && !hasBacklog(depthOf(shut));
    let emptied = confirmed.filter(isEmpty);
    if (emptied.length > 0) {
      const { heard, queues: behind } = await term.settle({
        for: "deliveries",
        ...where(emptied),
        withinMs: DELIVERIES_MS,
      });
      // A consumer that left before its proxy was asked has given back what the count took for handed out.
      depths = await count();
      emptied = heard ? emptied.filter(isEmpty) : [];
      for (const { vhost, gate } of emptied)
        if (gate.queue === undefined || !behind.has(queueKey({ vhost, name: gate.queue }))) opened.add(gate);
      // A vhost's gate gives way to one for each of its queues that still has something to hand out.
      const left = [...(depths ?? [])].filter(
        ([key, depth]) => isUnder(depth) && (hasBacklog(depth) || behind.has(key)),
      );
      if (opened.size > 0) {
        await term.commit((layout) =>
          emptied
            .filter(({ gate }) => gate.queue === undefined)
            .reduce(
              (sum, { vhost, gate }) => {
                const gates = left.flatMap(([, depth]) =>
                  depth.vhost === vhost ? [{ ...gate, queue: depth.name }] : [],
                );
                for (const each of gates) this.#watch(each).confirmed = true;
                return withGates(sum, vhost, gates);
              },
              withoutGates(layout, opened),
            ),
        );
      }
    }

    const consumed = await this.#sharing.which("consumed", named);
    const stuck = all.filter((shut) => {
      const [watch, depth] = [this.#watch(shut.gate), depthOf(shut)];
      const isWaitedFor = !depth || consumed.has(queueKey(depth));
      if (!isWaitedFor || (depth?.counted && depth.ready < watch.fewest)) {
        watch.fewest = isWaitedFor ? depth.ready : Infinity;
        watch.progressAtMs = site.nowMs();
      }
      return (
        !opened.has(shut.gate) &&
        site.nowMs() - watch.progressAtMs > (depth?.unacked ? STUCK_AT_WORK_MS : STUCK_MS)
      );
    });
    if (stuck.length > 0)
      await this.#giveUp(term, first, stuck, `the handover from node ${site.nameOf(first)} made no progress`);
    const isBusy = consumed.size > 0 || fresh.length > 0 || emptied.length > 0;
    return isBusy
      ? Math.max(BUSY_EVERY_MS, COST_SHARE.busy * costMs)
      : Math.max(IDLE_EVERY_MS, COST_SHARE.idle * costMs);
  }

  async #giveUp(term: Term, first: string, some: readonly Shut[], why: string): Promise<void> {
    await term.commit((layout) => withoutGates(layout, new Set(some.map(({ gate }) => gate))));
    const queues = some.map(({ vhost, gate: { queue } }) =>
      queue === undefined
        ? `the queues of vhost ${JSON.stringify(vhost)}`
        : describeQueue({ vhost, name: queue }),
    );
    this.#site.note("warn", first, `order was lost: ${why}, so its queues are read from every node`, queues);
  }
}
