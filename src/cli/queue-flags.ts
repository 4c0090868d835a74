/** The flags that say how a command treats its queue. */

import { type Command, InvalidArgumentError, Option } from "commander";
import type { Binding, ConsumeOptions, SendOptions } from "../sdk/index.ts";
import { listOption, type Pair, pairsOption } from "./options.ts";

export interface DeclareFlags {
  readonly queueArg?: readonly Pair[];
  readonly declare: boolean;
}

export interface QueueFlags extends DeclareFlags {
  readonly topic?: readonly string[];
  readonly bind?: readonly Binding[];
  readonly dedupBy?: "id" | "content";
  readonly unpack?: boolean;
}

export function addDeclareOptions(command: Command): Command {
  return command
    .option("--queue-arg <name=value>", "an argument of the queue, as JSON or text; repeatable", pairsOption)
    .addOption(new Option("--no-declare", "create no queue, exchange or binding"));
}

/** For the commands that consume. */
export function addQueueOptions(command: Command): Command {
  command
    .option("--topic <topic>", "also receive this topic; repeatable", listOption)
    .option("--bind <exchange[=key]>", "bind the queue to an exchange; repeatable", bindingsOption)
    .addOption(new Option("--unpack").hideHelp())
    .option("--no-unpack", "leave bodies packed that are packed with gzip, deflate or br")
    .addOption(
      new Option("--dedup-by <what>", "skip any producer's repeats, known by their id or by id and content")
        .choices(["id", "content"])
        .conflicts("dedup"),
    );
  return addDeclareOptions(command);
}

export function declareOptions({
  queueArg,
  declare,
}: DeclareFlags): Pick<SendOptions, "queueArguments" | "declare"> {
  const queueArguments =
    queueArg && Object.fromEntries(queueArg.map(([name, text]) => [name, valueOf(text)]));
  return { queueArguments, declare };
}

export function queueOptions(
  flags: QueueFlags,
): Pick<ConsumeOptions, "queueArguments" | "declare" | "topics" | "bindings" | "dedup"> {
  return { ...declareOptions(flags), topics: flags.topic, bindings: flags.bind, dedup: flags.dedupBy };
}

function bindingsOption(text: string, before: readonly Binding[] = []): Binding[] {
  const [exchange = "", ...key] = text.split("=");
  if (exchange === "") throw new InvalidArgumentError('It takes an exchange, or an exchange, "=" and a key.');
  return [...before, { exchange, routingKey: key.join("=") }];
}

function valueOf(text: string): unknown {
  try {
    return JSON.parse(text);
  } catch {
    return text;
  }
}
