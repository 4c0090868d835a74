/** qos, consume, cancel and recover. */

import { type Method, idOf } from "../../amqp/methods.ts";
import { refuse } from "../../amqp/refusal.ts";
import { findField } from "../../amqp/tables.ts";
import { askHome } from "./ask.ts";
import type { Task } from "../upstream/call.ts";
import type { Channel } from "./channel.ts";
import { Consumer } from "../consume/consumer.ts";
import { REPLY_QUEUE } from "../publish/reply-address.ts";
import { queueNamed } from "./topology-methods.ts";

export function* setQos(channel: Channel, method: Method<"basic.qos">): Task<Method> {
  const { deliveries } = channel;
  yield* askHome(channel, (lane) => {
    lane.noteQos(method.prefetchCount, method.global);
    return lane.call(method);
  });
  deliveries.globalPrefetch = method.global ? method.prefetchCount : 0;
  if (!method.global) deliveries.prefetch = method.prefetchCount;
  // A per-consumer limit reaches the other lanes with each consumer.
  for (const lane of channel.lanes.values()) lane.setGlobalQos(deliveries.globalPrefetch);
  return { name: "basic.qos-ok" };
}

export function* consume(channel: Channel, method: Method<"basic.consume">): Task {
  const { hub, client, consumers } = channel;
  const queue = queueNamed(channel, method);
  const consumerTag = method.consumerTag || `amq.ctag-${hub.host.randomName()}`;
  if (consumers.byTag.has(consumerTag)) {
    // A second consumer of direct replies has an error of its own.
    if (queue === REPLY_QUEUE && consumers.byTag.get(consumerTag)!.takesReplies)
      yield* askHome(channel, { ...method, nowait: false });
    refuse("NOT_ALLOWED", `attempt to reuse consumer tag '${consumerTag}'`, idOf(method.name));
  }
  const isStream =
    hub.catalog.queue(client.vhost, queue)?.type === "stream" ||
    findField(method.arguments, "x-stream-offset");
  if (isStream && hub.nodes.length > 1) {
    const text = `cannot consume stream '${queue}' across several nodes, whose offsets differ: connect to one node`;
    refuse("PRECONDITION_FAILED", text, idOf(method.name));
  }
  // With every lane there first, the others get it as the client hears of it. A copy of an auto-delete queue
  // would otherwise be deleted under it by an earlier consumer's cancel, or outlive its own.
  while (hub.nodes.filter((node) => !channel.laneOn(node) && client.links.isComing(node)).length > 0) yield;
  const consumer = new Consumer(channel, { ...method, queue, consumerTag, nowait: false });
  yield* askHome(channel, (lane) =>
    consumers.on(lane).has(consumerTag) ? undefined : consumers.attach(lane, consumer),
  );
  // The home's deliveries come right behind its answer, so the client cannot wait for the other nodes.
  if (!method.nowait) channel.reply({ name: "basic.consume-ok", consumerTag });
  consumers.add(consumer);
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
  for (const [, delivery] of deliveries.unacked.takeAll()) deliveries.finish(delivery, "requeue");
  return method.name === "basic.recover" ? { name: "basic.recover-ok" } : undefined;
}
