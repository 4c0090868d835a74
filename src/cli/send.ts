import { type Command, Option } from "commander";
import type { Client, SendOptions } from "../sdk/index.ts";
import { messageOf, UserError } from "../support/errors.ts";
import { TRACE_FIELDS } from "../support/trace.ts";
import { MiB } from "../support/units.ts";
import { addBrokerOptions, type BrokerFlags, withClient } from "./broker.ts";
import { shown, unpacked } from "./consume.ts";
import { entries, LineError, readWhole, textOf, utf8 } from "./input.ts";
import { example, type Pair, pairsOption } from "./options.ts";
import { addDeclareOptions, type DeclareFlags, declareOptions } from "./queue-flags.ts";

const WINDOW_MESSAGES = 2000;
const WINDOW_BYTES = 32 * MiB;

interface Flags
  extends
    BrokerFlags,
    DeclareFlags,
    Pick<
      SendOptions,
      "exchange" | "compress" | "timeout" | "key" | "delay" | "ttl" | "topic" | "contentType"
    > {
  readonly id?: string;
  readonly header?: readonly Pair[];
  readonly json?: boolean;
  readonly lines?: boolean;
  readonly whole?: boolean;
  readonly request?: boolean;
}

export function addSend(program: Command): void {
  const command = program
    .command("send")
    .summary("send messages to a queue")
    .description(
      "Send BODY, or each line of standard input that is not blank, and wait for the confirms. " +
        "A JSON object or array goes as one JSON message, even if it spans lines, and anything else as text.",
    )
    .argument("<queue>")
    .argument("[body]");
  addBrokerOptions(command)
    .option("--topic", "the name is a topic, not a queue")
    .addOption(
      new Option("--exchange <exchange>", "the name is a routing key of this exchange").conflicts("topic"),
    )
    .option("--key <key>", "keep these messages in order")
    .option(
      "--id <id>",
      "the message id; for lines, ID-1, ID-2 and so on, so that a second run is suppressed",
    )
    .option("--header <name=value>", "add a header; repeatable", pairsOption)
    .option("--delay <duration>", "hold the messages this long first, such as 30s")
    .option("--ttl <duration>", "drop a message that no consumer has taken by then")
    .option("--json", "refuse a body that is not JSON")
    .addOption(new Option("--content-type <type>", "state the content type").conflicts("json"))
    .addOption(
      new Option("--lines", "end a message at each newline, even inside JSON, and nowhere else").conflicts(
        "whole",
      ),
    )
    .option("--whole", "send all of standard input as one message, byte for byte")
    .option("--compress", "pack each body with gzip")
    .addOption(
      new Option("--request", "wait for the reply to one message, and print it").conflicts([
        "delay",
        "queueArg",
      ]),
    )
    .option("--timeout <duration>", "for a confirm, or for the reply (default: 30s)");
  addDeclareOptions(command)
    .addHelpText(
      "after",
      example(`warren send orders '{"id":7}'`, "warren send orders --json < orders.jsonl"),
    )
    .action((queue: string, body: string | undefined, flags: Flags) => {
      if (body !== undefined && flags.whole)
        throw new UserError("--whole reads standard input, and takes no body");
      if (body?.includes("\uFFFD"))
        throw new UserError("the body is not UTF-8: give it on standard input, with --whole");
      if (flags.request && body === undefined && !flags.whole)
        throw new UserError("--request takes a body, or --whole");
      return withClient("send", flags, async (client) => {
        if (body === undefined && !flags.whole) return sendLines(client, queue, flags);
        const whole = body ?? (await readWhole(flags.json ? utf8(process.stdin) : process.stdin));
        const options = sendOptions(whole, flags, flags.id);
        if (flags.request) return request(client, queue, whole, options);
        await client.sendMessage(queue, whole, options);
        console.log("sent 1 message");
      });
    });
}

async function request(
  client: Client,
  queue: string,
  body: string | Buffer,
  options: SendOptions,
): Promise<void> {
  const { delay: _delay, declare: _declare, queueArguments: _arguments, ...rest } = options;
  const { raw } = await unpacked(await client.request(queue, body, { ...rest, decode: "bytes" }));
  process.stdout.write(raw.at(-1) === 0x0a ? shown(raw) : Buffer.concat([shown(raw), Buffer.from("\n")]));
}

function sendOptions(body: string | Buffer, flags: Flags, messageId: string | undefined): SendOptions {
  const { key, delay, ttl, topic, exchange, compress, timeout, header = [] } = flags;
  // So a worker's handler that sends from a shell stays in its message's trace.
  const trace = TRACE_FIELDS.map((name) => [name, process.env[name.toUpperCase()]]).filter(
    ([, value]) => value,
  );
  return {
    ...declareOptions(flags),
    exchange,
    compress,
    timeout,
    key,
    delay,
    ttl,
    topic,
    headers: Object.fromEntries([...trace, ...header]) as Record<string, string>,
    messageId,
    contentType: flags.contentType ?? jsonType(body, flags),
  };
}

/** The text is sent as it was typed: parsing and writing it again would round long numbers. */
function jsonType(body: string | Buffer, { json }: Flags): string | undefined {
  if (!json && (typeof body !== "string" || !/^\s*[[{]/.test(body))) return undefined;
  try {
    JSON.parse(typeof body === "string" ? body.replace(/^\uFEFF/, "") : textOf(body));
    return "application/json";
  } catch (error) {
    if (json) throw new UserError(`the body is not JSON: ${messageOf(error)}`);
    return undefined;
  }
}

/** It stops reading at the first line that fails, and waits for those already on their way. */
async function sendLines(client: Client, queue: string, flags: Flags): Promise<void> {
  const unconfirmed = new Set<Promise<unknown>>();
  let unconfirmedBytes = 0;
  let sent = 0;
  let at = 1;
  let failure: { readonly line: number; readonly error: unknown } | undefined;
  const fail = (line: number, error: unknown): void => {
    if (!failure || line < failure.line) failure = { line, error };
    process.stdin.destroy();
  };
  try {
    for await (const { text, line } of entries(process.stdin, flags.lines === true)) {
      if (failure) break;
      at = line;
      const sending = client
        .sendMessage(queue, text, sendOptions(text, flags, flags.id && `${flags.id}-${line}`))
        .then(
          () => sent++,
          (error: unknown) => fail(line, error),
        )
        .finally(() => {
          unconfirmed.delete(sending);
          unconfirmedBytes -= text.length;
        });
      unconfirmed.add(sending);
      unconfirmedBytes += text.length;
      if (unconfirmed.size >= WINDOW_MESSAGES || unconfirmedBytes >= WINDOW_BYTES)
        await Promise.all(unconfirmed);
    }
  } catch (error) {
    fail(error instanceof LineError ? error.line : at, error);
  }
  await Promise.all(unconfirmed);
  const total = `sent ${sent} message${sent === 1 ? "" : "s"}`;
  if (failure) throw new UserError(`line ${failure.line}: ${messageOf(failure.error)} (${total} in all)`);
  console.log(total);
}
