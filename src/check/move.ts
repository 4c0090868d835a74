/** The dry run of a node's joining: by vhost, what is copied, what is translated, and what stands in the way. */

import { type Item, KINDS, labelOf, type Snapshot } from "../fleet/definitions/definitions.ts";
import { dialectOf, policyIn, translateItem, translationOf } from "../fleet/definitions/dialects.ts";
import type { Step } from "../fleet/definitions/plan.ts";
import { type Broker, isAtLeast } from "../translation/dialect.ts";
import { settingsOf } from "../translation/policies.ts";
import type { Finding, Report } from "./finding.ts";
import type { Contents } from "./node.ts";

/** A dry run is read to the end, so it lists far more than other findings do. */
const MAX_LISTED = 1000;

const PLUGINS: Readonly<Record<string, string>> = {
  "x-consistent-hash": "rabbitmq_consistent_hash_exchange",
  "x-delayed-message": "rabbitmq_delayed_message_exchange",
  "x-modulus-hash": "rabbitmq_sharding",
  "x-random": "rabbitmq_random_exchange",
  "x-recent-history": "rabbitmq_recent_history_exchange",
  "x-jms-topic": "rabbitmq_jms_topic_exchange",
};

/** Something to say of one thing. Things with the same message are listed under it. */
interface Note {
  readonly level: Finding["level"];
  readonly message: string;
  readonly detail: string;
}

interface Move {
  readonly home: Contents;
  readonly node: Contents;
  /** The node's definitions once it has the home's vhosts and policies, which sync copies before queues. */
  readonly prepared: Snapshot;
}

const quote = (text: string): string => JSON.stringify(text);

export function foreseeJoining(home: Contents, node: Contents, steps: readonly Step[], report: Report): void {
  const move = { home, node, prepared: prepare(home.snapshot, node.snapshot, steps) };
  const byVhost = new Map<string | undefined, Step[]>();
  for (const step of steps) {
    if (!step.home || step.action === "keep" || step.action === "hold") continue;
    const vhost = step.kind === "vhosts" ? step.home.row.name : (step.home.row.vhost as string | undefined);
    if (!byVhost.has(vhost)) byVhost.set(vhost, []);
    byVhost.get(vhost)!.push(step);
  }
  noteBroker(dialectOf(home.snapshot).broker, dialectOf(node.snapshot).broker, report);
  for (const [vhost, own] of byVhost) {
    const where = vhost === undefined ? "" : `vhost ${quote(vhost)}: `;
    const copies = own.filter(({ action }) => action !== "await");
    if (copies.length > 0) report.add("ok", `${where}joining copies ${tally(copies)}`);
    const notes = own.flatMap((step) => [...notesOn(step.home!, move)]);
    for (const message of new Set(notes.map((note) => note.message))) {
      const alike = notes.filter((note) => note.message === message);
      report.add(
        alike[0]!.level,
        where + message,
        alike.map(({ detail }) => detail),
        MAX_LISTED,
      );
    }
  }
}

function prepare(home: Snapshot, node: Snapshot, steps: readonly Step[]): Snapshot {
  const copied = {
    vhosts: new Map(node.vhosts),
    policies: new Map(node.policies),
    parameters: new Map(node.parameters),
  };
  for (const { kind, key, action, home: item } of steps) {
    if (action === "copy" && (kind === "vhosts" || kind === "policies" || kind === "parameters"))
      copied[kind].set(key, translateItem(item!, home, node));
  }
  return { ...node, ...copied };
}

function tally(steps: readonly Step[]): string {
  return KINDS.flatMap((kind) => {
    const count = steps.filter((step) => step.kind === kind).length;
    const plural = kind.replace("_", " ");
    if (kind === "vhosts" && count > 0) return ["the vhost"];
    return count === 0
      ? []
      : [`${count} ${count > 1 ? plural : plural.replace(/ies$/, "y").replace(/s$/, "")}`];
  }).join(", ");
}

function noteBroker(home: Broker, node: Broker, report: Report): void {
  if (node.denied.includes("global_qos") && !home.denied.includes("global_qos"))
    report.add("ok", "it has no global qos, so Warren enforces that itself");
  if (isAtLeast(node, 4) && !isAtLeast(home, 4)) {
    report.add(
      "warning",
      "RabbitMQ 4 refuses a message over 16 MiB by default, where 3.x took 128 MiB: set max_message_size if you send such",
    );
  }
}

function notesOn(item: Item, move: Move): Iterable<Note> {
  if (item.kind === "queues") return queueNotes(item, move);
  if (item.kind === "exchanges") return exchangeNotes(item, move);
  return policyIn(item) ? policyNotes(item, move) : [];
}

