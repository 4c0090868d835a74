/** The dry run of a move to a node: by vhost, what is copied, what changes, and what stands in the way. */

import {
  FEDERATE_THROUGH_WARREN,
  federatesItself,
  type Row,
  isFeed,
  type Item,
  KINDS,
  labelOf,
  multiplies,
  itemKey,
  type Snapshot,
} from "../fleet/definitions/definitions.ts";
import { dialectOf, liftsLimit, policyIn, translateItem } from "../fleet/definitions/dialects.ts";
import type { Step } from "../fleet/definitions/plan.ts";
import { shellWord } from "../fleet/rabbit/connect.ts";
import { hasInnerOrder } from "../fleet/sync/typed-bindings.ts";
import { type Broker, isAtLeast } from "../translation/dialect.ts";
import { readPattern } from "../translation/policies.ts";
import type { Note } from "./finding.ts";
import type { Contents } from "./node.ts";
import { type Move, queueNotes } from "./queue-notes.ts";

const PROTOCOL_PLUGINS = /^rabbitmq_(web_)?(mqtt|stomp|stream)$/;
/** RabbitMQ 4.3 takes no more `#` in a topic binding's key. */
const MAX_HASHES = 2;

const PLUGINS: Readonly<Record<string, string>> = {
  "x-consistent-hash": "rabbitmq_consistent_hash_exchange",
  "x-delayed-message": "rabbitmq_delayed_message_exchange",
  "x-modulus-hash": "rabbitmq_sharding",
  "x-random": "rabbitmq_random_exchange",
  "x-recent-history": "rabbitmq_recent_history_exchange",
  "x-jms-topic": "rabbitmq_jms_topic_exchange",
};

const quote = (text: string): string => JSON.stringify(text);
const vhostOf = ({ kind, row }: Item): string | undefined => (kind === "vhosts" ? row.name : row.vhost);

/** `steps` are those of the node's joining, if it has yet to. */
export function* moveNotes(home: Contents, node: Contents, steps: readonly Step[]): Iterable<Note> {
  const move = { home, node, prepared: prepare(home.snapshot, node.snapshot, steps) };
  yield* brokerNotes(move, dialectOf(home.snapshot).broker, dialectOf(node.snapshot).broker);
  const copies = steps.filter(({ action }) => action === "copy" || action === "replace");
  for (const vhost of new Set(copies.map((step) => vhostOf(step.home!)))) {
    const own = copies.filter((step) => vhostOf(step.home!) === vhost);
    yield { level: "ok", vhost, message: `joining copies ${tally(own)}` };
  }
  yield* bypassNotes(home);
  yield* userIdNotes(move);
  const federates = [...home.snapshot.parameters.values()].some(
    ({ row }) => row.component === "federation-upstream",
  );
  if (federates && home.clusterName === node.clusterName)
    yield {
      level: "problem",
      message:
        "it has the home's cluster name, so their federation links would share one queue: run rabbitmqctl set_cluster_name on it",
    };
  for (const item of KINDS.flatMap((kind) => [...home.snapshot[kind].values()]))
    for (const note of notesOn(item, move)) yield { ...note, vhost: vhostOf(item) };
}

function* bypassNotes({ outsiders, snapshot }: Contents): Iterable<Note> {
  for (const { vhost, protocol } of outsiders) {
    const message = protocol.startsWith("AMQP 1")
      ? "it has AMQP 1.0 clients, and a carried message loses what 0-9-1 lacks, such as its subject: let consumers empty their queues, without --move"
      : "a drain waits for the clients that bypass Warren on the home: point them at Warren, or at this node when the drain names them";
    yield { level: "warning", vhost, message };
  }
  for (const feed of [...snapshot.parameters.values()].filter(isFeed)) {
    yield { ...feedNote(feed.row), vhost: feed.row.vhost, detail: labelOf(feed) };
  }
}

