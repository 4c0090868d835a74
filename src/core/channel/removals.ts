/** Purges and deletes of queues. They happen while the client waits, on every node that may hold the messages, or not at all. */

import { type Method, idOf } from "../../amqp/methods.ts";
import { isSureCount } from "../../amqp/passive.ts";
import { Refusal, refuse } from "../../amqp/refusal.ts";
import { fromText } from "../../amqp/text.ts";
import { dropsConditions } from "../../translation/methods.ts";
import type { Call, Task } from "../upstream/call.ts";
import type { Node } from "../upstream/node.ts";
import { answerTo, askHome, askOthers } from "./ask.ts";
import type { Channel } from "./channel.ts";
import {
  applyEverywhere,
  change,
  clean,
  consumerCount,
  inspect,
  queueNamed,
  totalMessages,
} from "./topology-methods.ts";

const COUNT_TRIES = 5;

type Removal = Method<"queue.purge" | "queue.delete">;

export function* purgeQueue(channel: Channel, method: Method<"queue.purge">): Task<Method> {
  const resolved = { ...method, queue: queueNamed(channel, method), nowait: false };
  const messageCount = yield* withNoCarry(channel, resolved, remove(channel, resolved, resolved));
  return { name: "queue.purge-ok", messageCount };
}

export function* deleteQueue(channel: Channel, method: Method<"queue.delete">): Task<Method> {
  const resolved = { ...method, queue: clean(queueNamed(channel, method)), nowait: false };
  function* deleting(): Task<number> {
    if (method.ifEmpty || method.ifUnused) yield* checkDeletable(channel, resolved);
    return yield* remove(channel, resolved, { ...resolved, ifUnused: false });
  }
  const messageCount = yield* method.ifEmpty ? withNoCarry(channel, resolved, deleting()) : deleting();
  return { name: "queue.delete-ok", messageCount };
}

/** What a drain has between two nodes is ready on neither, so neither a purge nor `if-empty` would see it. */
function* withNoCarry({ hub, client }: Channel, { name, queue }: Removal, work: Task<number>): Task<number> {
  let answer: { refusal: string | undefined } | undefined;
  const end = hub.host.beginPurge?.(client.vhost, queue, (refusal) => {
    answer = { refusal };
    client.links.wake();
  });
  try {
    if (end) while (!answer) yield;
    if (answer?.refusal) refuse("PRECONDITION_FAILED", fromText(answer.refusal), idOf(name));
    return yield* work;
  } finally {
    end?.();
  }
}

/** Returns how many messages went. Parked ones go last: their credit would otherwise draw new ones out first. */
function* remove(channel: Channel, method: Removal, onOthers: Removal): Task<number> {
  const { hub, client } = channel;
  const queue = hub.catalog.queue(client.vhost, method.queue);
  const mayExpire = queue !== undefined && (queue.autoDelete || queue.expiresMs < Infinity);
  let [removed, isBegun] = [0, false];
  yield* change(channel, method, onOthers, function* (life) {
    // Clients delete temporary queues as they close, and must not fail over that.
    const isNeverRefused =
      life === "exclusive" || (method.name === "queue.delete" && (life === "temporary" || mayExpire));
    const calls = yield* isNeverRefused
      ? applyEverywhere(channel, method, onOthers, life)
      : removeTogether(channel, method, onOthers, isBegun);
    // It is made again if the home has moved meanwhile.
    isBegun ||= calls.length > 0;
    if (calls.length > 0)
      removed += totalMessages(calls) + hub.queues.purgeParked(client.vhost, method.queue);
    return calls;
  });
  return removed;
}

