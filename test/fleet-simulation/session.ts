import { AmqpError, type ByteChannel } from "../../src/fleet/rabbit/byte-channel.ts";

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