function feedNote(feed: Row): Note {
  if (federatesItself(feed))
    return {
      level: "problem",
      message: `an upstream that names no host cannot move: ${FEDERATE_THROUGH_WARREN}`,
    };
  if (multiplies(feed))
    return {
      level: "warning",
      message:
        "a drain starts these on this node, and their messages come twice: stop them on the old one when it says so",
    };
  if (typeof (Object(feed["value"]) as Row)["src-delete-after"] === "number")
    return {
      level: "warning",
      message: "a drain moves these, and each then counts its src-delete-after anew",
    };
  return { level: "ok", message: "these run on one node, and a drain moves them" };
}

function* userIdNotes({ home, node }: Move): Iterable<Note> {
  const users = [...home.snapshot.users.values()].map(({ row }) => row.name);
  const tags = node.snapshot.users.get(itemKey(node.login))?.row["tags"];
  if (String(tags).includes("impersonator") || users.every((name) => name === node.login || name === "guest"))
    return;
  const command = `rabbitmqctl set_user_tags ${shellWord(node.login)} administrator impersonator`;
  yield {
    level: "warning",
    message: `a message with a user_id cannot be carried to it: if clients set one, run ${command}`,
  };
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

function* brokerNotes(move: Move, home: Broker, node: Broker): Iterable<Note> {
  if (node.denied.includes("global_qos") && !home.denied.includes("global_qos"))
    yield { level: "ok", message: "it has no global qos, so Warren enforces that itself" };
  if (isAtLeast(node, 4) && !isAtLeast(home, 4)) {
    const message =
      "RabbitMQ 4 refuses a message over 16 MiB by default, where 3.x took 128 MiB: set max_message_size if you send such";
    yield { level: "warning", message };
  }
  if (isAtLeast(node, 4, 3) && !isAtLeast(home, 4, 3)) {
    const message =
      "RabbitMQ 4.3 cancels a quorum queue's consumer that times out, where its channel was closed, and never times out a classic queue's: check that your clients consume again";
    yield { level: "warning", message };
    if (move.home.outsiders.some(({ protocol }) => protocol.startsWith("AMQP 1")))
      yield {
        level: "warning",
        message:
          "RabbitMQ 4.3 refuses the AMQP 1.0 addresses of 3.x, such as /amq/queue/NAME: set deprecated_features.permit.amqp_address_v1 = true",
      };
  }
  if (
    node.defaultType === "quorum" &&
    home.defaultType !== "quorum" &&
    move.home.plugins?.includes("rabbitmq_mqtt")
  ) {
    const isUsed = move.home.outsiders.some(({ protocol }) => protocol.includes("MQTT"));
    const message =
      "with default_queue_type = quorum, RabbitMQ refuses an MQTT subscription of a clean session at QoS 1: remove that setting, and create each vhost there with rabbitmqctl add_vhost NAME --default-queue-type quorum";
    yield { level: isUsed ? "problem" : "warning", message };
  }
  if (move.home.plugins?.includes("rabbitmq_mqtt"))
    yield {
      level: "warning",
      message: "MQTT's retained messages do not move: have their publishers send them again",
    };
  for (const detail of move.home.plugins ?? []) {
    if (PROTOCOL_PLUGINS.test(detail) && move.node.plugins?.includes(detail) === false)
      yield {
        level: "warning",
        message: "it lacks protocols that the home serves: enable these plugins",
        detail,
      };
  }
}

function notesOn(item: Item, move: Move): Iterable<Note> {
  if (item.kind === "queues") return queueNotes(item, move);
  if (item.kind === "exchanges") return exchangeNotes(item, move);
  if (item.kind === "bindings") return bindingNotes(item, move);
  if (policyIn(item)) return policyNotes(item, move);
  const plugin = item.kind === "parameters" && /^(shovel|federation)/.exec(item.row.component)?.[1];
  return plugin ? pluginNotes(plugin, `${item.row.component} ${quote(item.row.name)}`, move) : [];
}

function* pluginNotes(plugin: string, detail: string, { node }: Move): Iterable<Note> {
  const message = `it lacks the ${plugin} plugin: run rabbitmq-plugins enable rabbitmq_${plugin} on it`;
  if (node.plugins?.includes(`rabbitmq_${plugin}`) === false) yield { level: "problem", message, detail };
}

function* bindingNotes(item: Item, move: Move): Iterable<Note> {
  const [{ row }, { home, prepared }] = [item, move];
  const detail = `${quote(row.routing_key)}, from ${quote(row.source)} to ${quote(row.destination)}`;
  if (hasInnerOrder(item) && !prepared.bindings.has(item.key)) {
    const message =
      "these bindings have a table among their arguments, whose order the API does not show: if it stays syncing, have a client bind them again through Warren";
    yield { level: "warning", message, detail };
  }
  if (row.source === "amq.rabbitmq.event") yield* pluginNotes("event_exchange", detail, move);
  if (row.source === "amq.rabbitmq.log")
    yield {
      level: "warning",
      message: "it cannot join with these bindings unless it has log.exchange = true",
      detail,
    };
  const type = home.snapshot.exchanges.get(itemKey(row.vhost, row.source))?.row.type;
  if (type !== "topic" && row.source !== "amq.topic") return;
  const hashes = row.routing_key.split(".").filter((word) => word === "#").length;
  if (hashes <= MAX_HASHES || !isAtLeast(dialectOf(prepared).broker, 4, 3)) return;
  const message = `it cannot join, as RabbitMQ 4.3 refuses a binding key with over ${MAX_HASHES} "#": rewrite these`;
  yield { level: "problem", message, detail };
}

function* exchangeNotes({ row }: Item, { node }: Move): Iterable<Note> {
  const detail = `exchange ${quote(row.name)}`;
  if (row.type === "x-recent-history")
    yield { level: "warning", message: "the history that these exchanges keep does not move", detail };
  if (node.exchangeTypes.includes(row.type)) return;
  const remedy = Object.hasOwn(PLUGINS, row.type)
    ? `run rabbitmq-plugins enable ${PLUGINS[row.type]} on it`
    : "enable the same plugin on it";
  const message = `it cannot join, as it lacks the exchange type ${quote(row.type)}: ${remedy}`;
  yield { level: "problem", message, detail };
}

function* policyNotes(item: Item, move: Move): Iterable<Note> {
  const { home, node } = move;
  if (liftsLimit(item)) return;
  const policy = policyIn(item)!;
  const detail = `${item.kind === "policies" ? "" : "operator "}policy ${quote(item.row.name)}`;
  const { definition, pattern } = policyIn(translateItem(item, home.snapshot, node.snapshot))!;
  if (!readPattern(policy.pattern)) {
    const message =
      "Warren cannot read these patterns, and takes them to match every queue that is new to a node: write them more simply";
    yield { level: "warning", message, detail: `${detail}: ${policy.pattern}` };
  }
  const leftOut = Object.keys(policy.definition).filter((key) => !(key in definition));
  if (leftOut.length > 0) {
    const message = "policies are copied without the keys that it has no use for";
    yield { level: "ok", message, detail: `${detail}: ${leftOut.join(", ")}` };
  }
  if (pattern !== policy.pattern) {
    const message =
      "policies leave out by name the quorum queues and streams that their mirroring kept them from";
    yield { level: "ok", message, detail: `${detail}: ${pattern}` };
  }
  if (/_|streams/.test(policy["apply-to"]) && !isAtLeast(dialectOf(node.snapshot).broker, 3, 12)) {
    const message =
      "it cannot join, as a policy for one queue type needs RabbitMQ 3.12: upgrade it, or apply the policy to queues";
    yield { level: "problem", message, detail };
  }
  if (Object.keys(definition).some((key) => key.startsWith("federation-")))
    yield* pluginNotes("federation", detail, move);
}