/** Decides before it touches any node, waits for each node that it has touched, and sends none of them a second. */
function* removeTogether(
  channel: Channel,
  method: Removal,
  onOthers: Removal,
  isBegun: boolean,
): Task<Call[]> {
  const { hub, client } = channel;
  const roundTrip = { name: "channel.flow", active: true } as const;
  const { lane: home } = yield* askHome(channel, roundTrip);
  const others = (yield* askOthers(channel, home.node, roundTrip)).map(({ lane }) => lane);
  const fail = (what: string, why: string): never =>
    refuse(
      "PRECONDITION_FAILED",
      `queue '${method.queue}' in vhost '${client.vhost}' ${what}: ${fromText(why)}`,
      idOf(method.name),
    );
  const verb = method.name === "queue.purge" ? "purged" : "deleted";
  const refusal = yield* whyRefused(
    channel,
    method,
    [home, ...others].map(({ node }) => node),
  );
  if (refusal) fail(`${isBegun ? "may be only partly" : "was not"} ${verb}`, refusal);
  // Nobody waits for it any more, so others may have published what it must not take.
  if (!client.writable) return [];
  // A node that has failed since is no longer among those that were decided on.
  if (hub.home !== home.node || [home, ...others].some(({ state }) => state !== "open"))
    return yield* removeTogether(channel, method, onOthers, isBegun);

  const first = home.call(method);
  first.decisive = true;
  yield* answerTo(first);
  if (first.refusal) throw new Refusal(first.refusal);
  if (first.reply) client.accepted(method);
  const calls = first.reply
    ? others.flatMap((lane) => (lane.state === "open" ? lane.call(onOthers) : []))
    : [];
  for (const call of calls) yield* answerTo(call);
  // A queue whose broker is down is also "not found", in other words.
  const done = [first, ...calls].filter((call) => call.reply ?? call.refusal?.replyText.includes("no queue"));
  if (done.length <= others.length) {
    const takers = done.map(({ lane }) => lane.node);
    const failed = [home, ...others].flatMap(({ node }) => (takers.includes(node) ? [] : node.name));
    const why = yield* whyRefused(channel, method, takers, failed);
    if (why ?? !first.reply)
      fail(`may be only partly ${verb}`, why ?? `node ${home.node.name} did not answer`);
  }
  return done.filter(({ reply }) => reply);
}

function* whyRefused(
  channel: Channel,
  { name, queue }: Removal,
  nodes: readonly Node[],
  failed: readonly string[] = [],
): Task<string | undefined> {
  const { hub, client } = channel;
  if (!hub.host.checkRemoval) return undefined;
  let answer: { refusal: string | undefined } | undefined;
  const removal = {
    vhost: client.vhost,
    queue,
    isPurge: name === "queue.purge",
    nodes: nodes.map((node) => node.name),
    failed,
  };
  hub.host.checkRemoval(removal, (refusal) => {
    answer = { refusal };
    client.links.wake();
  });
  while (!answer) yield;
  return answer.refusal;
}

/**
 * The home checks its own copy when it deletes, unless translation has made that a quorum queue, which takes
 * no conditions. The other copies are checked first, while nothing is lost by refusing.
 */
function* checkDeletable(channel: Channel, method: Method<"queue.delete">): Task {
  const { hub, client, publisher } = channel;
  const isUnguarded = (node: Node): boolean =>
    dropsConditions(method, client.vhost, node.habits.dialect, (hub.home ?? node).habits.dialect);
  if (hub.nodes.length === 1 && !hub.nodes.some(isUnguarded)) return;
  // Until it is confirmed, a publish may not have reached its queue.
  while (publisher.pending > 0) yield;
  const calls: Call[] = [];
  for (const node of hub.nodes) {
    if (node.isDrained) continue;
    const call = yield* (isUnguarded(node) ? inspectSurely : inspect)(channel, node, method.queue);
    if (call?.reply) calls.push(call);
    else if (!call?.refusal && node.mode !== "down" && !node.isNew && isUnguarded(node)) {
      const text = `queue '${method.queue}' in vhost '${client.vhost}' cannot be checked on node ${node.name}`;
      refuse("PRECONDITION_FAILED", text, idOf(method.name));
    }
  }
  const others = calls.filter(({ lane: { node } }) => node !== hub.home || isUnguarded(node));
  const inUse = (some: Call[]): boolean => method.ifUnused && some.some((call) => consumerCount(call) > 0);
  const notEmpty = (some: Call[]): boolean =>
    method.ifEmpty && totalMessages(some) + hub.queues.parked(client.vhost, method.queue) > 0;
  if (!notEmpty(others) && (!inUse(others) || inUse(calls.filter((call) => !others.includes(call))))) return;
  const problem = notEmpty(calls) ? "not empty" : "in use";
  refuse(
    "PRECONDITION_FAILED",
    `queue '${method.queue}' in vhost '${client.vhost}' ${problem}`,
    idOf(method.name),
  );
}

/** As `inspect`, but a late count of nothing is asked for again, and in the end is no answer. */
function* inspectSurely(channel: Channel, node: Node, queue: string): Task<Call | undefined> {
  const { host } = channel.hub;
  for (let tries = 0; tries < COUNT_TRIES; tries++) {
    const askedAtMs = host.clockMs();
    const call = yield* inspect(channel, node, queue);
    if (call?.reply?.name !== "queue.declare-ok" || isSureCount(call.reply, host.clockMs() - askedAtMs))
      return call;
  }
  return undefined;
}
