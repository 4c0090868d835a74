/** Translation as sync and `warren check` use it: on the rows of the management API. Pure. */

import {
  type Arguments,
  type Dialect,
  type Held,
  type Policy,
  UNKNOWN,
  vhostOf,
} from "../../translation/dialect.ts";
import { isLift } from "../../translation/delivery-limit.ts";
import {
  differingKey,
  isForClassicOnly,
  matches,
  settingsOf,
  translatePolicy,
  underOperator,
  unsharedKeys,
  without,
} from "../../translation/policies.ts";
import {
  asDeclared,
  heldAs,
  meansClassic,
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
  return { "apply-to": "all", priority: 0, ...(row["value"] as object), name: row.name } as Policy;
}

/** Each node has its own, which `liftLimits` writes. */
export function liftsLimit({ row }: Item): boolean {
  return row.component === "operator_policy" && isLift(row.name);
}

/** What governs a listed queue, as its broker says. RabbitMQ 3 names only the users' policy. */
export function policyOf(snapshot: Snapshot, row: Row): Arguments {
  if ("effective_policy_definition" in row) return { ...(row["effective_policy_definition"] as object) };
  const [users = [], operators = []] = vhostOf(dialectOf(snapshot), row.vhost).policies;
  const named = users.find(({ name }) => name === row["policy"]);
  return underOperator(named?.definition ?? {}, settingsOf([operators], row.type, row.name));
}

function withPolicy({ kind, row }: Item, changes: Partial<Policy>): Row {
  return kind === "policies"
    ? { ...row, ...changes }
    : { ...row, value: { ...(row["value"] as object), ...changes } };
}

/** Whether two things that differ do so only by translation. A queue's content is its original already. */
export function differByTranslation(ours: Item, theirs: Item, home: Snapshot, node: Snapshot): boolean {
  if (ours.kind === "vhosts") return !isChosenDefault(ours.row.name, dialectOf(home), dialectOf(node));
  if (!policyIn(ours)) return false;
  const keys = unsharedKeys(dialectOf(home).broker, dialectOf(node).broker);
  const shared = (item: Item): string | undefined =>
    toItem(item.kind, withPolicy(item, { definition: without(policyIn(item)!.definition, keys) }))?.content;
  return shared(translateItem(ours, home, node)) === shared(theirs);
}

/** The quorum queues and streams whose settings would change if the policy lost these keys. */
function sparedBy(policy: Policy, keys: readonly string[], home: Dialect, vhost: string): string[] {
  if (!isForClassicOnly(policy.definition)) return [];
  const { policies, queues } = vhostOf(home, vhost);
  const stripped = policies.map((list) =>
    list.map((each) => ({ ...each, definition: without(each.definition, keys) })),
  );
  const changes = (name: string, type: string): boolean =>
    differingKey(settingsOf(policies, type, name), settingsOf(stripped, type, name)) !== undefined;
  return [...queues].flatMap(([name, { type }]) =>
    type !== "classic" && matches(policy, name) && changes(name, type) ? [name] : [],
  );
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
  const known = { type: heldAs(queueIn(row), row.type).declaredType, policy: policyOf(home, row) };
  return translateQueue(asDeclared(queueIn(row)), dialectOf(node), dialectOf(home), known);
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
  const keys = unsharedKeys(to.broker, from.broker);
  return withPolicy(
    item,
    translatePolicy(policy, own && policyIn(own), keys, sparedBy(policy, keys, from, row.vhost)),
  );
}
