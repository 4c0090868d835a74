/**
 * A consistent-hash exchange routes by the order in which it was bound. No API shows that order, an import does not
 * keep it, and RabbitMQ 3 changes it in a restart. So sample keys are routed on both nodes, and the node is bound anew
 * until they agree.
 */

import { fromText } from "../../amqp/text.ts";
import { UserError } from "../../support/errors.ts";
import { type Drift, type Item, labelOf, itemKey, type Snapshot } from "../definitions/definitions.ts";
import { bindingOf } from "../definitions/methods.ts";
import { whileFenced } from "../record/fencing.ts";
import type { Contact } from "../record/member.ts";
import type { Roster } from "../record/roster.ts";
import { withLock } from "./lock.ts";
import { sampleRoutes } from "./route-sample.ts";

/** For the lightest binding. */
const KEYS_PER_BINDING = 30;
const MAX_KEYS = 5000;
const MAX_ROUNDS = 6;

export class Rings {
  readonly #roster: Roster;
  readonly #contact: Contact;
  /** The bindings with which each exchange was last found to agree, or to be past mending. */
  #checked = new Map<string, { bindings: string; drift: Drift[] }>();

  constructor(roster: Roster, contact: Contact) {
    this.#roster = roster;
    this.#contact = contact;
  }

  /** Call it once the node has the home's bindings. */
  async align(home: Contact): Promise<Drift[]> {
    const definitions = home.reader.last;
    const checked = new Map<string, { bindings: string; drift: Drift[] }>();
    for (const exchange of definitions.exchanges.values()) {
      const { type, vhost, name } = exchange.row;
      if (type !== "x-consistent-hash") continue;
      const bindings = [...definitions.bindings.values()].filter(
        ({ row }) => row.vhost === vhost && row.source === name,
      );
      const id = bindings
        .map(({ key }) => key)
        .sort()
        .join();
      const last = this.#checked.get(exchange.key);
      if (bindings.length < 2) continue;
      const why =
        last?.bindings === id ? undefined : await this.#align(home, exchange, bindings, definitions);
      // It could take over all the same: with the home gone, there is no other routing to agree with.
      const drift: Drift[] = why
        ? [
            {
              what: `${labelOf(exchange)} hashes keys to other queues: ${why}`,
              effect: "awaited",
              access: false,
            },
          ]
        : [];
      checked.set(exchange.key, last?.bindings === id ? last : { bindings: id, drift });
    }
    this.#checked = checked;
    return [...checked.values()].flatMap(({ drift }) => drift);
  }

  /** Resolves to why they cannot be made to agree. */
  async #align(
    home: Contact,
    exchange: Item,
    bindings: readonly Item[],
    definitions: Snapshot,
  ): Promise<string | undefined> {
    const contact = this.#contact;
    if (home.alarm ?? contact.alarm)
      throw new UserError(`${labelOf(exchange)} cannot be checked under an alarm`);
    const weights = bindings.map(weightOf);
    const share = weights.reduce((sum, weight) => sum + weight) / Math.min(...weights);
    const count = Math.min(MAX_KEYS, Math.ceil(KEYS_PER_BINDING * share));
    const wanted = await sampleRoutes(home, exchange.row, count);
    const agrees = (routes: readonly string[]): boolean =>
      routes.every((queue, key) => queue === wanted[key]);
    if (agrees(await sampleRoutes(contact, exchange.row, count))) return undefined;

    const isPlain = ({ row }: Item): boolean =>
      row.destination_type === "queue" &&
      Object.keys(row.arguments).length === 0 &&
      definitions.queues.get(itemKey(row.vhost, row.destination))?.row["exclusive"] !== true;
    const remedy = "unbind its destinations, and bind them again one at a time";
    if (
      !bindings.every(isPlain) ||
      new Set(bindings.map(({ row }) => row.destination)).size < bindings.length
    )
      return remedy;
    return whileFenced(
      this.#roster,
      [contact.id!],
      `${labelOf(exchange)} is being bound anew`,
      async (obeyed) => {
        await obeyed;
        for (let [round, order] = [0, bindings]; round < MAX_ROUNDS; round++) {
          await this.#bindInOrder(exchange.row.vhost, order);
          const routes = await sampleRoutes(contact, exchange.row, count);
          if (agrees(routes)) return undefined;
          order = reorder(order, routes, wanted);
        }
        return remedy;
      },
    );
  }

  /** A binding that is made again goes to the end of the ring. */
  #bindInOrder(vhost: string, order: readonly Item[]): Promise<void> {
    return withLock(this.#contact, vhost, async (channel) => {
      for (const { row } of order) {
        await channel.call(bindingOf(row, "unbind"), "queue.unbind-ok");
        await channel.call(bindingOf(row, "bind"), "queue.bind-ok");
      }
    });
  }
}

function weightOf({ row }: Item): number {
  return Math.max(1, Number(row.routing_key) || 1);
}

/** A key has one place on both rings. So a queue belongs where the node, whose order is known, sent its keys. */
function reorder(order: readonly Item[], routes: readonly string[], wanted: readonly string[]): Item[] {
  const middles = new Map<string, number>();
  let end = 0;
  for (const binding of order) {
    end += weightOf(binding);
    middles.set(fromText(binding.row.destination), end - weightOf(binding) / 2);
  }
  const placeOf = ({ row }: Item): number => {
    const queue = fromText(row.destination);
    const places = routes.filter((_, key) => wanted[key] === queue).map((other) => middles.get(other) ?? 0);
    return places.length > 0
      ? places.reduce((sum, place) => sum + place) / places.length
      : middles.get(queue)!;
  };
  const places = new Map(order.map((binding) => [binding, placeOf(binding)]));
  return order.toSorted((a, b) => places.get(a)! - places.get(b)!);
}
