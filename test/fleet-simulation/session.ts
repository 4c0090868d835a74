import type { Method } from "../../src/amqp/methods.ts";
import { AmqpError, type ByteChannel, ChannelClosed } from "../../src/fleet/rabbit/byte-channel.ts";
import type { Outcome } from "./custody.ts";

/** Opens a client's channel, works on it and closes it. Resolves to the error that ended it, if one did. */
export async function runSession(channel: ByteChannel, work: (channel: ByteChannel) => Promise<unknown>) {
  try {
    await channel.open();
    await work(channel);
    await channel.close(10_000);
    return undefined;
  } catch (error) {
    if (!(error instanceof AmqpError)) throw error;
    channel.destroy("done");
    return error;
  }
}

/** Whether the error that a purge or delete got says that nothing was done. */
export function outcomeOfError(text: string) {
  return text.includes("may be only partly") ? "failed" : "refused";
}

/** Purges or deletes, and tells `ended` how that went. It throws only if the connection has gone. */
export async function remove(
  channel: ByteChannel,
  method: Method<"queue.purge" | "queue.delete">,
  ended: (outcome: Outcome, why?: string) => void,
) {
  try {
    await channel.call(method, `${method.name}-ok`);
  } catch (error) {
    const { replyCode, message } = error as AmqpError;
    ended(
      replyCode === undefined ? "cut off" : replyCode === 406 ? outcomeOfError(message) : "failed",
      message,
    );
    if (!(error instanceof ChannelClosed)) throw error;
    return channel.openChannel();
  }
  ended("done");
}
