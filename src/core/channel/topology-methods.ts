/** Declares, binds, purges and deletes: the home first, then every other node. */

import { type Method, idOf } from "../../amqp/methods.ts";
import { isSureCount, passiveDeclare } from "../../amqp/passive.ts";
import { Refusal, reason, refuse } from "../../amqp/refusal.ts";
import { dropsConditions } from "../../translation/methods.ts";
import { askAside, askHome, askNode, askOthers } from "./ask.ts";
import type { Call, Task } from "../upstream/call.ts";
import type { Channel } from "./channel.ts";
import type { Node } from "../upstream/node.ts";
import { REPLY_QUEUE, untagReplyAddress } from "../publish/reply-address.ts";

/** RabbitMQ reserves `amq.gen-`, and each node would pick another name. */
const GENERATED_PREFIX = "warren.gen-";
const COUNT_TRIES = 5;

/** RabbitMQ drops line breaks from a name that is declared, bound or deleted. */
function clean(name: string): string {
  return name.replace(/[\r\n]/g, "");
}

/** An empty name means the queue last declared on the channel, which a rebuilt lane would not know. */
export function queueNamed(channel: Channel, method: Method & { queue: string }): string {
  if (method.queue !== "") return method.queue;
  return channel.lastQueue || refuse("NOT_FOUND", "no previously declared queue", idOf(method.name));
}

export function messageCount({ reply }: Call): number {
  return reply && "messageCount" in reply ? reply.messageCount : 0;
}

function consumerCount({ reply }: Call): number {
  return reply?.name === "queue.declare-ok" ? reply.consumerCount : 0;
}

export function totalMessages(calls: readonly Call[]): number {
  return calls.reduce((sum, call) => sum + messageCount(call), 0);
}

/**
 * Applies a change everywhere, and ends once the nodes that did not take it are fenced. It is recorded in between,
 * so that a link built meanwhile gets it too. `applied` runs when the nodes have answered.
 */
function* change(
  channel: Channel,
  method: Method,
  onOthers: Method = method,
  applied?: (calls: readonly Call[]) => void,
): Task<Call[]> {
  const { hub, client } = channel;
  const wake = (): void => client.links.wake();
  const life = client.owned.lifeOf(method);
  let first: Call[] | undefined;
  let stands: boolean | undefined;
  do {
    const home = yield* askHome(channel, method);
    client.accepted(method);
    const calls = [home, ...(yield* askOthers(channel, home.lane.node, onOthers, life === "exclusive"))];
    first ??= calls;
    applied?.(calls);
    if ("passive" in method && method.passive) break;
    const takers = calls.map(({ lane }) => lane.node.name);
    if (life !== "lasting") for (const node of hub.nodes) node.hasTransients &&= takers.includes(node.name);
    stands = undefined;
    const done = (result: boolean): void => {
      stands = result;
      wake();
    };
    const made = { vhost: client.vhost, method: onOthers, life, home: home.lane.node.name, takers };
    if (hub.host.changed({ ...made, isRepeat: calls !== first }, done)) break;
    while (stands === undefined) yield;
  } while (!stands);
  yield* hub.streams.share(client.vhost, method, wake);
  return first;
}

/** Parked messages go last: their credit would otherwise draw new ones out ahead of the purge. */
function* remove(
  channel: Channel,
  method: Method & { queue: string },
  onOthers: Method = method,
): Task<number> {
  let removed = 0;
  yield* change(channel, method, onOthers, (calls) => {
    removed += totalMessages(calls) + channel.hub.queues.purgeParked(channel.client.vhost, method.queue);
  });
  return removed;
}

