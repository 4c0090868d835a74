/** Keeps one layout on all proxies. One of them, the mover, edits it, and asks the others when an edit has settled. */

import { z } from "zod";
import type { Layout, QueueName, Steering } from "../../core/layout.ts";
import { queueKey } from "../../support/queue-key.ts";
import type { Peers } from "../peers/peers.ts";
import type { Clock } from "../host.ts";
import { until } from "../wakeup.ts";
import { isNewer, NO_LAYOUT, parseLayout, queueName, type SharedLayout } from "./layout.ts";

const TOPIC = "moves";
/** For a question and its answer, on top of what the peer is told to wait. */
const TRAVEL_MS = 1000;
/** A mover that has been asked to give way gets this long to stop, and then waits this long for its successor. */
const YIELD_MS = 3000;
/** A hold outlasts the mover's own deadline by this much, so that the switch still finds it in force. */
const HOLD_MARGIN_MS = 1500;

/** Another proxy, or an operator's command, has taken over. */
export class Deposed extends Error {}

const wait = z.object({
  /** Consumers have stopped where their queues are shut; publishes are confirmed; deliveries have arrived. */
  for: z.enum(["shut", "publishes", "deliveries"]),
  vhosts: z.array(z.string()),
  nodes: z.array(z.string()),
  withinMs: z.number(),
});
const question = z.object({
  layout: z.unknown().optional(),
  hold: z.object({ serial: z.int(), next: z.unknown().optional(), forMs: z.number() }).optional(),
  wait: wait.optional(),
  consumed: z.array(queueName).optional(),
  heldBack: z.array(queueName).optional(),
  giveWay: z.boolean().optional(),
});
const answer = z.object({
  settled: z.boolean(),
  loose: z.boolean(),
  /** Those that the question was about: still on their way, consumed, or held back. */
  queues: z.array(queueName),
  home: z.string().optional(),
  layout: z.unknown().optional(),
});

export type Wait = z.infer<typeof wait>;
type Question = z.infer<typeof question>;
type Answer = z.infer<typeof answer>;

export interface Settling {
  /** Every proxy has said that it is settled. */
  readonly settled: boolean;
  /** Some proxy has a consumer that shutting does not stop. */
  readonly loose: boolean;
  /** Every proxy has answered. */
  readonly heard: boolean;
  /** The other proxies that were asked. One that stays silent is soon no longer among them. */
  readonly asked: readonly string[];
  readonly queues: ReadonlySet<string>;
  readonly homes: readonly (string | undefined)[];
}

export interface SharingOwner {
  home(): string | undefined;
  /** The other proxies that may be serving, whether or not they are heard just now. */
  others(): string[];
  changed(): void;
  /** Writes the layout to the nodes. */
  store(layout: SharedLayout): Promise<void>;
  /** Resolves once this proxy has stopped the work of a term that is over. */
  stopped(): Promise<void>;
}

