/** Lists, replays and deletes dead letters. AMQP cannot peek, so each is taken, and goes back when the channel closes. */

import type { Channel } from "amqplib";
import * as check from "../base/checks.ts";
import { FOR_EXCHANGE } from "../base/delays.ts";
import { WarrenError } from "../base/errors.ts";
import { type Changes, failureHeaders, failureIn, isFromLaterVersion, textOf } from "../base/headers.ts";
import * as limits from "../base/limits.ts";
import { allowed, deadQueueOf, exchangeRoute, queueRoute, type Route, TOPICS } from "../base/routes.ts";
import type { DeadLetter, DeadLetterOptions } from "../base/types.ts";
import { pause, settlesWithin } from "../base/waits.ts";
import type { Session } from "../connection/session.ts";
import type { Host } from "./delivery.ts";
import { Received } from "./received.ts";

type Action = "deadLetters" | "replay" | "discard";

/** One pass over as many letters as were there at its start, so one that fails again is not chased for ever. */
export class Walk {
  readonly listed: DeadLetter[] = [];
  /** Replayed or deleted. */
  taken = 0;
  /** Not replayed, since a later version wrote them. */
  skipped = 0;
  readonly #action: Action;
  readonly #queue: string;
  readonly #host: Host;
  readonly #limit: number;
  readonly #ids: Set<string> | undefined;
  readonly #reason: string | undefined;
  readonly #signal: AbortSignal | undefined;
  readonly #toReplay: Received[] = [];
  readonly #toRenew: Received[] = [];
  #acked = 0;
  #heldBytes = 0;
  #listedBytes = 0;

  constructor(action: Action, queue: string, options: DeadLetterOptions, host: Host) {
    check.checkKeys(action, options, { ids: true, reason: true, limit: true, signal: true });
    const { ids, reason, limit = action === "deadLetters" ? limits.LISTED_LETTERS : 2 ** 53 - 1 } = options;
    if (action === "discard" && ids === undefined && reason === undefined)
      throw check.invalid("discard needs ids or a reason");
    this.#action = action;
    this.#queue = queue.startsWith?.(FOR_EXCHANGE) ? check.text("the name", queue) : check.queueName(queue);
    this.#host = host;
    this.#limit = check.integer("limit", limit, 1, Number.MAX_SAFE_INTEGER);
    this.#ids =
      ids === undefined ? undefined : new Set(check.list("ids", ids).map((id) => check.text("an id", id)));
    this.#reason = check.optionalText("reason", reason);
    this.#signal = check.optionalSignal(options.signal);
  }

