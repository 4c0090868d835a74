import { setTimeout as sleep } from "node:timers/promises";
import type { Channel, Replies } from "amqplib";
import { isSureCount } from "../../amqp/passive.ts";
import { messageOf } from "../../support/errors.ts";
import { WarrenError } from "../base/errors.ts";
import {
  COUNT_TRIES,
  DECLARING_CHANNELS,
  LOCK_RETRY_MS,
  NEW_QUORUM_QUEUE_MS,
  REMEMBERED_DECLARES,
} from "../base/limits.ts";
import type { Need } from "../base/routes.ts";
import { Slots } from "../base/waits.ts";
import type { Session } from "./session.ts";

const ACCESS_REFUSED = 403;
export const NOT_FOUND = 404;
const RESOURCE_LOCKED = 405;
const PRECONDITION_FAILED = 406;

/** The AMQP code with which the broker closed a channel. */
export function replyCodeOf(error: unknown): number | undefined {
  const code = (error as { code?: unknown } | undefined)?.code;
  return typeof code === "number" ? code : undefined;
}

/** The broker's own words, without amqplib's wrapping. */
export function refusal(what: string, error: unknown): WarrenError {
  const message = messageOf(error);
  const words = /with message "(.*)"$/s.exec(message)?.[1] ?? message;
  return new WarrenError("REFUSED", `the broker refused ${what}: ${words}`, { cause: error });
}

/** Declares on one session, on channels of its own: a refusal closes the channel it is on. */
export class Topology {
  readonly #session: Session;
  readonly #queueType: string | undefined;
  /** When each declare was sent, by `performance.now()`. */
  readonly #declaredMs = new Map<string, number>();
  readonly #declaring = new Map<string, Promise<void>>();
  readonly #slots = new Slots(DECLARING_CHANNELS);
  readonly #idle: Channel[] = [];

  constructor(session: Session, queueType: string | undefined) {
    this.#session = session;
    this.#queueType = queueType;
  }

  /** `askedMs` is when the caller came to need them. A declare from before `doubtedMs` does not count. */
  has(needs: readonly Need[], askedMs: number, doubtedMs: number): boolean {
    for (const { id, maxAgeMs = Infinity } of needs) {
      const declaredMs = this.#declaredMs.get(id);
      if (declaredMs === undefined || declaredMs < doubtedMs || declaredMs < askedMs - maxAgeMs) return false;
    }
    return true;
  }

