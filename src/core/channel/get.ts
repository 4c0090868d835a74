import { ARGUMENTS_OFFSET, frameEnd, writeLong } from "../../amqp/frames.ts";
import { type Method, idOf } from "../../amqp/methods.ts";
import { passiveDeclare } from "../../amqp/passive.ts";
import { Delivery } from "../consume/deliveries.ts";
import { OPENING_WAIT_MS } from "../limits.ts";
import { QueueId } from "../stamps/copy.ts";
import { findStamp, removeStamp } from "../stamps/stamp.ts";
import type { Call, Task } from "../upstream/call.ts";
import type { Lane } from "../upstream/lane.ts";
import type { Node } from "../upstream/node.ts";
import { askHome, askNode, askOthers } from "./ask.ts";
import { blaming } from "./blame.ts";
import type { Channel } from "./channel.ts";
import type { Tally } from "./tallies.ts";
import { messageCount, queueNamed } from "./topology-methods.ts";

const NO_MESSAGE = { name: "basic.get-empty", clusterId: "" } as const;

interface Taken {
  readonly lane: Lane;
  readonly message: Buffer;
  /** Undefined under `no_ack`. */
  readonly delivery: Delivery | undefined;
}

export function* get(channel: Channel, method: Method<"basic.get">): Task<Method | undefined> {
  const { hub, client, deliveries } = channel;
  const { suspects } = deliveries;
  const untilMs = hub.nowMs + OPENING_WAIT_MS;
  while (!hub.stopping) {
    const queue = queueNamed(channel, method);
    const taken = yield* take(channel, method, queue);
    if (taken === "shut" && hub.nowMs < untilMs) {
      yield* nextLook(channel, queue);
      continue;
    }
    if (typeof taken === "string") break;
    const { lane, delivery } = taken;
    let { message } = taken;
    const stamp = findStamp(message, 0);
    const copy =
      stamp < 0
        ? undefined
        : suspects.identify(new QueueId(client.vhost, queue), message, 0, ARGUMENTS_OFFSET, stamp);
    if (stamp >= 0) message = message.subarray(removeStamp(message, 0, stamp));
    if (delivery) delivery.copy = copy;
    else if (suspects.dropsUnacked(copy)) continue;
    if (delivery && !suspects.passes(copy)) {
      const detained = suspects.detain(delivery, message);
      while (!detained.outcome) yield;
      if (detained.outcome === "withheld") continue;
    }
    deliveries.forwardGet(lane, message, delivery);
    return undefined;
  }
  return NO_MESSAGE;
}

/** Waits for the queue to open, or for a tick, since older messages may yet reach the node that is read. */
function* nextLook({ hub, client }: Channel, queue: string): Task {
  const { destinations, nowMs } = hub;
  const first = destinations.firstNode(client.vhost, queue);
  while (hub.nowMs === nowMs && destinations.firstNode(client.vhost, queue) === first) yield;
}

/**
 * Takes a message from one node. The others are asked only for the count, when theirs may have changed. Where
 * another proxy may have published there, they are always asked before the queue is called empty. `shut` means that
 * the only messages lie on a node where a handover has yet to open the queue.
 */
function* take(channel: Channel, method: Method<"basic.get">, queue: string): Task<Taken | "empty" | "shut"> {
  const { hub, client } = channel;
  const tally = hub.tallies.of(client.vhost, queue);
  let delivery: Delivery | undefined;
  const noteOn = (node: Node): ((call: Call) => void) => {
    const { changes } = node;
    return (call) => tally.note(node, { messages: messageCount(call), atMs: hub.host.clockMs(), changes });
  };
  const request = (lane: Lane): Call => {
    const note = noteOn(lane.node);
    channel.consumers.plan.passGlobal(lane);
    return lane.call({ ...method, queue }, (call) => {
      note(call);
      // Listed at once, so that no `multiple` ack can cover it while the counts come in.
      if (call.reply?.name === "basic.get-ok" && !method.noAck)
        delivery = new Delivery(lane, call.reply.deliveryTag, undefined);
    });
  };
  // A message whose lane has gone is back in its queue, unless it was taken for good.
  const holdsMessage = (call?: Call): boolean =>
    !!call?.message && (method.noAck || call.lane.state === "open");

  const isOpen = (node: Node): boolean => !hub.isShut(client.vhost, queue, node);
  // If the queue has gone, that node's refusal would have the publishes on its lane replayed.
  const turn = tally.turn && !channel.lanes.get(tally.turn)?.publishes.size ? tally.turn : undefined;
  let source = turn && turn !== hub.home && isOpen(turn) ? yield* askNode(channel, turn, request) : undefined;
  if (!source?.message) {
    source = yield* blaming(
      idOf(method.name),
      askHome(channel, (lane) =>
        isOpen(lane.node) ? request(lane) : lane.call(passiveDeclare(queue), noteOn(lane.node)),
      ),
    );
  }
  const asked = source.lane.node;
  const nowMs = hub.host.clockMs();
  const isStillEmpty = (node: Node): boolean => node === asked || tally.isStillEmpty(node, nowMs);
  if (source.reply?.name === "basic.get-empty" && hub.nodes.every(isStillEmpty) && hub.host.isAlone?.())
    return "empty";
  if (!holdsMessage(source) || hub.nodes.some((node) => node !== asked && !tally.isCurrent(node, nowMs))) {
    const holders = yield* countOthers(channel, asked, queue, tally);
    for (const node of tally.messagesOn(asked) > 0 ? [asked, ...holders] : holders) {
      if (holdsMessage(source)) break;
      if (isOpen(node)) source = yield* askNode(channel, node, request);
    }
  }
  if (!source?.message || !holdsMessage(source)) {
    const isNext = (node: Node): boolean =>
      tally.messagesOn(node) > 0 && hub.destinations.isShut(client.vhost, queue, node);
    if (hub.nodes.some(isNext)) return "shut";
    tally.foundNothing();
    return "empty";
  }

  const { nodes } = hub;
  const from = nodes.indexOf(source.lane.node);
  let total = hub.queues.parked(client.vhost, queue);
  tally.foundMessage();
  for (let step = 1; step <= nodes.length; step++) {
    const node = nodes[(from + step) % nodes.length]!;
    const messages = tally.messagesOn(node);
    total += messages;
    if (messages > 0) tally.turn ??= node;
  }
  writeLong(source.message, frameEnd(source.message, 0) - 5, total);
  return { lane: source.lane, message: source.message, delivery };
}

/** Returns the nodes that may hold messages. Asking also renews every copy's `x-expires`. */
function* countOthers(channel: Channel, asked: Node, queue: string, tally: Tally): Task<Node[]> {
  const { hub } = channel;
  const atMs = hub.host.clockMs();
  const others = hub.nodes.filter((node) => node !== asked).map((node) => [node, node.changes] as const);
  // A queue gives its count ahead of the messages in its mailbox, but takes a get in turn.
  const enqueuing = [...channel.lanes.values()].filter((lane) => channel.order.mayBeEnqueuing(lane));
  const calls = yield* askOthers(channel, asked, passiveDeclare(queue));
  const holders: Node[] = [];
  for (const [node, changes] of others) {
    const call = calls.find(({ lane }) => lane.node === node);
    const messages = call ? messageCount(call) : 0;
    channel.client.links.lockoutOn(node)?.polls(queue);
    tally.note(node, { messages, atMs, changes });
    if (messages > 0 || (call && enqueuing.includes(call.lane))) holders.push(node);
  }
  return holders;
}
