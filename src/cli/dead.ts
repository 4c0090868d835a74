import { type Command, Option } from "commander";
import type { Client, DeadLetter, DeadLetterOptions } from "../sdk/index.ts";
import { UserError } from "../support/errors.ts";
import { printable } from "../support/text.ts";
import { addBrokerOptions, type BrokerFlags, withClient } from "./broker.ts";
import { bodyOf, toJson } from "./consume.ts";
import { example, integerOption, listOption } from "./options.ts";

const LISTED = 1000;
const BODY_CHARACTERS = 60;
const ERROR_CHARACTERS = 200;

export interface ChoiceFlags extends BrokerFlags {
  readonly id?: readonly string[];
  readonly reason?: string;
  readonly count?: number;
}

interface Flags extends ChoiceFlags {
  readonly json?: boolean;
  readonly delete?: boolean;
  readonly depth?: boolean;
}

/** For the commands that choose among dead letters. */
export function addChoiceOptions(command: Command, count: string): Command {
  return addBrokerOptions(command)
    .addOption(new Option("--id <id>", "only the messages with this id; repeatable").argParser(listOption))
    .option("--reason <reason>", "only those that died for this reason, such as timeout")
    .option("-n, --count <n>", count, integerOption(1, Number.MAX_SAFE_INTEGER));
}

export function choiceOf({ id, reason, count }: ChoiceFlags): DeadLetterOptions {
  return { ids: id, reason, limit: count };
}

export function addDead(program: Command): void {
  const command = program
    .command("dead")
    .summary("list, count or delete a queue's dead letters")
    .description("List the messages of QUEUE.dead, and leave them there.")
    .argument("<queue>");
  addChoiceOptions(command, `at most this many (default for a list: ${LISTED})`)
    .option("--json", "print a JSON object for each, with its whole body, stderr and properties")
    .option("--delete", "delete those that --id or --reason chooses, for good")
    .addOption(
      new Option("--depth", "print how many messages wait in QUEUE and in QUEUE.dead").conflicts([
        "delete",
        "id",
        "reason",
        "count",
      ]),
    )
    .addHelpText(
      "after",
      example("warren dead orders --reason timeout --json", "warren dead orders --delete --id order-7"),
    )
    .action((queue: string, flags: Flags) => {
      if (flags.delete && !flags.id && !flags.reason) throw new UserError("--delete needs --id or --reason");
      const action = flags.delete ? discard : flags.depth ? count : list;
      return withClient("dead", flags, (client) => action(client, queue, flags));
    });
}

async function list(client: Client, queue: string, flags: Flags): Promise<void> {
  const letters = await client.deadLetters(queue, { ...choiceOf(flags), limit: flags.count ?? LISTED });
  for (const letter of letters) console.log(flags.json ? asJson(letter) : asLine(letter));
  if (letters.length === 0) console.error("no dead letters");
  if (letters.length === LISTED && !flags.count) console.error("there may be more; --count lists them");
}

async function discard(client: Client, queue: string, flags: Flags): Promise<void> {
  const { discarded } = await client.discard(queue, choiceOf(flags));
  if (flags.id && discarded === 0) throw new UserError(`${queue}.dead has no such message to delete`);
  console.log(`deleted ${discarded} message${discarded === 1 ? "" : "s"}`);
}

async function count(client: Client, queue: string, { json }: Flags): Promise<void> {
  const waiting = await client.depth(queue);
  // The first consumer makes it.
  const dead = await client.depth(`${queue}.dead`).catch((error: Error) => {
    if (!error.message.includes("NOT_FOUND")) throw error;
    return 0;
  });
  console.log(json ? JSON.stringify({ waiting, dead }) : `waiting\t${waiting}\ndead\t${dead}`);
}

function asJson({ raw, headers: _headers, ...fields }: DeadLetter): string {
  return toJson({ ...fields, ...bodyOf(raw) });
}

/** Tabs part the columns, for `cut`. */
function asLine({ messageId, failedAt, reason, attempts, error, raw, properties }: DeadLetter): string {
  const { body } = bodyOf(raw);
  const start =
    body?.slice(0, BODY_CHARACTERS) ?? `(${raw.length} bytes${properties.contentEncoding ? ", packed" : ""})`;
  const cells = [messageId, failedAt, reason, attempts, error?.slice(0, ERROR_CHARACTERS), start];
  return cells.map((cell) => printable(String(cell ?? "-"))).join("\t");
}
