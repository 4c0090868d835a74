/** Lists and replays dead letters. AMQP cannot peek, so each is taken, and goes back when the channel closes. */

import type { Channel } from "amqplib";
import { checkKeys, integer, list, optionalSignal, optionalText, queueName, text } from "../base/checks.ts";
import { WarrenError } from "../base/errors.ts";
import { type Changes, failureHeaders, failureIn, isFromLaterVersion, textOf } from "../base/headers.ts";
import {
  FAREWELL_MS,
  LISTED_BYTES,
  LISTED_LETTERS,
  REPLAY_BATCH,
  WINDOW_BYTES,
  WORN_RETURNS,
} from "../base/limits.ts";
import { deadQueueOf, queueRoute, type Route, undeclared } from "../base/routes.ts";
import type { DeadLetter, DeadLetterOptions, Replayed } from "../base/types.ts";
import { settlesWithin } from "../base/waits.ts";
import type { Session } from "../connection/session.ts";
import { refusal } from "../connection/topology.ts";
import type { Outgoing } from "../send/outgoing.ts";
import { Received } from "./received.ts";
import { allowed } from "./settings.ts";

/** What reading dead letters needs of the client. */
export interface Reader {
  readonly declares: boolean;
  readonly closing: AbortSignal;
  session(): Promise<Session>;
  sendCopy(copy: Outgoing): Promise<unknown>;
}

interface Query {
  readonly queue: string;
  readonly limit: number;
  matches(letter: Received): boolean;
  isStopped(): boolean;
}

function queryOf(
  what: string,
  queue: string,
  options: DeadLetterOptions,
  usualLimit: number,
  reader: Reader,
): Query {
  checkKeys(what, options, { ids: true, reason: true, limit: true, signal: true });
  const ids =
    options.ids === undefined ? undefined : new Set(list("ids", options.ids).map((id) => text("an id", id)));
  const reason = optionalText("reason", options.reason);
  const signal = optionalSignal(options.signal);
  return {
    queue: queueName(queue),
    limit: integer("limit", options.limit ?? usualLimit, 1, Number.MAX_SAFE_INTEGER),
    matches: ({ messageId = "", headers }) =>
      (ids?.has(messageId) ?? true) &&
      (reason === undefined || failureIn(headers, queue, "reason") === reason),
    isStopped: () => reader.closing.aborted || signal?.aborted === true,
  };
}

export async function listDeadLetters(
  reader: Reader,
  queue: string,
  options: DeadLetterOptions,
): Promise<DeadLetter[]> {
  const query = queryOf("deadLetters", queue, options, LISTED_LETTERS, reader);
  const letters: DeadLetter[] = [];
  let sizeBytes = 0;
  await new Walk(reader, query).through((letter) => {
    sizeBytes += letter.raw.length;
    if (sizeBytes > LISTED_BYTES && letters.length > 0) {
      const why = `the list would hold over ${LISTED_BYTES} bytes; a limit of ${letters.length} fits`;
      throw new WarrenError("BUFFER_FULL", why);
    }
    letters.push(describe(letter, queue));
    return "keep";
  });
  return letters;
}

export async function replayDeadLetters(
  reader: Reader,
  queue: string,
  options: DeadLetterOptions,
): Promise<Replayed> {
  const walk = new Walk(reader, queryOf("replay", queue, options, Number.MAX_SAFE_INTEGER, reader));
  let skipped = 0;
  try {
    await walk.through(({ headers }) => {
      if (!isFromLaterVersion(headers)) return "replay";
      skipped++;
      return "pass";
    });
  } catch (error) {
    if (walk.replayed === 0) throw error;
    const { code, message } = error as WarrenError;
    throw new WarrenError(code, `${message} (${walk.replayed} had been replayed)`, { cause: error });
  }
  return { replayed: walk.replayed, skipped };
}

