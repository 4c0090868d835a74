/** qos, consume, cancel and recover. */

import { type Method, idOf } from "../../amqp/methods.ts";
import { passiveDeclare } from "../../amqp/passive.ts";
import { Refusal, refuse } from "../../amqp/refusal.ts";
import type { Node } from "../upstream/node.ts";
import { askHome } from "./ask.ts";
import type { Task } from "../upstream/call.ts";
import { blaming } from "./blame.ts";
import type { Channel } from "./channel.ts";
import { Consumer } from "../consume/consumer.ts";
import { REPLY_QUEUE } from "../publish/reply-address.ts";
import { checkOwnUse, checkUse } from "./exclusive-use.ts";
import { queueNamed } from "./topology-methods.ts";

export function* setQos(channel: Channel, method: Method<"basic.qos">): Task {
  const { deliveries, consumers } = channel;
  yield* askHome(channel, (lane) => {
    const global = method.global && !consumers.plan.ownsGlobal;
    lane.noteQos(method.prefetchCount, global);
    return lane.call({ ...method, global });
  });
  // The old limits hold until the client has its answer, or what the new ones let through would overtake that.
  while (!channel.order.allows()) yield;
  channel.reply({ name: "basic.qos-ok" });
  deliveries.globalPrefetch = method.global ? method.prefetchCount : 0;
  if (!method.global) deliveries.prefetch = method.prefetchCount;
  consumers.plan.isStale = true;
  consumers.reconcile();
}

export function* consume(channel: Channel, method: Method<"basic.consume">): Task {
  const { hub, client, consumers } = channel;
  const queue = queueNamed(channel, method);
  const consumerTag = method.consumerTag || `amq.ctag-${hub.host.randomName()}`;
  consumers.endIfSuspended(consumerTag);
  if (consumers.byTag.has(consumerTag)) {
    // A second consumer of direct replies has an error of its own.
    if (queue === REPLY_QUEUE && consumers.byTag.get(consumerTag)!.takesReplies)
      yield* askHome(channel, { ...method, nowait: false });
    refuse("NOT_ALLOWED", `attempt to reuse consumer tag '${consumerTag}'`, idOf(method.name));
  }
  // With every lane there first, the others get it as the client hears of it. A copy of an auto-delete queue
  // would otherwise be deleted under it by an earlier consumer's cancel, or outlive its own.
  const isAutoDelete = hub.catalog.queue(client.vhost, queue)?.autoDelete === true;
  const isComing = (node: Node): boolean =>
    (isAutoDelete ? !node.isDrained : node.isAwaited) && !channel.laneOn(node) && client.links.isComing(node);
  while (hub.nodes.filter(isComing).length > 0) yield;
  const resolved = { ...method, queue, consumerTag, nowait: false };
  yield* checkUse(channel, resolved);
  const consumer = new Consumer(channel, resolved);
  consumers.begin(consumer);
  yield* takeFirstSeat(channel, consumer);
  checkOwnUse(channel, resolved);
  // That node's deliveries come right behind its answer, so the client cannot wait for the others.
  if (!method.nowait) channel.reply({ name: "basic.consume-ok", consumerTag });
  consumers.add(consumer);
}

/** Has one node accept the consumer: the home, unless the consumer is to stay off it. */
function* takeFirstSeat(channel: Channel, consumer: Consumer): Task {
  const { hub, client, consumers, order } = channel;
  for (; ; yield) {
    const { home } = hub;
    const final = home && client.links.gaveUpOn(home);
    if (final) throw new Refusal(final);
    if (!home || !channel.laneOn(home) || consumer.role === "undecided") continue;
    consumers.plan.update();
    const place = consumers.plan.firstPlace(consumer, home);
    if (!place) return yield* checkQueue(channel, consumer);
    const call = order.allows(place.node) && consumers.seat(place, channel.lanes.get(place.node)!);
    if (!call) continue;
    call.decisive = true;
    for (; !call.done; yield) call.lane.link.awaited();
    if (call.refusal) throw new Refusal(call.refusal);
    if (call.reply) return;
    channel.wake();
  }
}

/** For a consumer that begins with no seat. Whatever else a node may have against it closes the channel later. */
function* checkQueue(channel: Channel, { queue, method }: Consumer): Task {
  yield* blaming(idOf(method.name), askHome(channel, passiveDeclare(queue)));
}

export function* cancel(channel: Channel, method: Method<"basic.cancel">): Task<Method> {
  const { consumers } = channel;
  const { consumerTag } = method;
  const consumer = consumers.byTag.get(consumerTag);
  if (consumer) {
    consumers.stop(consumer);
    while (consumers.mayStillDeliver(consumer)) yield;
    consumers.end(consumer);
  }
  return { name: "basic.cancel-ok", consumerTag };
}

export function* recover(
  channel: Channel,
  method: Method<"basic.recover" | "basic.recover-async">,
): Task<Method | undefined> {
  const { deliveries } = channel;
  // RabbitMQ has no recovery without requeueing, and says so in its own words.
  if (!method.requeue) yield* askHome(channel, method);
  // The answer comes before the redeliveries.
  while (!channel.order.allows()) yield;
  for (const [, delivery] of deliveries.unacked.takeAll()) deliveries.finish(delivery, "requeue");
  return method.name === "basic.recover" ? { name: "basic.recover-ok" } : undefined;
}