function* exchangeNotes({ row }: Item, { node }: Move): Iterable<Note> {
  if (node.exchangeTypes.includes(row.type)) return;
  const remedy = Object.hasOwn(PLUGINS, row.type)
    ? `run rabbitmq-plugins enable ${PLUGINS[row.type]} on it`
    : "enable the same plugin on it";
  const message = `it cannot join, as it lacks the exchange type ${quote(row.type)}: ${remedy}`;
  yield { level: "problem", message, detail: `exchange ${quote(row.name)}` };
}

function* policyNotes(item: Item, { home, node }: Move): Iterable<Note> {
  const policy = policyIn(item)!;
  const detail = `${item.kind === "policies" ? "" : "operator "}policy ${quote(item.row.name)}`;
  const { definition } = policyIn(translateItem(item, home.snapshot, node.snapshot))!;
  const leftOut = Object.keys(policy.definition).filter((key) => !(key in definition));
  if (leftOut.length > 0) {
    const message = "policies are copied without the keys that it has no use for";
    yield { level: "ok", message, detail: `${detail}: ${leftOut.join(", ")}` };
  }
  if (/_|streams/.test(policy["apply-to"]) && !isAtLeast(dialectOf(node.snapshot).broker, 3, 12)) {
    const message =
      "it cannot join, as a policy for one queue type needs RabbitMQ 3.12: upgrade it, or apply the policy to queues";
    yield { level: "problem", message, detail };
  }
  if (
    Object.keys(definition).some((key) => key.startsWith("federation-")) &&
    node.plugins?.includes("rabbitmq_federation") === false
  ) {
    const message =
      "it cannot join, as it lacks federation: run rabbitmq-plugins enable rabbitmq_federation on it";
    yield { level: "problem", message, detail };
  }
}

function* queueNotes(item: Item, { home, prepared }: Move): Iterable<Note> {
  const { row } = item;
  const detail = `queue ${quote(row.name)}`;
  if (row.name.startsWith("amq.")) {
    const message =
      "it takes no publishes while a client that bypasses Warren has a server-named queue: connect that client through Warren";
    return yield { level: "problem", message, detail: labelOf(item) };
  }
  if (row["exclusive"] === true) return;
  const { queue, type, declaredType, obstacle, leftOut } = translationOf(item, home.snapshot, prepared);
  const { broker } = dialectOf(prepared);
  const warn = (message: string, more = ""): Note => ({ level: "warning", message, detail: detail + more });
  const settings = (snapshot: Snapshot, as: string): Readonly<Record<string, unknown>> =>
    settingsOf(dialectOf(snapshot).vhosts.get(row.vhost)?.policies ?? [], as, row.name);

  if (type !== declaredType) {
    const hasLimit = "delivery-limit" in settings(prepared, type);
    const changes = [
      hasLimit ? "their policy's delivery-limit begins to drop messages" : "they get no delivery limit",
      ...(hasLimit ? [] : ["a requeued message goes to the back"]),
      "every message is written to disk",
      ...(isAtLeast(broker, 4) ? ["a message of high priority overtakes others"] : []),
    ];
    yield warn(
      `classic queues become quorum queues (${changes.join("; ")}): to keep one classic, first make it so on this node`,
    );
    if (home.exclusivelyConsumed.has(item.key))
      yield warn(
        "a quorum queue does not keep others from an exclusive consumer's queue: first make these classic on this node",
      );
  }
  const isMirrored =
    "ha-mode" in settings(home.snapshot, row.type) && !("ha-mode" in settings(prepared, type));
  const because = obstacle === undefined ? "" : `: ${obstacle}`;
  if (type === "classic" && isMirrored)
    yield warn(
      "queues stay classic and are no longer mirrored: each is away while its broker is down",
      because,
    );
  else if (obstacle) yield { level: "ok", message: "queues stay classic", detail: detail + because };
  if (queue.durable && row["durable"] === false)
    yield warn(
      "it permits no transient queues, so these become durable: they outlast a restart of the broker",
    );
  if (leftOut.length > 0)
    yield {
      level: "ok",
      message: "arguments that it would refuse are left out",
      detail: `${detail}: ${leftOut.join(", ")}`,
    };
  if (row.type === "quorum" && isAtLeast(broker, 4) && !isAtLeast(dialectOf(home.snapshot).broker, 4)) {
    if (!("x-delivery-limit" in queue.arguments) && !("delivery-limit" in settings(prepared, type)))
      yield warn(
        "RabbitMQ 4 drops a message of these quorum queues after 20 deliveries: set delivery-limit in a policy",
      );
  }
}
