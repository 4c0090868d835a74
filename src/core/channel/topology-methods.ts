/** Declares and bindings: the home first, then every other node. */

import { type Method, idOf } from "../../amqp/methods.ts";
import { passiveDeclare } from "../../amqp/passive.ts";
import { Refusal, reason, refuse } from "../../amqp/refusal.ts";
import { askAside, askHome, askNode, askOthers } from "./ask.ts";
import type { Call, Task } from "../upstream/call.ts";
import type { Channel } from "./channel.ts";
import type { AcceptedChange } from "../host.ts";
import type { Node } from "../upstream/node.ts";
import { GENERATED_PREFIX } from "../publish/catalog.ts";
import { REPLY_QUEUE, untagReplyAddress } from "../publish/reply-address.ts";

type Life = AcceptedChange["life"];

/** RabbitMQ drops line breaks from a name that is declared, bound or deleted. */
export function clean(name: string): string {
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

export function consumerCount({ reply }: Call): number {
  return reply?.name === "queue.declare-ok" ? reply.consumerCount : 0;
}

export function totalMessages(calls: readonly Call[]): number {
  return calls.reduce((sum, call) => sum + messageCount(call), 0);
}

/** Sends a change to the home and then to the others. It is recorded in between, so that a link built meanwhile gets it too. */
export function* applyEverywhere(
  channel: Channel,
  method: Method,
  onOthers: Method,
  life: Life,
): Task<Call[]> {
  const awaitsSlow = method.name === "queue.declare" && needsSlowCount(channel, method, life);
  const home = yield* askHome(channel, method);
  channel.client.accepted(method);
  const isExclusive = life === "exclusive";
  const calls = yield* askOthers(channel, home.lane.node, onOthers, { isExclusive, awaitsSlow });
  const { hub, client } = channel;
  for (const call of calls) {
    const { node } = call.lane;
    if (!node.isSlow || method.name !== "queue.declare") continue;
    const count = { messages: messageCount(call), atMs: hub.host.clockMs(), changes: node.changes };
    hub.tallies.of(client.vhost, method.queue).note(node, count);
  }
  return [home, ...calls];
}

/** A declare is answered with a count. One that is no mere question is spared the wait where that would add nothing. */
function needsSlowCount(
  { hub, client }: Channel,
  { queue, passive }: Method<"queue.declare">,
  life: Life,
): boolean {
  if (passive) return true;
  const mayHold = (node: Node): boolean =>
    node.isSlow && hub.tallies.of(client.vhost, queue).ofSlow(node, hub.host.clockMs()) !== 0;
  return (
    life !== "exclusive" && hub.nodes.some(mayHold) && hub.catalog.queue(client.vhost, queue) !== undefined
  );
}

/** Applies a change, and ends once the nodes that did not take it are fenced. The home's answer comes first. */
export function* change(
  channel: Channel,
  method: Method,
  onOthers: Method = method,
  apply = (life: Life): Task<Call[]> => applyEverywhere(channel, method, onOthers, life),
): Task<Call[]> {
  const { hub, client } = channel;
  const wake = (): void => client.links.wake();
  const life = client.owned.lifeOf(method);
  let first: Call[] | undefined;
  let stands: boolean | undefined;
  do {
    const calls = yield* apply(life);
    first ??= calls;
    if (calls.length === 0 || ("passive" in method && method.passive)) break;
    const takers = calls.map(({ lane }) => lane.node.name);
    if (life !== "lasting") for (const node of hub.nodes) node.hasTransients &&= takers.includes(node.name);
    stands = undefined;
    const done = (result: boolean): void => {
      stands = result;
      wake();
    };
    const made = { vhost: client.vhost, method: onOthers, life, home: takers[0]!, takers };
    if (hub.host.changed(made, done)) break;
    while (stands === undefined) yield;
  } while (!stands);
  yield* hub.streams.share(client.vhost, method, wake);
  return first;
}

/** A passive declare that may fail harmlessly. A round trip on the channel's own lane keeps it in order. */
export function* inspect(channel: Channel, node: Node, queue: string): Task<Call | undefined> {
  const barrier = yield* askNode(channel, node, { name: "channel.flow", active: true });
  return barrier?.reply && (yield* askAside(barrier.lane.link, passiveDeclare(queue), () => channel.wake()));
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
