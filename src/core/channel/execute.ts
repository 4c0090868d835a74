import { type Method, idOf } from "../../amqp/methods.ts";
import { type CloseReason, Refusal, reason, refuse } from "../../amqp/refusal.ts";
import { askHome } from "./ask.ts";
import type { Task } from "../upstream/call.ts";
import type { Channel } from "./channel.ts";
import { cancel, consume, recover, setQos } from "./consume-methods.ts";
import { get } from "./get.ts";
import { checkHeld } from "./held-queues.ts";
import { deleteQueue, purgeQueue } from "./removals.ts";
import { changeBinding, changeExchange, declareQueue } from "./topology-methods.ts";
import { Transaction } from "./transaction.ts";

export const SECOND_OPEN: CloseReason = reason(
  "CHANNEL_ERROR",
  "second 'channel.open' seen",
  idOf("channel.open"),
);

const REMOVALS = new Set<Method["name"]>([
  "queue.purge",
  "queue.delete",
  "queue.unbind",
  "exchange.delete",
  "exchange.unbind",
]);

/** Carries out one method of a client's channel, and answers it. A `Refusal` stands for a command that is at fault. */
export function* execute(channel: Channel, method: Method | Refusal): Task {
  const { order } = channel;
  try {
    if (method instanceof Refusal) throw method;
    if (!("deliveryTag" in method)) while (order.isHolding) yield;
    if (REMOVALS.has(method.name)) yield* order.beforeRemoval();
    if (order.refused) return;
    if (method.name === "queue.delete") channel.deferCancels();
    const reply = yield* perform(channel, method);
    channel.hub.catalog.uses.note(channel.client, method);
    if (reply && !("nowait" in method && method.nowait)) {
      while (!order.allows()) yield;
      channel.reply(reply);
    }
  } catch (error) {
    if (error instanceof Refusal) yield* order.beforeRefusal();
    throw error;
  } finally {
    channel.sendCancels();
  }
  channel.deliveries.releaseParked();
}

/** Returns the answer, unless there is none or it had to go out earlier. */
function* perform(channel: Channel, method: Method): Task<Method | undefined | void> {
  const id = idOf(method.name);
  switch (method.name) {
    case "exchange.declare":
    case "exchange.delete":
    case "exchange.bind":
    case "exchange.unbind":
      return yield* changeExchange(channel, method);
    case "queue.declare":
      yield* checkHeld(channel, method);
      return yield* declareQueue(channel, method);
    case "queue.bind":
    case "queue.unbind":
      return yield* changeBinding(channel, method);
    case "queue.purge":
      return yield* purgeQueue(channel, method);
    case "queue.delete":
      return yield* deleteQueue(channel, method);

    case "basic.qos":
      return yield* setQos(channel, method);
    // Messages taken for a client that has left would be lost under `no_ack`.
    case "basic.consume":
      return channel.writable ? yield* consume(channel, method) : undefined;
    case "basic.get":
      return channel.writable ? yield* get(channel, method) : undefined;
    case "basic.cancel":
      return yield* cancel(channel, method);
    // The answer to a node's cancel, which RabbitMQ 4.3 invites.
    case "basic.cancel-ok":
      return channel.consumers.endIfSuspended(method.consumerTag);
    case "basic.recover":
    case "basic.recover-async":
      return yield* recover(channel, method);
    case "basic.ack":
      return channel.deliveries.settle(method.deliveryTag, method.multiple, "ack", id);
    case "basic.nack":
      return channel.deliveries.settle(
        method.deliveryTag,
        method.multiple,
        method.requeue ? "requeue" : "discard",
        id,
      );
    case "basic.reject":
      return channel.deliveries.settle(
        method.deliveryTag,
        false,
        method.requeue ? "reject-requeue" : "reject-discard",
        id,
      );

    case "confirm.select":
      if (channel.transaction) refuse("PRECONDITION_FAILED", "cannot switch from tx to confirm mode", id);
      channel.publisher.confirming = true;
      return { name: "confirm.select-ok" };
    case "tx.select":
      if (channel.publisher.confirming)
        refuse("PRECONDITION_FAILED", "cannot switch from confirm to tx mode", id);
      channel.transaction ??= new Transaction(channel);
      return { name: "tx.select-ok" };
    case "tx.commit":
    case "tx.rollback":
      if (!channel.transaction) refuse("PRECONDITION_FAILED", "channel is not transactional", id);
      if (method.name === "tx.commit") return yield* channel.transaction.commit();
      channel.transaction.rollback();
      return { name: "tx.rollback-ok" };

    case "channel.flow":
    case "access.request":
      return (yield* askHome(channel, method)).reply;
    case "channel.open":
      throw new Refusal(SECOND_OPEN);
    default:
      return refuse("COMMAND_INVALID", "unimplemented method", id);
  }
}
