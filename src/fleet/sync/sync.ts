/** One-way sync from the home to one node: compare, recheck, write, and compare again. */

import { bindingOf, exchangeDelete, queueDelete } from "../definitions/methods.ts";
import { type Clock, sleep } from "../host.ts";
import { ChannelClosed } from "../rabbit/byte-channel.ts";
import { inVhost, type Lockable, withLock } from "./lock.ts";
import type { Turns } from "../../support/turns.ts";
import { recheck, type Source } from "./recheck.ts";
import { deniedIn, vhostOf } from "../../translation/dialect.ts";
import { dialectOf, policyIn, translateItem } from "../definitions/dialects.ts";
import { liftLimits } from "../definitions/lifts.ts";
import { grantAdvice } from "../rabbit/connect.ts";
import {
  describe,
  importable,
  KINDS,
  labelOf,
  limitsOf,
  itemKey,
  SHAPES,
  type Drift,
  type Item,
  type Kind,
  type Snapshot,
} from "../definitions/definitions.ts";
import {
  countOverAmqp,
  mayHoldMessages,
  readDepths,
  TOTALS_LAG_MS,
  type QueueDepth,
} from "../rabbit/depths.ts";
import { isAddressable, ManagementError, path } from "../rabbit/management.ts";
import { isAccess, isTopology, itemOf, matters, plan, type Step, whyKept } from "../definitions/plan.ts";
import { inSafeOrder } from "../definitions/policy-order.ts";
import { rereadPath, type Reader } from "../definitions/reader.ts";
import { type SparedNode, Spares, type Sparing } from "./spare.ts";
import { bindTyped, hasTypes } from "./typed-bindings.ts";

const MAX_PASSES = 5;
/** A difference that outlives this many writes is one that the node will not take. */
const MAX_ATTEMPTS = 2;
const IMPORT_BATCH = 200;
/** How often a queue that was kept for its messages is looked at again. */
const KEPT_RECHECK_MS = 10_000;
const IN_USE = "it is in use";

export interface Outcome {
  /** The last pass found nothing to write. */
  readonly settled: boolean;
  readonly drift: readonly Drift[];
}

export interface Target extends Lockable, SparedNode {
  readonly reader: Reader;
  readonly copyTurns: Turns;
}

export interface Job {
  readonly home: Source;
  readonly diverged: boolean;
  /** The first pass may use a read of the home that began at this time or later. */
  readonly notBefore: number;
  /** Leaves every other difference alone. */
  readonly only?: (step: Step) => boolean;
  /** Leaves what outsiders have made. */
  readonly sparing?: Sparing;
  /** Throws if the home has moved or either node has gone. */
  readonly check: () => void;
  /** Called with the rechecked steps before any is taken. */
  readonly beforeWriting: (steps: readonly Step[]) => Promise<void>;
  /** Called before a queue is deleted, which a client may be declaring again at that moment. */
  readonly beforeDeletingQueue: (step: Step) => void;
  readonly report: (copied: number, undone: string[]) => void;
}

interface Memory {
  attempts: number;
  note: string;
  keptAt?: number | undefined;
  emptySince?: number | undefined;
}

const idOf = ({ kind, key, home }: Step): string => kind + key + (home?.content ?? "");

/** A shovel, or a policy for queues that are there, acts at once. So it comes after the topology that it may send to. */
function roundOf(step: Step, node: Snapshot): Kind | "shovels" | "live policies" {
  const item = itemOf(step);
  if (item.row.component === "shovel") return "shovels";
  return policyIn(item) && vhostOf(dialectOf(node), item.row.vhost).queues.size > 0
    ? "live policies"
    : step.kind;
}

export class Sync {
  readonly #target: Target;
  readonly #clock: Clock;
  readonly #spares: Spares;
  /** What is known about each difference. It is forgotten when the difference is gone. */
  #memory = new Map<string, Memory>();

  constructor(target: Target) {
    this.#target = target;
    this.#spares = new Spares(target);
    this.#clock = target.endpoint.host.clock;
  }

  /** Makes passes until one has nothing new to write. */
  async converge(job: Job): Promise<Outcome> {
    for (let pass = 1; ; pass++) {
      const outcome = await this.#pass(job, pass === 1 ? job.notBefore : this.#clock.nowMs());
      if (outcome.settled || pass === MAX_PASSES) return outcome;
    }
  }