  /** Rejects with "REFUSED", or with whatever ended the session. `onNew` hears of each quorum queue made. */
  async ensure(
    needs: readonly Need[],
    askedMs: number,
    doubtedMs: number,
    onNew?: (name: string) => void,
  ): Promise<void> {
    const meet = async (need: Need): Promise<void> => {
      while (!this.has([need], askedMs, doubtedMs))
        await (this.#declaring.get(need.id) ?? this.#start(need, onNew));
    };
    if (this.#declaredMs.size >= REMEMBERED_DECLARES) this.#declaredMs.clear();
    for (const need of needs) if (need.kind !== "binding" && !need.isHolding) await meet(need);
    await Promise.all(needs.filter(({ isHolding }) => isHolding).map(meet));
    for (const need of needs) if (need.kind === "binding") await meet(need);
  }

  /** A quorum queue that is slow to answer reads as empty, so it is asked again. */
  async look(queue: string, triesLeft: number = COUNT_TRIES): Promise<Replies.AssertQueue> {
    const askedMs = performance.now();
    const counts = await this.#call((channel) => channel.checkQueue(queue));
    const isSure = triesLeft === 1 || isSureCount(counts, performance.now() - askedMs);
    return isSure ? counts : this.look(queue, triesLeft - 1);
  }

  /** The messages that wait in a queue: none if it is missing, or not for this login to see. */
  depthOf(queue: string): Promise<number> {
    const none = tolerate(NOT_FOUND, RESOURCE_LOCKED, ACCESS_REFUSED);
    return this.look(queue).then(
      ({ messageCount }) => messageCount,
      (error: unknown) => none(error) && 0,
    );
  }

  #start(need: Need, onNew: ((name: string) => void) | undefined): Promise<void> {
    const startedMs = performance.now();
    const work = this.#declare(need, onNew)
      .then(
        () => void this.#declaredMs.set(need.id, startedMs),
        async (error: unknown) => {
          if (!this.#session.alive) throw await this.#session.ended;
          throw refusal(`the ${need.kind === "binding" ? "binding of" : need.kind} "${need.name}"`, error);
        },
      )
      .finally(() => this.#declaring.delete(need.id));
    this.#declaring.set(need.id, work);
    return work;
  }

  async #declare(need: Need, onNew: ((name: string) => void) | undefined): Promise<unknown> {
    const { name, from, isForeign } = need;
    const bind = need.isToExchange ? "bindExchange" : "bindQueue";
    if (from) return this.#call((channel) => channel[bind](name, ...from, need.args));
    // A refusal to look does not say that it exists. Mostly the publish or the consumer that follows will tell.
    const tolerated = [RESOURCE_LOCKED];
    if (isForeign || !need.needsProof) tolerated.push(ACCESS_REFUSED);
    if (!isForeign) tolerated.push(NOT_FOUND);
    // Looking first accepts a queue with other arguments, and a login that may not configure.
    const found = await this.#find(need.kind, name, ...tolerated);
    const isMissing = found === NOT_FOUND;
    if (need.isHolding && (isMissing || (!this.#declaredMs.has(need.id) && (await this.#isMarked(name)))))
      return this.#raise(need);
    const isExact = need.isExact === true && !isForeign;
    if (!isMissing && !(isExact && found === true)) return;
    const type = need.kind === "queue" && this.#queueType;
    const args = type ? { "x-queue-type": type, ...need.args } : need.args;
    await this.#call<unknown>((channel) =>
      need.kind === "queue"
        ? channel.assertQueue(name, { durable: true, arguments: args })
        : channel.assertExchange(name, need.type!, { durable: true, arguments: args }),
    ).catch((error: unknown) => {
      const code = replyCodeOf(error);
      const isMadeMeanwhile =
        !isExact && code === PRECONDITION_FAILED && /inequivalent/.test(messageOf(error));
      const cannotCompare = !isMissing && code === ACCESS_REFUSED;
      if (!isMadeMeanwhile && !cannotCompare) throw error;
    });
    if (isMissing && args?.["x-queue-type"] === "quorum") onNew?.(name);
  }

  /**
   * A crash leaves a new quorum queue without a leader for good, which looks like any outage. So until a holding
   * queue is safe, an exchange of its name marks it, and no client sends to it. Whoever holds the lock and
   * finds that mark can therefore make it afresh, and loses nothing.
   */
  async #raise({ name, args }: Need): Promise<void> {
    const lock = `${name}~`;
    const take = (channel: Channel): Promise<unknown> =>
      channel.assertQueue(lock, { exclusive: true, durable: false });
    while ((await this.#call(take).catch(tolerate(RESOURCE_LOCKED))) === RESOURCE_LOCKED)
      await sleep(LOCK_RETRY_MS, undefined, { ref: false });
    try {
      const exists = (await this.#find("queue", name, NOT_FOUND)) === true;
      if (exists && !(await this.#isMarked(name))) return;
      // An earlier release knows no mark, and may have sent to it.
      if (!exists || (await this.depthOf(name)) === 0) {
        if (exists) await this.#call((channel) => channel.deleteQueue(name));
        await this.#call((channel) => channel.assertExchange(name, "fanout", { durable: true }));
        await this.#call((channel) => channel.assertQueue(name, { durable: true, arguments: args }));
        await sleep(NEW_QUORUM_QUEUE_MS, undefined, { ref: false });
      }
      await this.#call((channel) => channel.deleteExchange(name));
    } finally {
      await this.#call((channel) => channel.deleteQueue(lock));
    }
  }

  async #isMarked(queue: string): Promise<boolean> {
    return (await this.#find("exchange", queue, NOT_FOUND, ACCESS_REFUSED)) === true;
  }

  #find(kind: Need["kind"], name: string, ...tolerated: number[]): Promise<true | number> {
    const look = kind === "queue" ? "checkQueue" : "checkExchange";
    return this.#call<unknown>((channel) => channel[look](name)).then(() => true, tolerate(...tolerated));
  }

  async #call<Reply>(method: (channel: Channel) => Promise<Reply>): Promise<Reply> {
    await this.#slots.take();
    try {
      const channel = this.#idle.pop() ?? (await this.#session.channel());
      const reply = await this.#session.call(method(channel));
      this.#idle.push(channel);
      return reply;
    } finally {
      this.#slots.give();
    }
  }
}

function tolerate(...codes: number[]): (error: unknown) => number {
  return (error) => {
    const code = replyCodeOf(error);
    if (code === undefined || !codes.includes(code)) throw error;
    return code;
  };
}
