import { type Command, Option } from "commander";
import type { DeadLetter, DeadLetterOptions } from "../sdk/index.ts";
import { printable } from "../support/text.ts";
import { addBrokerOptions, type BrokerFlags, withClient } from "./broker.ts";
import { bodyOf } from "./consume.ts";
import { example, integerOption, listOption } from "./options.ts";

const LISTED = 1000;
const BODY_CHARACTERS = 60;
const ERROR_CHARACTERS = 200;

export interface ChoiceFlags extends BrokerFlags {
  readonly id?: readonly string[];
  readonly reason?: string;
  readonly count?: number;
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
    .summary("list a queue's dead letters")
    .description("List the messages of QUEUE.dead, and leave them there.")
    .argument("<queue>");
  addChoiceOptions(command, `list at most this many (default: ${LISTED})`)
    .option("--json", "print a JSON object for each, with its whole body, stderr and properties")
    .addHelpText("after", example("warren dead orders", "warren dead orders --reason timeout --json"))
    .action((queue: string, flags: ChoiceFlags & { readonly json?: boolean }) =>
      withClient("dead", flags, async (client) => {
        const limit = flags.count ?? LISTED;
        const letters = await client.deadLetters(queue, { ...choiceOf(flags), limit });
        for (const letter of letters) console.log(flags.json ? asJson(letter) : asLine(letter));
        if (letters.length === 0) console.error("no dead letters");
        if (letters.length === LISTED && !flags.count) console.error("there may be more; --count lists them");
      }),
    );
}

function asJson({ raw, headers: _headers, ...fields }: DeadLetter): string {
  return JSON.stringify({ ...fields, ...bodyOf(raw) });
}

/** Tabs part the columns, for `cut`. */
function asLine({ messageId, failedAt, reason, attempts, error, raw, properties }: DeadLetter): string {
  const { body } = bodyOf(raw);
  const start =
    body?.slice(0, BODY_CHARACTERS) ?? `(${raw.length} bytes${properties.contentEncoding ? ", packed" : ""})`;
  const cells = [messageId, failedAt, reason, attempts, error?.slice(0, ERROR_CHARACTERS), start];
  return cells.map((cell) => printable(String(cell ?? "-"))).join("\t");
}
