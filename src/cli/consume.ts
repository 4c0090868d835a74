import { isUtf8 } from "node:buffer";
import type { Command } from "commander";
import type { Client, Message } from "../sdk/index.ts";
import { codeOf, messageOf, UserError } from "../support/errors.ts";
import { printable } from "../support/text.ts";
import { addBrokerOptions, addDedupOptions, type BrokerFlags, withClient } from "./broker.ts";
import { example, integerOption } from "./options.ts";
import { outputKind, untilRead, write } from "./pipe.ts";
import { addQueueOptions, type QueueFlags, queueOptions } from "./queue-flags.ts";
import { stopRequested } from "./signals.ts";

const PREFETCH = 100;
/** A quorum queue counts every message that goes back, as those in hand do each time a reader ends. */
const PIPE_PREFETCH = 2;
const NEWLINE = Buffer.from("\n");
const UNSEEN_READER =
  "this output does not show what its reader has read, so a reader that fails would lose messages. " +
  "Redirect it to a file, run the reader under `warren worker`, or accept that with --ack-unread";

interface Flags extends BrokerFlags, QueueFlags {
  readonly count?: number;
  readonly json?: boolean;
  readonly ackUnread?: boolean;
}

export function addConsume(program: Command): void {
  const command = program
    .command("consume")
    .summary("print a queue's messages")
    .description(
      "Print each message's body and a newline, and then ack it. " +
        "In a pipe, a message is acked and the next is printed only once the reader has read it.",
    )
    .argument("<queue>")
    .option(
      "-n, --count <n>",
      "stop after this many; where the reader cannot be seen, these are acked unread",
      integerOption(1, Number.MAX_SAFE_INTEGER),
    )
    .option("--json", "print one line of JSON for each, with its id, attempt and properties")
    .option("--ack-unread", "do not wait for the reader, which then loses what it has not read if it fails");
  addDedupOptions(addBrokerOptions(addQueueOptions(command)))
    .addHelpText("after", example("warren consume orders", "warren consume orders.dead --json --count 1"))
    .action(async (queue: string, flags: Flags) => {
      const output = flags.ackUnread ? "safe" : outputKind();
      if (output === "opaque" && flags.count === undefined) throw new UserError(UNSEEN_READER);
      await withClient("consume", flags, (client) => consume(client, queue, flags, output === "pipe"));
      // A write to a stalled reader would keep the process alive. Its message was not acked.
      process.exit(0);
    });
}

async function consume(client: Client, queue: string, flags: Flags, isPipe: boolean): Promise<void> {
  const { count = Infinity, json } = flags;
  const { RequeueError } = await import("../sdk/index.ts");
  let left = count;
  let finish!: (error?: unknown) => void;
  const finished = new Promise<unknown>((resolve) => (finish = resolve));
  void stopRequested().then(() => finish());
  // Each failed write is told to its own callback.
  process.stdout.on("error", () => {});
  client.on("outcome", ({ type, messageId = "" }) => {
    if (type === "duplicate")
      console.error(`skipped a repeat of ${printable(messageId)}; --no-dedup prints repeats`);
    if (type === "expired") console.error(`skipped ${printable(messageId)}, whose time to live has passed`);
  });

  const print = async (message: Message): Promise<void> => {
    if (left === 0) throw new RequeueError();
    const { raw, properties } = flags.unpack === false ? message : await unpacked(message);
    const line = json
      ? `${toJson({ ...describe(message), properties, ...bodyOf(raw) })}\n`
      : Buffer.concat([shown(raw), NEWLINE]);
    try {
      await write(line);
      if (isPipe) await untilRead();
    } catch (error) {
      left = 0;
      finish(error);
      throw new RequeueError();
    }
    if (--left === 0) finish();
  };
  // A slow reader, such as a pager, is no failure of the message.
  const options = {
    decode: "bytes",
    timeout: "24d",
    prefetch: Math.min(count, isPipe ? PIPE_PREFETCH : PREFETCH),
    ...queueOptions(flags),
  } as const;
  await client.consumeMessage(queue, print, options);
  const error = await finished;
  if (error && codeOf(error) !== "EPIPE") throw new UserError(`cannot write the output: ${messageOf(error)}`);
}

type Content = Pick<Message, "raw" | "properties">;

/** It never fails: to look at a message must not dead-letter it. */
export async function unpacked({ raw, properties }: Content): Promise<Content> {
  if (!properties.contentEncoding) return { raw, properties };
  const { unpack } = await import("../sdk/base/body.ts");
  const body = await unpack(raw, properties.contentEncoding).catch((error: unknown) => {
    console.error(`${messageOf(error)}; it is printed as it is`);
    return raw;
  });
  return { raw: body, properties: body === raw ? properties : { ...properties, contentEncoding: undefined } };
}

/** A pipe or a file gets the bytes themselves. */
export function shown(raw: Buffer): Buffer {
  return process.stdout.isTTY ? Buffer.from(raw.toString().replace(/[^\n\t]+/g, printable)) : raw;
}

function describe(message: Message): object {
  const { messageId, attempt, redelivered, exchange, routingKey, key, topic } = message;
  return { messageId, attempt, redelivered, exchange, routingKey, key, topic };
}

/** Headers can be nested more deeply than JSON can be written. */
export function toJson<Fields extends Pick<Message, "properties">>(fields: Fields): string {
  try {
    return JSON.stringify(fields);
  } catch (error) {
    const properties = { ...fields.properties, headers: undefined };
    return JSON.stringify({ ...fields, properties, headersLeftOut: messageOf(error) });
  }
}

export function bodyOf(raw: Buffer): { body?: string; bodyBase64?: string } {
  return isUtf8(raw) ? { body: raw.toString() } : { bodyBase64: raw.toString("base64") };
}
