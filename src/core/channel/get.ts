import { ARGUMENTS_OFFSET, frameEnd, writeLong } from "../../amqp/frames.ts";
import { GET, type Method, NO_MESSAGE, encodeMethod } from "../../amqp/methods.ts";
import { isSureCount, passiveDeclare } from "../../amqp/passive.ts";
import { Refusal } from "../../amqp/refusal.ts";
import { OPENING_WAIT_MS } from "../limits.ts";
import { findStamp, removeStamp } from "../stamps/stamp.ts";
import type { Call, Task } from "../upstream/call.ts";
import type { Lane } from "../upstream/lane.ts";
import type { Node } from "../upstream/node.ts";
import { askHome, askNode, askOthers } from "./ask.ts";
import { blaming } from "./blame.ts";
import type { Channel } from "./channel.ts";
import { Poll } from "./poll.ts";
import type { Tally } from "./tallies.ts";
import { messageCount, queueNamed } from "./topology-methods.ts";

const NO_MESSAGE_FRAME = encodeMethod(1, NO_MESSAGE);

/** The call that took a message. `shut`: the only ones lie on a node where a handover has yet to open the queue. */
type Outcome = Call | "empty" | "shut";

/** Takes a message from one node. The usual get, which the home alone can answer, starts no other task. */
export function* get(channel: Channel, method: Method<"basic.get">): Task {
  const { hub, deliveries } = channel;
  const { suspects } = deliveries;
  if (channel.poll?.method !== method)
    channel.poll = new Poll(channel, { ...method, queue: queueNamed(channel, method) });
  const { poll } = channel;
  const untilMs = hub.nowMs + OPENING_WAIT_MS;
  while (!hub.stopping) {
    let first = askHomeNow(channel, poll);
    for (; first && !first.done; yield) first.lane.link.awaited();
    if (first?.refusal) throw new Refusal(first.refusal);
    if (!first?.reply) first = yield* askFirst(channel, poll);
    const outcome = outcomeOf(channel, poll, first) ?? (yield* lookFurther(channel, poll, first));
    if (outcome === "shut" && hub.nowMs < untilMs) {
      yield* nextLook(channel, poll.method.queue);
      continue;
    }
    if (typeof outcome === "string") break;
    const { delivery } = poll;
    let message = outcome.message!;
    writeLong(message, frameEnd(message, 0) - 5, passTurn(channel, poll, outcome.lane.node));
    const stamp = findStamp(message, 0);
    const copy =
      stamp < 0
        ? undefined
        : suspects.identify(outcome.lane, poll.queueId, message, 0, ARGUMENTS_OFFSET, stamp);
    if (stamp >= 0) message = message.subarray(removeStamp(message, 0, stamp));
    if (delivery) delivery.copy = copy;
    else if (suspects.dropsUnacked(copy)) continue;
    if (delivery && !suspects.passes(copy)) {
      const detained = suspects.detain(delivery, poll.method.queue, message);
      while (!detained.outcome) yield;
      if (detained.outcome === "withheld") continue;
    }
    return deliveries.forwardGet(outcome.lane, message, delivery);
  }
  while (!channel.order.allows()) yield;
  if (channel.writable)
    channel.client.wire.message(channel.number, NO_MESSAGE_FRAME, 0, NO_MESSAGE_FRAME.length);
}

/** Waits for the queue to open, or for a tick, since older messages may yet reach the node that is read. */
function* nextLook({ hub, client }: Channel, queue: string): Task {
  const { destinations, nowMs } = hub;
  const first = destinations.firstNode(client.vhost, queue);
  while (hub.nowMs === nowMs && destinations.firstNode(client.vhost, queue) === first) yield;
}

/** Undefined if it is another node's turn, or the home cannot be asked just yet. */
function askHomeNow(channel: Channel, poll: Poll): Call | undefined {
  const { home } = channel.hub;
  const isFirst = home && (poll.tally.turn ?? home) === home && poll.isOpenOn(home);
  const lane = isFirst && channel.order.allows(home) && channel.laneOn(home);
  if (!lane) return undefined;
  const call = poll.request(lane);
  call.decisive = true;
  return call;
}