  async #pass(job: Job, notBefore: number): Promise<Outcome> {
    const { reader, endpoint } = this.#target;
    // A copy that is under way may bring what the home has since lost.
    await this.#target.copyTurns.take(async () => {});
    const [home, node] = await Promise.all([job.home.snapshot(notBefore), reader.snapshot()]);
    // The core has just taken in the home's topology, so traffic gets a turn before more work.
    await sleep(this.#clock, 0);
    const rules = { login: endpoint.node.username, diverged: job.diverged };
    const wanted = plan(home, node, rules);
    const spared = job.sparing && !job.only && (await this.#spares.apply(wanted, home, node, job.sparing));
    const planned = spared || wanted.filter(job.only ?? (() => true));
    const mend = (): Promise<Outcome> => this.#mend(job, planned, home, node);
    // Topology is never overwritten, and its recheck must let a copy that is due go first.
    return planned.every(({ kind, action }) => isTopology(kind) || action === "keep")
      ? mend()
      : this.#target.copyTurns.take(mend);
  }

  async #mend(job: Job, planned: readonly Step[], home: Snapshot, node: Snapshot): Promise<Outcome> {
    const resting = new Set(planned.filter((step) => step.action === "keep" || this.#isResting(step)));
    const steps = await recheck(
      planned.filter((step) => !resting.has(step)),
      job.home,
      this.#target.reader,
      this.#clock,
    );
    const all = [...resting, ...steps];
    this.#memory = new Map(all.map((step) => [idOf(step), this.#recall(step)]));
    job.check();

    const writes = steps.filter(
      ({ action }) => action === "copy" || action === "remove" || action === "replace",
    );
    const before = new Map(writes.map((step) => [step, this.#recall(step).attempts]));
    if (writes.length > 0) await job.beforeWriting(writes);
    await this.#write(writes, job, home, node);
    // A twin has its original's limits, so it too must come after what they dead-letter to.
    if (!job.only && !job.diverged) await liftLimits(this.#target.management, home, node);
    const fresh = writes.filter((step) => {
      const attempts = before.get(step)!;
      return attempts < MAX_ATTEMPTS && this.#recall(step).attempts > attempts;
    });
    const unverified = new Set(fresh);
    const drift = all.filter((step) => !unverified.has(step)).map((step) => this.#drift(step));
    return { settled: fresh.length === 0, drift };
  }

  async #write(steps: readonly Step[], job: Job, home: Snapshot, before: Snapshot): Promise<void> {
    const undone: string[] = [];
    let copied = 0;
    let depths: Map<string, QueueDepth> | undefined;
    const remove = async (step: Step): Promise<boolean> => {
      job.check();
      if (step.kind === "queues") {
        depths ??= new Map(
          (await readDepths(this.#target.management)).map((q) => [itemKey(q.vhost, q.name), q]),
        );
      }
      const removed = await this.#remove(step, job, depths?.get(step.key));
      if (removed) undone.push(`removed ${describe(step.node!)}`);
      return removed;
    };
    const translated = (step: Step, now: Snapshot): Step => ({
      ...step,
      home: step.home && translateItem(step.home, home, now),
    });
    const copy = async (some: readonly Step[]): Promise<void> => {
      for (let start = 0; start < some.length; start += IMPORT_BATCH) {
        job.check();
        for (const { action, node } of await this.#copy(some.slice(start, start + IMPORT_BATCH))) {
          copied++;
          if (action === "copy" && node) undone.push(`overwrote ${describe(node)}`);
        }
      }
    };
    const inRound = (round: ReturnType<typeof roundOf>): Step[] =>
      steps.filter((step) => roundOf(step, before) === round);
    try {
      // Copies go first: taking the last binding from an auto-delete exchange would delete the exchange.
      for (const kind of KINDS) {
        const copies: Step[] = [];
        for (const step of inRound(kind)) {
          if (step.action === "copy" || (step.action === "replace" && (await remove(step))))
            copies.push(step);
        }
        // A queue's form depends on the node's vhosts and policies, which may just have been written.
        const isOutdated = kind === "queues" && copies.length > 0 && copied + undone.length > 0;
        const now = isOutdated ? await this.#target.reader.snapshot() : before;
        await copy(copies.map((step) => translated(step, now)));
      }
      const policies = inRound("live policies").map((step) => translated(step, before));
      for (const step of inSafeOrder(policies, before)) await (step.home ? copy([step]) : remove(step));
      for (const step of inRound("shovels")) await (step.home ? copy([step]) : remove(step));
      for (const kind of KINDS.toReversed()) {
        for (const step of inRound(kind)) if (step.action === "remove") await remove(step);
      }
    } finally {
      if (copied > 0 || undone.length > 0) job.report(copied, undone);
    }
  }

  /** Resolves to the steps that the node did not refuse. */
  async #copy(steps: readonly Step[]): Promise<readonly Step[]> {
    // Even a string may have had another type, which shows once an import has not helped.
    const isTyped = (step: Step): boolean =>
      hasTypes(step.home!) ||
      (step.kind === "bindings" &&
        Object.keys(step.home!.row.arguments).length > 0 &&
        this.#recall(step).attempts > 0);
    const [typed, plain] = [steps.filter(isTyped), steps.filter((step) => !isTyped(step))];
    const taken = plain.length > 0 ? [...(await this.#import(plain))] : [];
    for (const vhost of new Set(typed.map(({ home }) => home!.row.vhost))) {
      await withLock(this.#target, vhost, async (channel) => {
        for (const step of typed.filter(({ home }) => home!.row.vhost === vhost)) {
          const refusal = await bindTyped(channel, this.#target.reader, step.home!);
          this.#attempted(step, refusal ?? "the node ignores its binding");
          if (!refusal) taken.push(step);
        }
      });
    }
    return taken;
  }

  async #import(steps: readonly Step[]): Promise<readonly Step[]> {
    const body = { [steps[0]!.kind]: steps.map(({ home }) => importable(home!)) };
    try {
      await this.#target.management.call("POST", "/definitions", { body });
      for (const step of steps) if (step.kind === "users" && step.node) await this.#dropLimits(step);
      // An import answers 204 for what it ignores, so only the next comparison can tell.
      for (const step of steps) this.#attempted(step, await this.#whyIgnored(step));
      return steps;
    } catch (error) {
      if (!isRefusal(error)) throw error;
      // An import stops at its first error, and one bad thing must not keep out the rest.
      const taken: Step[] = [];
      if (steps.length > 1) for (const step of steps) taken.push(...(await this.#import([step])));
      // The broker's reason quotes what it refused, which for these may be a secret.
      else if (/users|parameters/.test(steps[0]!.kind)) {
        this.#attempted(steps[0]!, `the node refuses it with ${error.status}; its log says why`);
      } else this.#attempted(steps[0]!, error.message);
      return taken;
    }
  }

  /** Where an import has failed before, a plain declare brings out the broker's reason. */
  async #whyIgnored(step: Step): Promise<string> {
    const ignored = "the node ignores its import";
    const { attempts, note } = this.#recall(step);
    if (step.kind !== "queues" || step.action !== "copy" || attempts === 0) return ignored;
    if (note !== ignored) return note;
    try {
      await this.#target.management.call("PUT", SHAPES.queues.path(step.home!.row), {
        body: importable(step.home!),
      });
      return ignored;
    } catch (error) {
      if (!isRefusal(error)) throw error;
      const feature = deniedIn(error.message);
      if (feature) this.#target.reader.denies(feature);
      return error.status === 400 ? error.message : ignored;
    }
  }

  /** An import sets a user's limits, and never takes one away. */
  async #dropLimits({ home, node }: Step): Promise<void> {
    for (const limit of Object.keys(limitsOf(node!.row))) {
      if (limit in limitsOf(home!.row)) continue;
      await this.#target.management.call("DELETE", path`/user-limits/${node!.row.name}/${limit}`);
    }
  }

  async #remove(step: Step, job: Job, depth: QueueDepth | undefined): Promise<boolean> {
    const item = step.node!;
    const { management, endpoint } = this.#target;
    try {
      const conditions = step.kind === "queues" ? await this.#queueConditions(step, depth) : "";
      if (conditions === undefined) return false;
      // While a queue has consumers, the broker refuses this at every recheck.
      if (step.kind === "queues" && this.#recall(step).note !== IN_USE) job.beforeDeletingQueue(step);
      // A long list of removals takes time, in which a client may have declared this again.
      const onHome = (await job.home.reread(item.kind, rereadPath(item))).get(item.key);
      if (onHome?.content === item.content) {
        this.#attempted(step, "it keeps changing");
        return false;
      }
      job.check();
      const apiPath = SHAPES[item.kind].path(item.row);
      if (isAddressable(apiPath) || !isTopology(item.kind))
        await management.call("DELETE", apiPath + conditions);
      else await this.#removeOverAmqp(item, conditions);
      this.#attempted(step, "the node ignores its removal");
      return true;
    } catch (error) {
      if (!isRefusal(error)) throw error;
      if (step.kind === "queues" && error.status === 400) this.#keep(step, IN_USE);
      else
        this.#attempted(
          step,
          error.status === 401 ? grantAdvice(endpoint.node, item.row.vhost) : error.message,
        );
      return false;
    }
  }

  async #removeOverAmqp({ kind, row }: Item, conditions: string): Promise<void> {
    const method =
      kind === "queues"
        ? queueDelete(row.name, conditions.includes("empty"), conditions.includes("unused"))
        : kind === "exchanges"
          ? exchangeDelete(row.name)
          : bindingOf(row, "unbind");
    const answer = await inVhost(this.#target, row.vhost, (channel) =>
      channel.attempt(method, `${method.name}-ok`),
    );
    if (answer instanceof ChannelClosed) throw new ManagementError(answer.message, 400);
  }

  /** The query that deletes the queue safely, or undefined if it must stay for now. */
  async #queueConditions(step: Step, depth: QueueDepth | undefined): Promise<string | undefined> {
    const { row }: Item = step.node!;
    const memory = this.#recall(step);
    if (row.type === "stream" || (depth && mayHoldMessages(depth))) {
      return this.#keep(step, row.type === "stream" ? "it is a stream" : "it holds messages");
    }
    const classic = row.type === "classic";
    // if-empty alone would delete unacked messages, which the totals have just shown there are none of.
    if (classic && (step.action === "remove" || memory.keptAt === undefined))
      return "?if-empty=true&if-unused=true";

    // A quorum queue takes no conditions, and a queue to be replaced may never lose its consumers.
    memory.emptySince ??= this.#clock.nowMs();
    memory.note = "it is empty, and goes if it stays so";
    if (this.#clock.nowMs() - memory.emptySince < TOTALS_LAG_MS) return undefined;
    try {
      const count = (await countOverAmqp(this.#target.endpoint, row.vhost, [row.name])).get(row.name);
      if (count && count.ready > 0) return this.#keep(step, "it holds messages");
      if (count && count.consumers > 0 && step.action === "remove") return this.#keep(step, IN_USE);
    } catch (error) {
      if (!(error instanceof ManagementError)) throw error;
      return this.#keep(step, error.message);
    }
    return classic ? "?if-empty=true" : "";
  }

  #keep(step: Step, note: string): undefined {
    Object.assign(this.#recall(step), { note, keptAt: this.#clock.nowMs(), emptySince: undefined });
    return undefined;
  }

  #attempted(step: Step, note: string): void {
    const memory = this.#recall(step);
    Object.assign(memory, { note, attempts: memory.attempts + 1, keptAt: undefined, emptySince: undefined });
  }

  #isResting(step: Step): boolean {
    const { keptAt = -Infinity, emptySince, attempts } = this.#recall(step);
    // It was deleted and made again, more than once, and still differs.
    if (step.action === "replace" && attempts >= 2 * MAX_ATTEMPTS) return true;
    return (
      step.action === "remove" && emptySince === undefined && this.#clock.nowMs() - keptAt < KEPT_RECHECK_MS
    );
  }

  #recall(step: Step): Memory {
    return this.#memory.get(idOf(step)) ?? { attempts: 0, note: "" };
  }

  #drift(step: Step): Drift {
    const { note, keptAt, emptySince } = this.#recall(step);
    const label = labelOf(itemOf(step));
    const how = !step.node ? "is missing" : step.home ? "differs from the home's" : "is not on the home";
    const drift = (effect: Drift["effect"], why: string): Drift => ({
      what: `${label} ${how}${why && `: ${why}`}`,
      effect,
      access: isAccess(step.kind) && (step.action !== "hold" || step.home !== undefined),
    });
    if (step.action === "await") return drift("awaited", "only its client can declare it, through a proxy");
    if (step.action === "keep") return drift("kept", whyKept(step));
    if (step.action === "remove" && keptAt !== undefined) return drift("kept", note);
    if (step.action === "remove" && emptySince !== undefined) return drift("settling", note);
    return drift(matters(step) || step.action === "hold" ? "differs" : "kept", note);
  }
}

/** The node answered, and said no to this one thing. */
function isRefusal(error: unknown): error is ManagementError & { status: number } {
  return error instanceof ManagementError && error.status !== undefined;
}
