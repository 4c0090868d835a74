/** A topology, indexed as the catalog needs it. */

import { fromText, toText } from "../../amqp/text.ts";
import { settingsOf } from "../../translation/policies.ts";
import type { PolicyDefinition, Topology } from "../fleet-view.ts";
import { isOutsidersQueue } from "../layout.ts";

/** How many rows are indexed before traffic gets the event loop back. A queue counts as several. */
const SLICE_ROWS = 10_000;
const QUEUE_ROWS = 4;
const FRAGILE_TTL_MS = 300_000;

export interface QueueFacts {
  readonly type: string;
  /** Its declare named none, and it has not been read since. */
  readonly isTypeGuessed: boolean;
  /** It has a length limit, priorities or a single active consumer, which work on one node only. */
  readonly needsOneNode: boolean;
  readonly singleActive: boolean;
  readonly autoDelete: boolean;
  /** A broker forgets it with its clients, or with a restart. */
  readonly isTemporary: boolean;
  readonly hasLengthLimit: boolean;
  /** A message that a silent broker holds for a minute or two may not come back. */
  readonly losesRequeued: boolean;
  /** As an argument or a policy sets it. */
  readonly deliveryLimit: number;
  /** How long it may go unused. */
  readonly expiresMs: number;
  readonly deadLetterExchange: string | undefined;
  readonly deadLetterKey: string | undefined;
}

/** One vhost's topology, as far as placement needs it. Names are in wire form. */
export class Vhost {
  readonly queues = new Map<string, QueueFacts>();
  /** Every exchange, with what it can route to. */
  readonly exchanges = new Map<string, { queues: Set<string>; exchanges: Set<string> }>();
  /** Those that are durable, and not auto-delete. */
  readonly lastingExchanges = new Set<string>();
  hasStreams = false;
  hasOutsidersQueues = false;
  /** The users' policies, and the operator's. */
  readonly policies: PolicyDefinition[][] = [[], []];

  exchange(name: string): { queues: Set<string>; exchanges: Set<string> } {
    let exchange = this.exchanges.get(name);
    if (!exchange) this.exchanges.set(name, (exchange = { queues: new Set(), exchanges: new Set() }));
    return exchange;
  }

  /** `type` is undefined if it is not known. */
  addQueue(
    name: string,
    type: string | undefined,
    { durable, exclusive, autoDelete }: Record<"durable" | "exclusive" | "autoDelete", boolean>,
    argument: (key: string) => unknown,
  ): void {
    const named = type ?? nameIn(argument("x-queue-type"));
    // A classic queue may be a quorum queue on another node, where another policy may govern it.
    const types = named === undefined || named === "classic" ? ["classic", "quorum"] : [named];
    const policies = types.map((each) => settingsOf(this.policies, each, toText(name)));
    const governed = (key: string): unknown => policies.find((settings) => key in settings)?.[key];
    const setting = (key: string): unknown => argument(`x-${key}`) ?? governed(key);
    const singleActive = argument("x-single-active-consumer") === true;
    const hasLengthLimit = (setting("max-length") ?? setting("max-length-bytes")) !== undefined;
    const lowest = (key: string): number =>
      Math.min(...[argument(`x-${key}`), governed(key)].map(Number).filter((limit) => limit >= 0));
    const deliveryLimit = lowest("delivery-limit");
    this.hasStreams ||= named === "stream";
    this.hasOutsidersQueues ||= isOutsidersQueue(name);
    this.queues.set(name, {
      type: named ?? "classic",
      isTypeGuessed: named === undefined,
      needsOneNode: hasLengthLimit || setting("max-priority") !== undefined || singleActive,
      singleActive,
      autoDelete,
      isTemporary: !durable || exclusive || autoDelete,
      hasLengthLimit,
      losesRequeued: lowest("message-ttl") <= FRAGILE_TTL_MS || deliveryLimit === 0,
      deliveryLimit,
      expiresMs: Number(setting("expires")) || Infinity,
      deadLetterExchange: nameIn(setting("dead-letter-exchange")),
      deadLetterKey: nameIn(setting("dead-letter-routing-key")),
    });
  }

  addExchange(name: string, isLasting: boolean, argument: (key: string) => unknown): void {
    this.lastingExchanges[isLasting ? "add" : "delete"](name);
    const alternate = nameIn(
      argument("alternate-exchange") ??
        settingsOf(this.policies, "exchange", toText(name))["alternate-exchange"],
    );
    const exchange = this.exchange(name);
    if (alternate !== undefined) exchange.exchanges.add(alternate);
  }
}

function nameIn(value: unknown): string | undefined {
  return typeof value === "string" ? fromText(value) : undefined;
}

export function vhostIn(vhosts: Map<string, Vhost>, name: string): Vhost {
  let vhost = vhosts.get(name);
  if (!vhost) vhosts.set(name, (vhost = new Vhost()));
  return vhost;
}

export function* indexInSlices(topology: Topology): Generator<void, Map<string, Vhost>> {
  const vhosts = new Map<string, Vhost>();
  const vhostOf = (row: { readonly vhost: string }): Vhost => vhostIn(vhosts, fromText(row.vhost));
  // The first slice is short, since it shares its turn with the work that brought the topology.
  let rows = 0.8 * SLICE_ROWS;
  const fillsSlice = (more: number): boolean => (rows = (rows + more) % SLICE_ROWS) < more;
  [topology.policies, topology.operatorPolicies].forEach((policies, index) => {
    for (const policy of policies) vhostOf(policy).policies[index]!.push(policy);
  });
  for (const queue of topology.queues) {
    const { name, type, durable = true, exclusive = false, auto_delete: autoDelete = false } = queue;
    vhostOf(queue).addQueue(
      fromText(name),
      type,
      { durable, exclusive, autoDelete },
      (key) => queue.arguments[key],
    );
    if (fillsSlice(QUEUE_ROWS)) yield;
  }
  for (const exchange of topology.exchanges) {
    vhostOf(exchange).addExchange(
      fromText(exchange.name),
      exchange.durable !== false && !exchange.auto_delete,
      (key) => exchange.arguments[key],
    );
    if (fillsSlice(1)) yield;
  }
  for (const binding of topology.bindings) {
    const routes = vhostOf(binding).exchange(fromText(binding.source));
    (binding.destination_type === "queue" ? routes.queues : routes.exchanges).add(
      fromText(binding.destination),
    );
    if (fillsSlice(1)) yield;
  }
  return vhosts;
}
