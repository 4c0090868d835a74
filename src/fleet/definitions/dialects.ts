/** Translation as sync and `warren check` use it: on the rows of the management API. Pure. */

import {
  type Arguments,
  type Dialect,
  type Held,
  type Policy,
  UNKNOWN,
  vhostOf,
} from "../../translation/dialect.ts";
import { translatePolicy, unsharedKeys, without } from "../../translation/policies.ts";
import {
  heldAs,
  meansClassic,
  restoreQueue,
  translateQueue,
  type Translation,
} from "../../translation/queues.ts";
import { defaultTypeOf, type Item, queueIn, type Row, type Snapshot, toItem } from "./definitions.ts";

const dialects = new WeakMap<Snapshot, Dialect>();

/** The same object for the same snapshot. */
export function dialectOf(snapshot: Snapshot): Dialect {
  if (!dialects.has(snapshot)) dialects.set(snapshot, buildDialect(snapshot));
  return dialects.get(snapshot)!;
}

function buildDialect(snapshot: Snapshot): Dialect {
  const { broker = UNKNOWN.broker } = snapshot;
  const vhosts = new Map(
    Array.from(snapshot.vhosts.values(), ({ row }) => [
      row.name,
      {
        defaultType: defaultTypeOf(row) ?? broker.defaultType,
        hasConverted: false,
        policies: [[], []] as Policy[][],
        queues: new Map<string, Held>(),
      },
    ]),
  );
  for (const item of [...snapshot.policies.values(), ...snapshot.parameters.values()]) {
    const policy = policyIn(item);
    if (policy) vhosts.get(item.row.vhost)?.policies[item.kind === "policies" ? 0 : 1]!.push(policy);
  }
  for (const { row } of snapshot.queues.values()) {
    const vhost = vhosts.get(row.vhost);
    if (!vhost) continue;
    const held = heldAs(queueIn(row), row.type);
    vhost.queues.set(row.name, held);
    vhost.hasConverted ||= held.type !== held.declaredType;
  }
  return { broker, vhosts };
}

/** A user's policy, or an operator's, which RabbitMQ keeps as a parameter. */
export function policyIn({ kind, row }: Item): Policy | undefined {
  if (kind === "policies") return row as unknown as Policy;
  if (kind !== "parameters" || row.component !== "operator_policy") return undefined;
  return { "apply-to": "all", priority: 0, ...(row["value"] as object) } as Policy;
}

function withDefinition({ kind, row }: Item, definition: Arguments): Row {
  return kind === "policies"
    ? { ...row, definition }
    : { ...row, value: { ...(row["value"] as object), definition } };
}

/** Whether two things that differ do so only by translation. A queue's content is its original already. */
export function differByTranslation(ours: Item, theirs: Item, home: Snapshot, node: Snapshot): boolean {
  if (ours.kind === "vhosts") return !isChosenDefault(ours.row.name, dialectOf(home), dialectOf(node));
  if (!policyIn(ours)) return false;
  const keys = unsharedKeys(dialectOf(home).broker, dialectOf(node).broker);
  const shared = (item: Item): string | undefined =>
    toItem(item.kind, withDefinition(item, without(policyIn(item)!.definition, keys)))?.content;
  return shared(ours) === shared(theirs);
}

/** Each node has its own default type, but for one that was chosen for this vhost and not for a move. */
function isChosenDefault(vhost: string, home: Dialect, node: Dialect): boolean {
  const { defaultType } = vhostOf(home, vhost);
  return (
    !meansClassic(home, vhost) &&
    defaultType !== home.broker.defaultType &&
    defaultType !== vhostOf(node, vhost).defaultType
  );
}

export function translationOf({ row }: Item, home: Snapshot, node: Snapshot): Translation {
  return translateQueue(restoreQueue(queueIn(row), row.type), dialectOf(node), dialectOf(home));
}

/** One of the home's things, as the node must be given it. */
export function translateItem(item: Item, home: Snapshot, node: Snapshot): Item {
  return { ...item, row: translateRow(item, home, node) };
}

function translateRow(item: Item, home: Snapshot, node: Snapshot): Row {
  const { kind, key, row } = item;
  const [from, to] = [dialectOf(home), dialectOf(node)];
  // Newer brokers write their own default into a vhost that names none.
  if (kind === "vhosts" && defaultTypeOf(row) === "classic" && from.broker.defaultType === "classic")
    return { ...row, default_queue_type: undefined };
  if (kind === "queues") {
    const { queue, type } = translationOf(item, home, node);
    const isImplied = type === "classic" && vhostOf(to, row.vhost).defaultType === "classic";
    return {
      ...row,
      type,
      durable: queue.durable,
      arguments: without(queue.arguments, isImplied ? ["x-queue-type"] : []),
    };
  }
  const policy = policyIn(item);
  if (!policy) return row;
  const own = node[kind].get(key);
  const definition = (own && policyIn(own)?.definition) ?? {};
  return withDefinition(item, translatePolicy(policy.definition, definition, to.broker, from.broker));
}