function describe(letter: Received, queue: string): DeadLetter {
  const { messageId, exchange, routingKey, key, topic, headers, properties, raw } = letter;
  const attempts = failureIn(headers, queue, "attempts");
  return {
    messageId,
    reason: textOf(failureIn(headers, queue, "reason")),
    error: textOf(failureIn(headers, queue, "error")),
    stderr: textOf(failureIn(headers, queue, "stderr")),
    attempts: typeof attempts === "number" ? attempts : undefined,
    failedAt: textOf(failureIn(headers, queue, "failed-at")),
    exchange,
    routingKey,
    key,
    topic,
    headers,
    properties,
    raw,
  };
}

/** "pass" keeps the letter too, and does not count towards the limit. */
type Choice = "keep" | "pass" | "replay";

/** One pass over as many letters as were there at its start, so one that fails again is not chased for ever. */
class Walk {
  replayed = 0;
  readonly #reader: Reader;
  readonly #query: Query;
  readonly #toReplay: Received[] = [];
  readonly #toRenew: Received[] = [];
  #heldBytes = 0;

  constructor(reader: Reader, query: Query) {
    this.#reader = reader;
    this.#query = query;
  }

  /** Rejects with a `WarrenError`. */
  async through(choose: (letter: Received) => Choice): Promise<void> {
    const session = await this.#reader.session();
    let channel: Channel | undefined;
    try {
      channel = await session.channel();
      await this.#read(session, channel, choose);
    } catch (error) {
      if (error instanceof WarrenError) throw error;
      throw session.alive
        ? refusal(`to read "${deadQueueOf(this.#query.queue)}"`, error)
        : await session.ended;
    } finally {
      if (channel) await settlesWithin(channel.close(), FAREWELL_MS);
    }
  }

  /**
   * A quorum queue counts each look as a return, and on RabbitMQ 4 drops a letter at its limit. So a letter that
   * has been looked at a few times is stored afresh, and all those behind it too, which keeps their order.
   */
  async #read(session: Session, channel: Channel, choose: (letter: Received) => Choice): Promise<void> {
    const query = this.#query;
    const deadQueue = deadQueueOf(query.queue);
    let left = (await session.call(channel.checkQueue(deadQueue))).messageCount;
    let isRenewing = false;
    try {
      for (let chosen = 0; left > 0 && (chosen < query.limit || isRenewing) && !query.isStopped(); left--) {
        const delivered = await session.call(channel.get(deadQueue));
        if (!delivered) break;
        const letter = new Received(delivered, query.queue);
        isRenewing ||= letter.returns >= WORN_RETURNS;
        let choice: Choice = "pass";
        try {
          if (chosen < query.limit && query.matches(letter)) choice = choose(letter);
        } finally {
          const batch = choice === "replay" ? this.#toReplay : isRenewing ? this.#toRenew : undefined;
          if (batch?.push(letter)) this.#heldBytes += letter.raw.length;
        }
        if (choice !== "pass") chosen++;
        // Through a proxy a renewed letter could come round again before another node's first, so they wait longest.
        const isFull = this.#heldBytes >= (isRenewing ? LISTED_BYTES / 4 : WINDOW_BYTES);
        if (isFull || this.#toReplay.length >= REPLAY_BATCH) await this.#flush(session, channel, isFull);
      }
    } finally {
      if (session.alive) await this.#flush(session, channel, true);
    }
  }

  async #flush(session: Session, channel: Channel, renews: boolean): Promise<void> {
    const { queue } = this.#query;
    const move = async (letter: Received, route: Route, changes: Changes): Promise<void> => {
      this.#heldBytes -= letter.raw.length;
      await this.#reader.sendCopy(letter.copy(route, changes, session.frameMaxBytes));
      channel.ack(letter.delivered);
    };
    const replays = this.#toReplay.splice(0).map(async (letter) => {
      await move(letter, allowed(this.#reader, queueRoute(queue)), failureHeaders(letter.headers, queue));
      this.replayed++;
    });
    const dead = undeclared(queueRoute(deadQueueOf(queue)));
    const renewals = renews ? this.#toRenew.splice(0).map((letter) => move(letter, dead, {})) : [];
    for (const result of await Promise.allSettled([...replays, ...renewals])) {
      if (result.status === "rejected") throw result.reason;
    }
  }
}
