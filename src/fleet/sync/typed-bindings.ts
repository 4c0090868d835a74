/**
 * Copies a binding with the types that its arguments have on the home. They decide what it matches and which unbind
 * removes it, and the API's JSON loses them. Its `properties_key` does depend on them, so each guess can be checked.
 */

import type { Item } from "../definitions/definitions.ts";
import { bindingOf, type ChooseType, tableOf } from "../definitions/methods.ts";
import { type Reader, rereadPath } from "../definitions/reader.ts";
import { type ByteChannel, ChannelClosed } from "../rabbit/byte-channel.ts";

const MAX_GUESSES = 200;

/** How client libraries write an integer: in the fewest bytes, in 32 bits where it fits, or in 64. */
const HABITS: readonly (readonly string[])[] = [["b", "s", "I"], ["I"], []];

/** Federation links write this on their bindings. JSON has also lost the order of the fields of its tables. */
const FEDERATED = "x-bound-from";
const LINKS_ORDER = ["cluster-name", "vhost", "exchange", "hops"];

export function hasTypes({ kind, row }: Item): boolean {
  return kind === "bindings" && Object.values(row.arguments).some((value) => typeof value !== "string");
}

/** Whether it has a table among its arguments, whose fields are guessed to be in alphabetical order. */
export function hasInnerOrder({ row }: Item): boolean {
  const isOrdered = (value: unknown): boolean =>
    typeof value === "object" &&
    value !== null &&
    ((!Array.isArray(value) && Object.keys(value).length > 1) || Object.values(value).some(isOrdered));
  return Object.entries(row.arguments).some(([name, value]) => name !== FEDERATED && isOrdered(value));
}

/** Resolves to why it failed, if it did. */
export async function bindTyped(
  channel: ByteChannel,
  reader: Reader,
  item: Item,
): Promise<string | undefined> {
  const listed = async (): Promise<Set<string>> =>
    new Set((await reader.reread("bindings", rereadPath(item))).keys());
  const before = await listed();
  const send = (verb: "bind" | "unbind", table: Buffer): Promise<unknown> => {
    const method = bindingOf(item.row, verb, table);
    return channel.attempt(method, `${method.name}-ok`);
  };
  let wrong: Buffer | undefined;
  for (const table of guesses(item)) {
    const answer = await send("bind", table);
    if (answer instanceof ChannelClosed) return answer.message;
    const now = await listed();
    const isNew = now.size > before.size + (wrong ? 1 : 0);
    // Only now, since an auto-delete exchange goes with its last binding.
    if (wrong && (isNew || now.has(item.key))) await send("unbind", wrong);
    if (now.has(item.key)) return undefined;
    if (isNew) wrong = table;
  }
  return "the types of its arguments cannot be told from the API: have a client bind it again through Warren";
}

function inLinksOrder(hop: unknown): object {
  const rank = ([name]: [string, unknown]): number => LINKS_ORDER.indexOf(name);
  return Object.fromEntries(Object.entries(hop ?? {}).sort((a, b) => rank(a) - rank(b)));
}

/** Each library's habit, and then each with one value of another type. */
function guesses({ row }: Item): Buffer[] {
  const tables = new Map<string, Buffer>();
  const guess = (habit: readonly string[], place = -1, other = ""): (readonly string[])[] => {
    const choices: (readonly string[])[] = [];
    const choose: ChooseType = (types) =>
      choices.push(types) - 1 === place ? other : (habit.find((type) => types.includes(type)) ?? types[0]!);
    const table = tableOf(row.arguments, choose);
    tables.set(table.toString("latin1"), table);
    return choices;
  };
  const hops = row.arguments[FEDERATED];
  if (Array.isArray(hops)) {
    const table = tableOf({ ...row.arguments, [FEDERATED]: hops.map(inLinksOrder) }, (types) =>
      types.includes("s") ? "s" : types[0]!,
    );
    tables.set(table.toString("latin1"), table);
  }
  const [choices = []] = HABITS.map((habit) => guess(habit));
  for (const habit of HABITS) {
    for (const [place, types] of choices.entries())
      for (const other of tables.size < MAX_GUESSES ? types : []) guess(habit, place, other);
  }
  return [...tables.values()];
}
