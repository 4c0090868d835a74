import type { Channel } from "amqplib";
import { messageOf } from "../../support/errors.ts";
import { WarrenError } from "../base/errors.ts";
import { REMEMBERED_DECLARES } from "../base/limits.ts";
import type { Headers } from "../base/options.ts";
import type { Need } from "../base/routes.ts";

const ACCESS_REFUSED = 403;
export const NOT_FOUND = 404;
const RESOURCE_LOCKED = 405;
const PRECONDITION_FAILED = 406;

/** What declaring needs of a session. */
interface Line {
  readonly alive: boolean;
  readonly ended: Promise<WarrenError>;
  channel(): Promise<Channel>;
  call<Reply>(reply: Promise<Reply>): Promise<Reply>;
}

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

/** Declares on one session, one at a time, on a channel of its own: a refusal closes the channel it is on. */
export class Topology {
  readonly #session: Line;
  readonly #queueType: string | undefined;
  /** When each declare was sent, by `performance.now()`. */
  readonly #declaredMs = new Map<string, number>();
  #channel: Channel | undefined;
  #turn: Promise<unknown> = Promise.resolve();

  constructor(session: Line, queueType: string | undefined) {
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
  ensure(
    needs: readonly Need[],
    askedMs: number,
    doubtedMs: number,
    onNew?: (id: string) => void,
  ): Promise<void> {
    const work = this.#turn.then(async () => {
      if (this.#declaredMs.size >= REMEMBERED_DECLARES) this.#declaredMs.clear();
      for (const need of needs) {
        if (this.has([need], askedMs, doubtedMs)) continue;
        const startedMs = performance.now();
        await this.#declare(need, onNew).catch(async (error: unknown) => {
          if (!this.#session.alive) throw await this.#session.ended;
          throw refusal(`the ${need.kind === "binding" ? "binding of" : need.kind} "${need.name}"`, error);
        });
        this.#declaredMs.set(need.id, startedMs);
      }
    });
    this.#turn = work.catch(() => {});
    return work;
  }

  /** The messages that wait in a queue: none if it is missing, or not for this login to see. */
  depthOf(queue: string): Promise<number> {
    const work = this.#turn.then(() =>
      this.#call((channel) => channel.checkQueue(queue)).then(
        ({ messageCount }) => messageCount,
        (error: unknown) => tolerate(NOT_FOUND, RESOURCE_LOCKED, ACCESS_REFUSED)(error) && 0,
      ),
    );
    this.#turn = work.catch(() => {});
    return work;
  }

  async #declare(need: Need, onNew: ((id: string) => void) | undefined): Promise<void> {
    const { name } = need;
    if (need.kind === "binding") {
      await this.#call((channel) => channel.bindQueue(name, need.exchange, need.pattern, need.args));
      return;
    }
    const isQueue = need.kind === "queue";
    // A refusal to look does not say that it exists. Mostly the publish or the consumer that follows will tell.
    const tolerated = [RESOURCE_LOCKED];
    if (need.isForeign || !(isQueue && need.needsProof)) tolerated.push(ACCESS_REFUSED);
    if (!need.isForeign) tolerated.push(NOT_FOUND);
    // Looking first accepts a queue with other arguments, and a login that may not configure.
    const found = await this.#call<unknown>((channel) =>
      isQueue ? channel.checkQueue(name) : channel.checkExchange(name),
    ).then(() => true, tolerate(...tolerated));
    const isMissing = found === NOT_FOUND;
    const isExact = isQueue && need.isExact === true && !need.isForeign;
    if (!isMissing && !(isExact && found === true)) return;
    const args = isQueue ? this.#queueArguments(need.args) : need.args;
    await this.#call<unknown>((channel) =>
      isQueue
        ? channel.assertQueue(name, { durable: true, arguments: args })
        : channel.assertExchange(name, need.type, { durable: true, arguments: args }),
    ).catch((error: unknown) => {
      const code = replyCodeOf(error);
      const isMadeMeanwhile =
        !isExact && code === PRECONDITION_FAILED && /inequivalent/.test(messageOf(error));
      const cannotCompare = !isMissing && code === ACCESS_REFUSED;
      if (!isMadeMeanwhile && !cannotCompare) throw error;
    });
    if (isMissing && args?.["x-queue-type"] === "quorum") onNew?.(need.id);
  }

  #queueArguments(args: Headers | undefined): Headers {
    return { ...(this.#queueType !== undefined && { "x-queue-type": this.#queueType }), ...args };
  }

  async #call<Reply>(method: (channel: Channel) => Promise<Reply>): Promise<Reply> {
    this.#channel ??= (await this.#session.channel()).once("close", () => (this.#channel = undefined));
    return this.#session.call(method(this.#channel));
  }
}

function tolerate(...codes: number[]): (error: unknown) => number {
  return (error) => {
    const code = replyCodeOf(error);
    if (code === undefined || !codes.includes(code)) throw error;
    return code;
  };
}
