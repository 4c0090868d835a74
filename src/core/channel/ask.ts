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
function* answerTo(call: Call): Task {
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
 * Asks every node that is not down, but for the one that answered first, and returns their answers.
 * One that refuses, or cannot be reached while it is up, is sent for repair.
 */
export function* askOthers(channel: Channel, asked: Node, method: Method): Task<Call[]> {
  const { hub, client } = channel;
  if (hub.nodes.length === 1 && hub.nodes[0] === asked) return [];
  const calls = new Map<Node, Call>();
  let deadlineMs = hub.nowMs + FOLLOWER_REPLY_MS;
  for (;;) {
    // An answer that lies unread because the client is behind is not the node's fault.
    if (client.linksPaused) deadlineMs = hub.nowMs + FOLLOWER_REPLY_MS;
    const awaited: Node[] = [];
    const skipped: Node[] = [];
    for (const node of hub.nodes) {
      if (node === asked || node.mode === "down") continue;
      let call = calls.get(node);
      if (!call || call.lost) call = channel.laneOn(node)?.call(method);
      if (call) calls.set(node, call);
      if (call?.done) continue;
      // A count changes nothing, so a node that refuses this client's login has missed nothing.
      if (!call && "passive" in method && method.passive && client.links.lockoutOn(node)) continue;
      // A link under an alarm is not read. A removal that ran late could undo what was made since, so it is
      // awaited. An addition is left to repair, and a count is done without.
      if (call?.lane.link.blocked === undefined) awaited.push(node);
      else if (/delete|unbind|purge/.test(method.name)) {
        call.lane.link.awaited();
        awaited.push(node);
        deadlineMs = hub.nowMs + FOLLOWER_REPLY_MS;
      } else if (!("passive" in method && method.passive)) skipped.push(node);
    }
    if (hub.nowMs >= deadlineMs || !awaited.some((node) => client.links.isComing(node))) {
      for (const node of [...awaited, ...skipped])
        hub.disagree(node, "it missed a method that the home accepted");
      break;
    }
    yield;
  }
  for (const [node, { refusal }] of calls) {
    if (refusal && node === hub.home) throw new Refusal(refusal);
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