/** Asks the node whose turn it is, and then the home, whose refusal is the client's answer. */
function* askFirst(channel: Channel, poll: Poll): Task<Call> {
  const { turn } = poll.tally;
  // If the queue has gone, that node's refusal would have the publishes on its lane replayed.
  if (turn && turn !== channel.hub.home && !channel.lanes.get(turn)?.publishes.size && poll.isOpenOn(turn)) {
    const call = yield* askNode(channel, turn, poll.request);
    if (call?.message) return call;
  }
  const request = (lane: Lane): Call => {
    const { changes } = lane.node;
    if (poll.isOpenOn(lane.node)) return poll.request(lane);
    return lane.call(passiveDeclare(poll.method.queue), (call) => poll.note(call, changes));
  };
  return yield* blaming(GET, askHome(channel, request));
}

/**
 * Undefined if the other nodes must be asked for their counts, because those may have changed. Where another proxy
 * may have published there, they are always asked before the queue is called empty.
 */
function outcomeOf({ hub }: Channel, poll: Poll, first: Call): Outcome | undefined {
  const { tally } = poll;
  const nowMs = hub.host.clockMs();
  const hasMessage = poll.holdsMessage(first);
  if (!hasMessage && (first.reply !== NO_MESSAGE || !hub.host.isAlone?.())) return undefined;
  for (const node of hub.nodes) {
    const isKnown = hasMessage ? tally.isCurrent(node, nowMs) : tally.isStillEmpty(node, nowMs);
    if (!isKnown && node !== first.lane.node) return undefined;
  }
  return hasMessage ? first : "empty";
}

function* lookFurther(channel: Channel, poll: Poll, first: Call): Task<Outcome> {
  const { hub, client } = channel;
  const { tally, method } = poll;
  const asked = first.lane.node;
  const holders = yield* countOthers(channel, asked, method.queue, tally, poll.holdsMessage(first));
  let source: Call | undefined = first;
  for (const node of tally.messagesOn(asked) > 0 ? [asked, ...holders] : holders) {
    if (poll.holdsMessage(source)) break;
    if (poll.isOpenOn(node)) source = yield* askNode(channel, node, poll.request);
    // A quorum queue with a single active consumer takes no get, and is not empty for that.
    if (source?.refusal?.replyCode === 405) throw new Refusal(source.refusal);
  }
  if (source && poll.holdsMessage(source)) return source;
  const isNext = (node: Node): boolean =>
    tally.messagesOn(node) > 0 && hub.destinations.isShut(client.vhost, method.queue, node);
  if (hub.nodes.some(isNext)) return "shut";
  tally.foundNothing();
  return "empty";
}

/** Gives the turn to the next node that has messages, and returns how many there are on all. */
function passTurn({ hub, client }: Channel, { tally, method }: Poll, from: Node): number {
  const { nodes } = hub;
  const index = nodes.indexOf(from);
  let total = hub.queues.parked(client.vhost, method.queue);
  tally.foundMessage();
  for (let step = 1; step <= nodes.length; step++) {
    const node = nodes[(index + step) % nodes.length]!;
    const messages = tally.messagesOn(node);
    total += messages;
    if (messages > 0) tally.turn ??= node;
  }
  return total;
}

/** Returns the nodes that may hold messages. Asking also renews every copy's `x-expires`. */
function* countOthers(
  channel: Channel,
  asked: Node,
  queue: string,
  tally: Tally,
  hasMessage: boolean,
): Task<Node[]> {
  const { hub } = channel;
  const atMs = hub.host.clockMs();
  const others = hub.nodes.filter((node) => node !== asked).map((node) => [node, node.changes] as const);
  // A queue gives its count ahead of the messages in its mailbox, but takes a get in turn.
  const enqueuing = [...channel.lanes.values()].filter((lane) => lane.mayBeEnqueuing);
  const awaitsSlow = !hasMessage || others.some(([node]) => node.isSlow && !tally.isCurrent(node, atMs));
  const calls = yield* askOthers(channel, asked, passiveDeclare(queue), { awaitsSlow });
  const tookMs = hub.host.clockMs() - atMs;
  const holders: Node[] = [];
  for (const [node, changes] of others) {
    const call = calls.find(({ lane }) => lane.node === node);
    channel.client.links.lockoutOn(node)?.polls(queue);
    if (awaitsSlow || !node.isSlow)
      tally.note(node, { messages: call ? messageCount(call) : 0, atMs, changes });
    const isUnsure = call?.reply?.name === "queue.declare-ok" && !isSureCount(call.reply, tookMs);
    if (tally.messagesOn(node) > 0 || isUnsure || (call && enqueuing.includes(call.lane))) holders.push(node);
  }
  return holders;
}
