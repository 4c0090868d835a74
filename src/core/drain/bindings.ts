/** A shared queue's bindings come from the management API, whose JSON has lost the types of their arguments. */

import type { Method } from "../../amqp/methods.ts";
import { decodeTable, type Field, stringOf } from "../../amqp/tables.ts";
import { Unmoved } from "./steps.ts";

type Binding = Method<"queue.bind">;

/** How the API shows bytes that are not text. */
const NOT_TEXT = /^(Not|Invalid) UTF-8/;

function keyOf({ exchange, routingKey, arguments: table }: Binding, withValues: boolean): string {
  const fields = Array.from(decodeTable(table), ([name, field]) =>
    JSON.stringify([name, withValues && stringOf(field)]),
  );
  return JSON.stringify([exchange, routingKey, fields.sort()]);
}

function isPlain(binding: Binding): boolean {
  return [...decodeTable(binding.arguments).values()].every(
    (field) => field.type === "t" || (field.type === "S" && !NOT_TEXT.test(stringOf(field))),
  );
}

/** Whether it can be the one that is listed, as far as the API shows its text and whole numbers. */
function mayBe(own: Binding, listed: Binding): boolean {
  const fields = decodeTable(listed.arguments);
  const isShown = (field: Field): boolean => /[bBsuIilS]/.test(field.type) && !NOT_TEXT.test(stringOf(field));
  return (
    keyOf(own, false) === keyOf(listed, false) &&
    [...decodeTable(own.arguments)].every(([name, field]) => {
      const other = fields.get(name)!;
      return !isShown(field) || !isShown(other) || stringOf(field) === stringOf(other);
    })
  );
}

/** The types decide what a binding matches, so it must have none to lose, or be among those that the client `made`. */
export function withTypes(listed: readonly Binding[], made: readonly Binding[]): Binding[] {
  const typed = new Set(listed.flatMap((binding) => (isPlain(binding) ? [] : keyOf(binding, false))));
  const isLikeTyped = (binding: Binding): boolean => typed.has(keyOf(binding, false));
  const shapesOf = (all: readonly Binding[]): string =>
    String(all.flatMap((binding) => (isLikeTyped(binding) ? keyOf(binding, false) : [])).sort());
  const isOwn = (binding: Binding): boolean =>
    !isLikeTyped(binding) || made.some((own) => mayBe(own, binding));
  if (shapesOf(listed) !== shapesOf(made) || !listed.every(isOwn))
    throw new Unmoved("another connection gave it a binding with arguments that are not text");
  const exact = new Map(made.map((binding) => [keyOf(binding, true), binding]));
  const plain = listed.filter((binding) => !isLikeTyped(binding));
  return [...plain.map((binding) => exact.get(keyOf(binding, true)) ?? binding), ...made.filter(isLikeTyped)];
}
