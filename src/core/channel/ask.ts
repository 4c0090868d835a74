/** The ways in which a synchronous method reaches the nodes. */

import type { Method } from "../../amqp/methods.ts";
import { Refusal } from "../../amqp/refusal.ts";
import { toText } from "../../amqp/text.ts";
import type { Call, Task } from "../upstream/call.ts";
import type { Channel } from "./channel.ts";
import type { Lane } from "../upstream/lane.ts";
import { FOLLOWER_REPLY_MS } from "../limits.ts";
import type { Link } from "../upstream/link.ts";
import type { Node } from "../upstream/node.ts";

/** A method, or a way to start a call that gives undefined while the lane is not ready for it. */
export type Request = Method | ((lane: Lane) => Call | undefined);

function start(lane: Lane | undefined, request: Request): Call | undefined {
  return lane && (typeof request === "function" ? request(lane) : lane.call(request));
}

/** If an alarm keeps the answer from coming, the client is told that it is blocked. */
export function* answerTo(call: Call): Task {
  for (; !call.done; yield) call.lane.link.awaited();
}

/** Asks the home, and the next home if that one fails first. Its refusal is thrown as the client's answer. */
export function* askHome(channel: Channel, request: Request): Task<Call> {
  for (;;) {
    const { home } = channel.hub;
    const call = channel.order.allows(home) && home && start(channel.laneOn(home), request);
    if (!call) {
      const final = home && channel.client.links.gaveUpOn(home);
      if (final) throw new Refusal(final);
      yield;
      continue;
    }
    call.decisive = true;
    yield* answerTo(call);
    if (call.refusal) throw new Refusal(call.refusal);
    if (call.reply) return call;
  }
}

/** Asks one node, if it can answer. A refusal costs only the lane. */
export function* askNode(channel: Channel, node: Node, request: Request): Task<Call | undefined> {
  let lane: Lane | undefined;
  while (!channel.order.allows(node) || !(lane = channel.laneOn(node))) {
    if (!channel.laneOn(node) && !channel.client.links.isComing(node)) return undefined;
    yield;
  }
  const call = lane.link.blocked === undefined ? start(lane, request) : undefined;
  if (call) yield* answerTo(call);
  return call;
}

/**
 * Asks every node that is not down, but for the one that answered first, and returns their answers. It waits for none
 * that is drained, or whose link is not read because of an alarm, and for a slow one only if `awaitsSlow`.
 */
export function* askOthers(
  channel: Channel,
  asked: Node,
  method: Method,
  { isExclusive = false, awaitsSlow = false } = {},
): Task<Call[]> {
  const { hub, client } = channel;
  if (hub.nodes.length === 1 && hub.nodes[0] === asked) return [];
  const calls = new Map<Node, Call>();
  const isQuestion = "passive" in method && method.passive;
  const isRemoval = /delete|unbind|purge/.test(method.name);
  // A removal that ran late could undo what was made since. The fleet replays it in its place, where it can.
  const mayRunLate = !isQuestion && (!isRemoval || isExclusive);
  const isLate = (node: Node): boolean =>
    (awaitsSlow ? node.isDrained : !node.isAwaited) || client.links.usable(node)?.blocked !== undefined;
  let deadlineMs = hub.nowMs + FOLLOWER_REPLY_MS;
  for (; hub.nowMs < deadlineMs; yield) {
    // An answer that lies unread because the client is behind is not the node's fault.
    if (client.linksPaused) deadlineMs = hub.nowMs + FOLLOWER_REPLY_MS;
    let waits = false;
    for (const node of hub.nodes) {
      if (node === asked || node.mode === "down") continue;
      let call = calls.get(node);
      const sends = !isLate(node) || (mayRunLate && client.links.usable(node) !== undefined);
      if ((!call || call.lost) && sends) call = channel.laneOn(node)?.call(method);
      if (call) calls.set(node, call);
      waits ||= !call?.done && !isLate(node) && client.links.isComing(node);
    }
    if (!waits) break;
  }
  for (const [node, call] of calls) {
    // It has become the home meanwhile, and may have refused before it had caught up.
    if (call.refusal && node === hub.home) calls.set(node, yield* askHome(channel, method));
    if (call.done || !isRemoval) continue;
    node.lateRemovals++;
    call.onDone = (): number => node.lateRemovals--;
  }
  return [...calls.values()].filter((call) => call.reply);
}

/** Asks on a lane of its own, so that a refusal closes nothing else and blames no one. */
export function* askAside(link: Link, method: Method, wake: () => void): Task<Call | undefined> {
  let lane = link.openLane(0xffff, { wake });
  for (; !lane; lane = link.openLane(0xffff, { wake })) {
    if (link.stage !== "open" || !link.hasClosingLane) return undefined;
    yield;
  }
  const call = lane.call(method, () => lane.close({ wake }));
  yield* answerTo(call);
  return call;
}

export function describeRefusal(call: Call): string {
  return `it refused what the home accepted: ${toText(call.refusal!.replyText)}`;
}