export class Sharing {
  layout = NO_LAYOUT;
  readonly #peers: Peers;
  readonly #steering: Steering;
  readonly #clock: Clock;
  readonly #owner: SharingOwner;
  #hold: { term: number; serial: number; next?: Layout | undefined; untilMs: number } = {
    term: 0,
    serial: 0,
    untilMs: 0,
  };
  #pausedUntilMs = -Infinity;

  constructor(peers: Peers, steering: Steering, clock: Clock, owner: SharingOwner) {
    this.#peers = peers;
    this.#steering = steering;
    this.#clock = clock;
    this.#owner = owner;
    peers.answer(TOPIC, async (asked) => this.#answer(question.parse(asked)));
  }

  get isMover(): boolean {
    return this.layout.mover === this.#peers.self && this.#clock.nowMs() >= this.#pausedUntilMs;
  }

  /** The mover has gone, and this proxy is the first of those that are left. */
  get isHeir(): boolean {
    const { self } = this.#peers;
    const present = this.#peers.present();
    return ![self, ...present].includes(this.layout.mover) && present.every((peer) => self < peer);
  }

  /** For a proxy that is stopping. */
  resign(): void {
    this.#pausedUntilMs = Infinity;
  }

  adopt(layout: SharedLayout | undefined): void {
    if (!layout || !isNewer(layout, this.layout)) return;
    this.layout = layout;
    this.#apply();
  }

  /** Makes this proxy the mover, once the last one has stopped and has told what it did. */
  async takeOver(edit: (layout: SharedLayout) => SharedLayout): Promise<Term> {
    const { answers } = await this.#askAll({ giveWay: true }, YIELD_MS);
    for (const { layout } of answers) this.adopt(parseLayout(layout));
    if (this.#pausedUntilMs === Infinity) throw new Deposed();
    this.#pausedUntilMs = -Infinity;
    this.adopt({ ...edit(this.layout), term: this.layout.term + 1, edit: 0, mover: this.#peers.self });
    const term = this.term()!;
    await term.commit((layout) => layout);
    return term;
  }

  /** The right to edit, which ends when anyone takes over. */
  term(): Term | undefined {
    if (!this.isMover) return undefined;
    const { term } = this.layout;
    const isOver = (): boolean => !this.isMover || this.layout.term !== term;
    const check = (): void => {
      if (isOver()) throw new Deposed();
    };
    const tell = async (awaited?: Wait): Promise<Settling> => {
      const { serial, next, untilMs } = this.#hold;
      const hold =
        this.#hold.term === term ? { serial, next, forMs: untilMs - this.#clock.nowMs() } : undefined;
      const settling = await this.#settling(
        { layout: this.layout, hold, wait: awaited },
        awaited?.withinMs ?? 0,
      );
      check();
      return settling;
    };
    const setHold = (next: Layout | undefined, forMs: number): void => {
      const serial = this.#hold.serial + 1;
      this.#hold = { term, serial, next, untilMs: this.#clock.nowMs() + forMs + HOLD_MARGIN_MS };
      this.#apply();
    };
    return {
      isOver,
      check,
      layout: () => this.layout,
      heldBack: (queues) => this.which("heldBack", queues),
      settle: async (awaited) => (check(), tell(awaited)),
      commit: async (edit, awaited) => {
        check();
        this.adopt({ ...edit(this.layout), edit: this.layout.edit + 1 });
        return (await Promise.all([tell(awaited), this.#owner.store(this.layout)]))[0];
      },
      conclude: async (edit) => {
        if (this.layout.term !== term || this.layout.mover !== this.#peers.self) return;
        this.adopt({ ...edit(this.layout), edit: this.layout.edit + 1 });
        await Promise.all([this.#settling({ layout: this.layout }, 0), this.#owner.store(this.layout)]);
      },
      holding: async (edit, forMs, work) => {
        check();
        setHold(edit(this.layout), forMs);
        try {
          return await work();
        } finally {
          if (this.#hold.term === term) {
            setHold(undefined, 0);
            await tell();
          }
        }
      },
    };
  }

  /** Which of these queues a client of any proxy consumes, or a proxy holds back messages of, by `queueKey`. */
  async which(are: "consumed" | "heldBack", queues: readonly QueueName[]): Promise<ReadonlySet<string>> {
    return (await this.#settling({ [are]: queues.map(({ vhost, name }) => ({ vhost, name })) }, 0)).queues;
  }

  async #settling(asked: Question, withinMs: number): Promise<Settling> {
    // One that has just come back from a stall has consumers before it has a mailbox.
    const peers = asked.wait?.for === "shut" ? this.#owner.others() : this.#peers.present();
    const { answers, heard } = await this.#askAll(asked, withinMs, peers);
    return {
      heard,
      asked: peers,
      loose: answers.some(({ loose }) => loose),
      settled: heard && answers.every(({ settled }) => settled),
      queues: new Set(answers.flatMap(({ queues }) => queues.map(queueKey))),
      homes: answers.map(({ home }) => home),
    };
  }

  async #askAll(
    asked: Question,
    withinMs: number,
    peers?: readonly string[],
  ): Promise<{ answers: Answer[]; heard: boolean }> {
    const [others, own] = await Promise.all([
      this.#peers.ask(TOPIC, asked, withinMs + TRAVEL_MS, peers),
      this.#answer({ ...asked, layout: undefined, hold: undefined }),
    ]);
    const answers = [...others.answers.values()].flatMap((each) => answer.safeParse(each).data ?? []);
    return {
      answers: [own, ...answers],
      heard: others.silent.length === 0 && answers.length === others.answers.size,
    };
  }

  async #answer({ layout, hold, wait: awaited, consumed, heldBack, giveWay }: Question): Promise<Answer> {
    const steering = this.#steering;
    const nowMs = this.#clock.nowMs();
    const told = parseLayout(layout);
    // A hold is in force before the layout that comes with it, so no publish slips between them.
    if (told && hold && (told.term - this.#hold.term || hold.serial - this.#hold.serial) > 0) {
      this.#hold = {
        term: told.term,
        serial: hold.serial,
        next: parseLayout(hold.next),
        untilMs: nowMs + hold.forMs,
      };
      if (!isNewer(told, this.layout)) this.#apply();
    }
    this.adopt(told);
    if (giveWay) {
      this.#pausedUntilMs = Math.max(this.#pausedUntilMs, nowMs + 2 * YIELD_MS);
      let stopped = false;
      void this.#owner.stopped().then(() => (stopped = true));
      await until(this.#clock, () => stopped, YIELD_MS);
    }
    let settled = !told || told.term >= this.layout.term;
    let queues = [
      ...(consumed?.filter((queue) => steering.isConsumed(queue)) ?? []),
      ...(heldBack?.filter((queue) => steering.isHeldBack(queue)) ?? []),
    ];
    if (awaited?.for === "deliveries") {
      const behind = steering.watchDeliveries(awaited.vhosts, awaited.nodes);
      await until(this.#clock, () => behind().length === 0, awaited.withinMs);
      queues = behind();
    } else if (awaited) {
      const test =
        awaited.for === "shut"
          ? () => steering.isShutTight()
          : steering.watchPublishes(awaited.vhosts, awaited.nodes);
      settled &&= await until(this.#clock, test, awaited.withinMs);
    }
    const loose = awaited?.for === "shut" && steering.hasLooseConsumers();
    return { settled, loose, queues, home: this.#owner.home(), layout: giveWay ? this.layout : undefined };
  }

  #apply(): void {
    const { term, next, untilMs } = this.#hold;
    const forMs = untilMs - this.#clock.nowMs();
    this.#steering.setLayout(
      this.layout,
      next && forMs > 0 && term === this.layout.term ? { next, forMs } : undefined,
    );
    this.#owner.changed();
  }
}

export type Edit = (layout: SharedLayout) => SharedLayout;

/** Once the term is over, each call throws `Deposed`. */
export interface Term {
  isOver(): boolean;
  check(): void;
  layout(): SharedLayout;
  /** Resolves once every proxy follows the edit and has waited as asked, or is silent. */
  commit(edit: Edit, wait?: Wait): Promise<Settling>;
  /** Says how work has ended. It holds also while the term is ending, and is dropped once another has begun. */
  conclude(edit: Edit): Promise<void>;
  settle(wait?: Wait): Promise<Settling>;
  /** Those of the queues, by `queueKey`, whose next messages on a shut node lie in a proxy, where no carry finds them. */
  heldBack(queues: readonly QueueName[]): Promise<ReadonlySet<string>>;
  /** During `work`, which has `forMs`, the publishes that the edit would send elsewhere wait. Peers learn so from its first question. */
  holding<T>(edit: Edit, forMs: number, work: () => Promise<T>): Promise<T>;
}
