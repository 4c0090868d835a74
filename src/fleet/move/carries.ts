/**
 * Runs carries, and accounts for them. A carry is listed in the layout while it runs and after it has failed, since
 * each failure spends a delivery of all that was fetched, whichever proxy tries next.
 */

import type { QueueName } from "../../core/layout.ts";
import { UserError } from "../../support/errors.ts";
import { queueKey } from "../../support/queue-key.ts";
import { until } from "../wakeup.ts";
import type { CarriedQueue } from "./carry-from.ts";
import { Carrier } from "./carry.ts";
import { type FailedCarry, withFailures } from "./layout.ts";
import type { Purges } from "./purges.ts";
import type { Report } from "./report.ts";
import type { Term } from "./sharing.ts";
import { byVhost, describeQueue, type Site } from "./site.ts";

/** For a node to requeue what a connection held. */
const REQUEUE_MS = 5000;
const NOTE_MS = 3000;

/** As `Carrier.catchUp`, for all of the queues. It throws once the carry has stopped. */
export type CatchUp = (most: number, isLate?: () => boolean) => Promise<boolean>;

class Stopped extends Error {}

export class Carries {
  readonly #site: Site;
  readonly #purges: Purges;
  readonly #report: Report;

  constructor(site: Site, purges: Purges, report: Report) {
    this.#site = site;
    this.#purges = purges;
    this.#report = report;
  }

  /** Resolves to whether `work` came to its end. */
  async run(
    term: Term,
    { from, to }: { readonly from: string; readonly to: string },
    all: readonly QueueName[],
    work: (catchUp: CatchUp) => Promise<unknown>,
  ): Promise<boolean> {
    const site = this.#site;
    const queues = all.map(({ vhost, name }) => ({ vhost, name }));
    const ownTerm = term.layout().term;
    const carriers: Carrier[] = [];
    const failures: FailedCarry[] = [];
    let isDone = false;
    let ended: Promise<unknown> | undefined;
    const end = (): Promise<unknown> =>
      (ended ??= Promise.all(carriers.map(async (each) => failures.push(...(await this.#close(each))))));
    const fenced = (): string | undefined => [from, to].find((node) => !site.wanted()?.facts(node)?.serves);
    const isStopped = (): boolean =>
      ended !== undefined || term.isOver() || !!fenced() || carriers.some((each) => each.isStopped);
    const check = (): void => {
      term.check();
      const node = fenced();
      if (node) throw new UserError(`nothing is carried while node ${site.nameOf(node)} is down or fenced`);
      if (isStopped()) throw new Stopped();
    };

    check();
    try {
      await term.commit((layout) => ({ ...layout, carrying: queues }));
      if (!(await until(site.clock, () => site.mayHold(to, queues), NOTE_MS))) return false;
      if (!(await this.#purges.admit(queues, end))) return false;
      check();
      const route = `from node ${site.nameOf(from)} to node ${site.nameOf(to)}`;
      site.note("info", from, `carrying messages ${route}`, queues.map(describeQueue));
      for (const [vhost, names] of byVhost(queues)) {
        const moved = (count: number): void => this.#report.addMoved(from, vhost, count);
        const isTakenOver = (name: string): boolean =>
          term.layout().term !== ownTerm &&
          term.layout().carrying.some((each) => each.vhost === vhost && each.name === name);
        carriers.push(new Carrier({ from, to, vhost, queues: names, isTakenOver }, site, moved));
      }
      await work(async (most, isLate = () => false) => {
        const done = await Promise.all(
          carriers.map((each) => each.catchUp(most, () => isStopped() || isLate())),
        );
        check();
        return !done.includes(false);
      });
      return (isDone = true);
    } catch (error) {
      if (!(error instanceof Stopped)) throw error;
      // The mover rests after an error, so a node that has died is known to be down before the second try.
      const stop = carriers
        .flatMap((each) => each.queues)
        .find((queue) => queue.stop && !queue.stop.remedy)?.stop;
      if (stop) throw new UserError(`cannot carry messages: ${stop.why}`);
      return false;
    } finally {
      await end();
      const keys = new Set(failures.map(queueKey));
      const mended = new Set(isDone ? queues.map(queueKey).filter((key) => !keys.has(key)) : []);
      await term.conclude((layout) => {
        const { failed } = withFailures(layout, failures);
        return { ...layout, failed: failed.filter((each) => !mended.has(queueKey(each))), carrying: [] };
      });
      for (const failure of term.layout().failed.filter((each) => keys.has(queueKey(each))))
        site.note(failure.missing ? "error" : "warn", from, `${describeQueue(failure)} was ${failure.note}`);
    }
  }

  async #close(carrier: Carrier): Promise<FailedCarry[]> {
    const { from, to, vhost } = carrier.load;
    await carrier.close();
    const stopped = carrier.queues.filter(({ stop }) => stop);
    const missing = await this.#missing(from, vhost, stopped);
    return stopped.map(({ name, stop, fetched }): FailedCarry => {
      const count = missing.get(name);
      const breaks = Number(fetched > 0 && !stop!.remedy);
      if (!count) return { vhost, name, note: `not moved: ${stop!.why}`, remedy: stop!.remedy, breaks };
      const [source, target] = [from, to].map((node) => this.#site.nameOf(node));
      return {
        vhost,
        name,
        note: `not moved, and ${count} of its messages left node ${source} without reaching node ${target}: ${stop!.why}`,
        remedy: "look for them behind its dead-letter exchange",
        missing: count,
        breaks,
      };
    });
  }

  /** What the new node has not confirmed must be on the old one again, unless it has expired or has a consumer. */
  async #missing(node: string, vhost: string, all: readonly CarriedQueue[]): Promise<Map<string, number>> {
    const queues = all.filter(({ mayExpire, fetched }) => !mayExpire && fetched > 0);
    const missing = new Map<string, number>();
    const names = queues.map(({ name }) => name);
    const isWhole = async (): Promise<boolean> => {
      const counts = await this.#site.ask(node, vhost, names);
      let isAllBack = true;
      for (const { name, found, fetched, confirmed } of queues) {
        const { ready = Infinity, consumers = 0 } = counts.get(name) ?? {};
        const lacking = Math.max(0, Math.max(found, fetched) - confirmed - ready);
        missing.set(name, consumers > 0 ? 0 : lacking);
        isAllBack &&= lacking === 0;
      }
      return isAllBack;
    };
    await until(this.#site.clock, isWhole, REQUEUE_MS).catch((error: unknown) => {
      if (!(error instanceof UserError)) throw error;
      missing.clear();
    });
    return missing;
  }
}