  async through(session: Session): Promise<this> {
    const deadQueue = deadQueueOf(this.#queue);
    const { messageCount } = await session.topology.look(deadQueue);
    const channel = await session.channel();
    try {
      await this.#read(session, channel, messageCount).finally(
        () => session.alive && this.#flush(channel, true),
      );
      // A channel holds a quorum queue's acks back while many are under way, and drops them as it closes.
      // A get is answered after those under way, so by the second the rest have been sent.
      for (let gets = this.#acked > limits.ACKS_UNDER_WAY ? 2 : 0; gets > 0; gets--)
        await session.call(channel.get(deadQueue));
    } finally {
      await settlesWithin(channel.close(), limits.FAREWELL_MS);
    }
    // A quorum queue takes them back a moment after the close, and a call that follows must find them.
    for (let round = 0; round < limits.RETURN_POLLS; round++) {
      if ((await session.topology.depthOf(deadQueue)) >= messageCount - this.taken) break;
      await pause(round * 10, this.#host.closing);
    }
    return this;
  }

  /**
   * A quorum queue counts each look as a return, and on RabbitMQ 4 drops a letter at its limit. So a letter that
   * has been looked at a few times is stored afresh, and all those behind it too, which keeps their order.
   */
  async #read(session: Session, channel: Channel, left: number): Promise<void> {
    let isRenewing = false;
    for (let chosen = 0; left > 0 && (chosen < this.#limit || isRenewing); left--) {
      if (this.#host.closing.aborted || this.#signal?.aborted) break;
      const delivered = await session.call(channel.get(deadQueueOf(this.#queue)));
      if (!delivered) break;
      const letter = new Received(delivered, this.#queue, session.frameMaxBytes);
      isRenewing ||= letter.returns >= limits.WORN_RETURNS;
      const action = chosen < this.#limit && this.#isChosen(letter) ? this.#action : undefined;
      if (action) chosen++;
      if (action === "discard") this.#take(channel, letter);
      else if ((action === "replay" ? this.#toReplay : isRenewing ? this.#toRenew : undefined)?.push(letter))
        this.#heldBytes += letter.raw.length;
      if (action === "deadLetters") this.#list(letter);
      // Through a proxy a renewed letter could come round again before another node's first, so they wait longest.
      const isFull = this.#heldBytes >= (isRenewing ? limits.LISTED_BYTES / 4 : limits.WINDOW_BYTES);
      if (isFull || this.#toReplay.length >= limits.REPLAY_BATCH) await this.#flush(channel, isFull);
    }
  }

  #isChosen({ messageId = "", headers }: Received): boolean {
    if (this.#ids?.has(messageId) === false) return false;
    if (this.#reason !== undefined && failureIn(headers, this.#queue, "reason") !== this.#reason)
      return false;
    if (this.#action !== "replay" || !isFromLaterVersion(headers)) return true;
    this.skipped++;
    return false;
  }

  #list({ messageId, exchange, routingKey, key, topic, headers, properties, raw }: Received): void {
    this.#listedBytes += raw.length;
    if (this.#listedBytes > limits.LISTED_BYTES && this.listed.length > 0) {
      const why = `the list would hold over ${limits.LISTED_BYTES} bytes; a limit of ${this.listed.length} fits`;
      throw new WarrenError("BUFFER_FULL", why);
    }
    const fields = ["reason", "error", "stderr", "failed-at"] as const;
    const [reason, error, stderr, failedAt] = fields.map((field) =>
      textOf(failureIn(headers, this.#queue, field)),
    );
    const count = failureIn(headers, this.#queue, "attempts");
    const attempts = typeof count === "number" ? count : undefined;
    const failure = { reason, error, stderr, attempts, failedAt };
    this.listed.push({ messageId, ...failure, exchange, routingKey, key, topic, headers, properties, raw });
  }

  #take(channel: Channel, letter: Received): void {
    this.#ack(channel, letter);
    this.taken++;
  }

  #ack(channel: Channel, letter: Received): void {
    channel.ack(letter.delivered);
    this.#acked++;
  }

  async #flush(channel: Channel, renews: boolean): Promise<void> {
    const queue = this.#queue;
    const copy = (letter: Received, route: Route, changes: Changes): Promise<unknown> => {
      this.#heldBytes -= letter.raw.length;
      return this.#host.sendCopy(letter.copy(route, changes));
    };
    const replays = this.#toReplay.splice(0).map(async (letter) => {
      // A delayed message that had no route belongs to no queue, and goes to its exchange again.
      const isUnrouted = queue === TOPICS || queue.startsWith(FOR_EXCHANGE);
      const route = isUnrouted ? exchangeRoute(letter.exchange, letter.routingKey) : queueRoute(queue);
      await copy(letter, allowed(this.#host.declares, route), failureHeaders(letter.headers, queue));
      this.#take(channel, letter);
    });
    const renewals = (renews ? this.#toRenew.splice(0) : []).map(async (letter) => {
      await copy(letter, allowed(false, queueRoute(deadQueueOf(queue))), {});
      this.#ack(channel, letter);
    });
    for (const result of await Promise.allSettled([...replays, ...renewals])) {
      if (result.status === "fulfilled") continue;
      const { code = "CONNECTION_LOST", message } = result.reason as Partial<WarrenError>;
      const done = this.taken > 0 ? ` (${this.taken} had been taken)` : "";
      throw new WarrenError(code, `${message}${done}`, { cause: result.reason });
    }
  }
}
