/** A quorum queue ignores a consumer's `exclusive`, so on a translated one Warren refuses as the classic did. */

import { type Method, idOf } from "../../amqp/methods.ts";
import { passiveDeclare } from "../../amqp/passive.ts";
import { refuse } from "../../amqp/refusal.ts";
import { toText } from "../../amqp/text.ts";
import { mayBeConverted } from "../../translation/queues.ts";
import type { Task } from "../upstream/call.ts";
import type { Node } from "../upstream/node.ts";
import { askAside } from "./ask.ts";
import type { Channel } from "./channel.ts";

type Consume = Method<"basic.consume">;

function isTranslated({ hub, client: { vhost } }: Channel, queue: string): boolean {
  const converts = (node: Node): boolean =>
    mayBeConverted(toText(vhost), toText(queue), node.habits.dialect, (hub.home ?? node).habits.dialect);
  return hub.catalog.mayBeQuorum(vhost, queue) && hub.nodes.some(converts);
}

function refuseUse({ client }: Channel, { name, queue }: Consume): never {
  return refuse("ACCESS_REFUSED", `queue '${queue}' in vhost '${client.vhost}' in exclusive use`, idOf(name));
}

/** Against this proxy's consumers. It is asked again once a node has answered, as another may have begun since. */
export function checkOwnUse(channel: Channel, method: Consume): void {
  if (!isTranslated(channel, method.queue)) return;
  const others = channel.hub.queues.consumersOf(channel.client.vhost, method.queue);
  if (others.some((other) => other.state === "active" && (method.exclusive || other.method.exclusive)))
    refuseUse(channel, method);
}

/** Against other proxies' consumers too, of which the nodes give only a count. */
export function* checkUse(channel: Channel, method: Consume): Task {
  checkOwnUse(channel, method);
  if (!method.exclusive || !isTranslated(channel, method.queue)) return;
  for (const { link } of channel.lanes.values()) {
    if (link.blocked !== undefined || link.node.isNew) continue;
    const reply = (yield* askAside(link, passiveDeclare(method.queue), () => channel.wake()))?.reply;
    if (reply?.name === "queue.declare-ok" && reply.consumerCount > 0) refuseUse(channel, method);
  }
}
