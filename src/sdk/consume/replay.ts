import type { GetMessage } from "amqplib";
import { WarrenError } from "../base/errors.ts";
import { failureHeaders, isFromLaterVersion } from "../base/headers.ts";
import { FAREWELL_MS, REPLAY_BATCH, WINDOW_BYTES } from "../base/limits.ts";
import { copyOf, type Outgoing } from "../send/outgoing.ts";
import { deadQueueOf, queueRoute } from "../base/routes.ts";
import type { Session } from "../connection/session.ts";
import { refusal } from "../connection/topology.ts";
import type { Replayed } from "../base/types.ts";
import { settlesWithin } from "../base/waits.ts";

/** It takes only as many as were there at the start, so one that fails again is not chased for ever. */
export async function replayDeadLetters(
  session: Session,
  queue: string,
  limit: number,
  isStopped: () => boolean,
  send: (copy: Outgoing) => Promise<unknown>,
): Promise<Replayed> {
  const deadQueue = deadQueueOf(queue);
  const channel = await session.channel();
  let replayed = 0;
  let skipped = 0;
  const move = async (letter: GetMessage): Promise<void> => {
    const added = failureHeaders(letter.properties.headers ?? {}, queue);
    await send(copyOf(letter, queueRoute(queue), added, session.frameMaxBytes));
    channel.ack(letter);
    replayed++;
  };
  try {
    let left = (await session.call(channel.checkQueue(deadQueue))).messageCount;
    while (left > 0 && replayed < limit && !isStopped()) {
      const batch: GetMessage[] = [];
      const count = Math.min(REPLAY_BATCH, limit - replayed);
      for (let sizeBytes = 0; left > 0 && batch.length < count && sizeBytes < WINDOW_BYTES; left--) {
        const letter = await session.call(channel.get(deadQueue));
        if (!letter) left = 0;
        else if (isFromLaterVersion(letter.properties.headers ?? {})) skipped++;
        else batch.push(letter);
        sizeBytes += letter ? letter.content.length : 0;
      }
      for (const result of await Promise.allSettled(batch.map(move))) {
        if (result.status === "rejected") throw result.reason;
      }
    }
    return { replayed, skipped };
  } catch (caught) {
    const own = caught instanceof WarrenError ? caught : undefined;
    const error = own ?? (session.alive ? refusal(`to read "${deadQueue}"`, caught) : await session.ended);
    if (replayed === 0) throw error;
    throw new WarrenError(error.code, `${error.message} (${replayed} had been replayed)`, { cause: error });
  } finally {
    await settlesWithin(channel.close(), FAREWELL_MS);
  }
}
