/**
 * A queue that a node already has keeps its form, even where a new one would get another. What a node has is read
 * only now and then, so the node is asked before a declare relies on it.
 */

import type { Method } from "../../amqp/methods.ts";
import { passiveDeclare } from "../../amqp/passive.ts";
import { toText } from "../../amqp/text.ts";
import { followsHeld } from "../../translation/methods.ts";
import type { Task } from "../upstream/call.ts";
import { askAside } from "./ask.ts";
import type { Channel } from "./channel.ts";

/** It was made again in another form. */
const REMADE = /inequivalent arg '(x-queue-type'|x-delivery-limit'.*received (the value )?'-1')/;

export function* checkHeld(channel: Channel, method: Method<"queue.declare">): Task {
  const { hub, client } = channel;
  const wake = (): void => channel.wake();
  for (const node of method.passive ? [] : hub.nodes) {
    if (!followsHeld(method, client.vhost, node.habits.dialect, (hub.home ?? node).habits.dialect)) continue;
    // A node that cannot be asked is taken to be like the home.
    const link = [node, hub.home]
      .map((each) => (each?.isAwaited ? client.links.usable(each) : undefined))
      .find((each) => each && each.blocked === undefined);
    if (!link) continue;
    const found = yield* askAside(link, passiveDeclare(method.queue), wake);
    const refusal = found?.reply ? (yield* askAside(link, method, wake))?.refusal : found?.refusal;
    if (refusal?.replyCode === 404 || REMADE.test(refusal?.replyText ?? ""))
      node.habits.forget(toText(client.vhost), toText(method.queue));
  }
}