/** A passive declare that may fail harmlessly. A round trip on the channel's own lane keeps it in order. */
function* inspect(channel: Channel, node: Node, queue: string): Task<Call | undefined> {
  const barrier = yield* askNode(channel, node, { name: "channel.flow", active: true });
  return barrier?.reply && (yield* askAside(barrier.lane.link, passiveDeclare(queue), () => channel.wake()));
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

export function* changeExchange(
  channel: Channel,
  method: Method<"exchange.declare" | "exchange.delete" | "exchange.bind" | "exchange.unbind">,
): Task<Method> {
  const waited = { ...method, nowait: false };
  if (method.name === "exchange.declare" && method.passive) return (yield* askHome(channel, waited)).reply!;
  const onOthers = method.name === "exchange.delete" ? { ...method, nowait: false, ifUnused: false } : waited;
  return (yield* change(channel, waited, onOthers))[0]!.reply!;
}

export function* changeBinding(
  channel: Channel,
  method: Method<"queue.bind" | "queue.unbind">,
): Task<Method> {
  const queue = clean(queueNamed(channel, method));
  const routingKey = method.queue === "" && method.routingKey === "" ? queue : method.routingKey;
  const resolved = { ...method, queue, routingKey, exchange: clean(method.exchange), nowait: false };
  return (yield* change(channel, resolved))[0]!.reply!;
}

export function* declareQueue(channel: Channel, method: Method<"queue.declare">): Task<Method> {
  if (method.queue.startsWith(REPLY_QUEUE)) return yield* declareReplyQueue(channel, method);
  const { hub, client } = channel;
  const generated = clean(method.queue) === "" && !method.passive;
  const queue = generated ? GENERATED_PREFIX + hub.host.randomName() : clean(method.queue);
  let calls: Call[];
  try {
    calls = yield* change(channel, { ...method, queue, nowait: false });
  } catch (error) {
    if (!(generated && error instanceof Refusal && error.reason.replyCode === 403)) throw error;
    const text = error.reason.replyText.replace(/^\w+ - /, "");
    const hint = "server-named queues need configure, write and read permission on ^warren\\.gen-";
    throw new Refusal(reason("ACCESS_REFUSED", `${hint}: ${text}`, idOf(method.name)));
  }
  channel.lastQueue = queue;
  return {
    name: "queue.declare-ok",
    queue,
    messageCount: totalMessages(calls) + hub.queues.parked(client.vhost, queue),
    consumerCount: Math.max(
      hub.queues.consumerCount(
        client.vhost,
        queue,
        calls.map((call) => [call.lane.node, consumerCount(call)]),
      ),
      hub.elections.consumerCount(client.vhost, queue),
    ),
  };
}

/** Declaring a direct reply-to address asks whether its requester is still there. */
function* declareReplyQueue(channel: Channel, method: Method<"queue.declare">): Task<Method> {
  const { queue } = method;
  const tagged = untagReplyAddress(queue);
  let reply: Method | undefined;
  if (tagged) {
    const node = channel.hub.nodes.find(({ id }) => id === tagged.nodeId);
    reply = node && (yield* inspect(channel, node, tagged.address))?.reply;
    if (!reply)
      refuse("NOT_FOUND", `no queue '${queue}' in vhost '${channel.client.vhost}'`, idOf(method.name));
  } else {
    reply = (yield* askHome(channel, { ...method, nowait: false })).reply;
  }
  channel.lastQueue = queue;
  return { ...(reply as Method<"queue.declare-ok">), queue };
}

export function* purgeQueue(channel: Channel, method: Method<"queue.purge">): Task<Method> {
  const queue = queueNamed(channel, method);
  return {
    name: "queue.purge-ok",
    messageCount: yield* remove(channel, { ...method, queue, nowait: false }),
  };
}

export function* deleteQueue(channel: Channel, method: Method<"queue.delete">): Task<Method> {
  const resolved = { ...method, queue: clean(queueNamed(channel, method)), nowait: false };
  if (method.ifEmpty || method.ifUnused) yield* checkDeletable(channel, resolved);
  const messageCount = yield* remove(channel, resolved, { ...resolved, ifUnused: false });
  return { name: "queue.delete-ok", messageCount };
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
  let away: Node | undefined;
  for (const node of hub.nodes) {
    if (node.isDrained) continue;
    const call = yield* (isUnguarded(node) ? inspectSurely : inspect)(channel, node, method.queue);
    if (!call?.reply && !call?.refusal && !node.isNew) away ??= node;
    if (call?.reply) calls.push(call);
    else if (!call?.refusal && node.mode !== "down" && !node.isNew && isUnguarded(node)) {
      const text = `queue '${method.queue}' in vhost '${client.vhost}' cannot be checked on node ${node.name}`;
      refuse("PRECONDITION_FAILED", text, idOf(method.name));
    }
  }
  if (away && method.ifEmpty && calls.length > 0 && !client.owned.isExclusive(method.queue)) {
    const text = `queue '${method.queue}' in vhost '${client.vhost}' may not be empty: node ${away.name} is away, and may hold its messages`;
    refuse("PRECONDITION_FAILED", text, idOf(method.name));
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
