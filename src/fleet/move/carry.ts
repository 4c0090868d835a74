/** Carries one queue's messages to the same queue on the home. Each is acked only after the home's confirm. */

import { reframe, replyToOffset, withMethod, withReplyTo } from "../../amqp/content.ts";
import { frameEnd, PAYLOAD_OFFSET, readShort } from "../../amqp/frames.ts";
import { EMPTY } from "../../amqp/methods.ts";
import { fromText, shortStringAt } from "../../amqp/text.ts";
import { passiveDeclare } from "../../amqp/passive.ts";
import { tagReplyAddress } from "../../core/publish/reply-address.ts";
import { messageOf } from "../../support/errors.ts";
import { MiB } from "../../support/units.ts";
import type { Endpoint } from "../host.ts";
import { ByteChannel, ChannelClosed, type Command } from "../rabbit/byte-channel.ts";
import { shellWord } from "../rabbit/connect.ts";
import { MOVE_EXCHANGE_PREFIX } from "../own.ts";
import type { QueueDepth } from "../rabbit/depths.ts";

const MAX_BATCH_MESSAGES = 256;
const MAX_BATCH_BYTES = 4 * MiB;
const PROPERTY_FLAGS_OFFSET = PAYLOAD_OFFSET + 12;
const USER_ID_FLAG = 0x0010;

export interface Move {
  readonly queue: QueueDepth;
  readonly from: Endpoint;
  readonly to: Endpoint;
  /** The id under which clients know the node that is drained. */
  readonly fromTag: string;
  /** Each ends the move at once. */
  readonly signals: readonly AbortSignal[];
  /** Asked between batches. */
  readonly wanted: () => boolean;
  readonly moved: (count: number) => void;
}

export interface Obstacle {
  readonly note: string;
  /** The home refused a message. Fetching it again and again would use up a quorum queue's delivery limit. */
  readonly final: boolean;
}

class Refused extends Error {}

/** Resolves to why the queue's messages stay, if they do. */
export async function moveQueue(move: Move): Promise<Obstacle | undefined> {
  const { queue, signals } = move;
  if (queue.exclusive) return { note: "only its own client can consume it", final: false };
  if (queue.type === "stream") return { note: "a stream cannot be moved", final: false };
  const [from, to] = [
    new ByteChannel(move.from, { purpose: "move" }),
    new ByteChannel(move.to, { purpose: "move" }),
  ];
  const abort = (): void => [from, to].forEach((channel) => channel.destroy("a node went down"));
  for (const signal of signals) signal.addEventListener("abort", abort);
  try {
    await from.open(queue.vhost);
    const { method } = await from.call(passiveDeclare(fromText(queue.name)), "queue.declare-ok");
    if (method.consumerCount > 0) return { note: "left to its consumers", final: false };
    await to.open(queue.vhost);
    await throughExchange(move, to, (exchange) => carry(move, from, to, exchange));
    return undefined;
  } catch (error) {
    const grant = /user_id property/.test(messageOf(error))
      ? `: run rabbitmqctl set_user_tags ${shellWord(move.to.node.username)} administrator impersonator on the home`
      : "";
    return { note: `not moved: ${messageOf(error)}${grant}`, final: error instanceof Refused };
  } finally {
    await Promise.all([from.close(), to.close()]);
    for (const signal of signals) signal.removeEventListener("abort", abort);
  }
}

/** A fanout exchange with one binding keeps the routing key, and routes no second copy for a CC header. */
async function throughExchange(
  { queue, from }: Move,
  to: ByteChannel,
  work: (exchange: string) => Promise<void>,
): Promise<void> {
  const exchange = MOVE_EXCHANGE_PREFIX + from.host.randomId();
  const common = { ticket: 0, exchange, nowait: false, arguments: EMPTY };
  const remove = (): Promise<unknown> =>
    to.call({ name: "exchange.delete", ...common, ifUnused: false }, "exchange.delete-ok");
  await to.call(passiveDeclare(fromText(queue.name)), "queue.declare-ok").catch((error: unknown) => {
    throw error instanceof ChannelClosed ? new Error(`the home has no such queue (${error.message})`) : error;
  });
  await to.call({ name: "confirm.select", nowait: false }, "confirm.select-ok");
  const flags = { passive: false, durable: false, autoDelete: true, internal: false };
  await to.call({ name: "exchange.declare", ...common, ...flags, type: "fanout" }, "exchange.declare-ok");
  try {
    await to.call(
      { name: "queue.bind", ...common, queue: fromText(queue.name), routingKey: "" },
      "queue.bind-ok",
    );
    await work(exchange);
  } catch (error) {
    const closed = error instanceof ChannelClosed || (error as Error).cause instanceof ChannelClosed;
    await (closed ? to.openChannel().then(remove) : remove()).catch(() => {});
    throw error;
  }
  await remove();
}

/** basic.get, because the end of a consumer would delete an auto-delete queue with what is left in it. */
async function carry(move: Move, from: ByteChannel, to: ByteChannel, exchange: string): Promise<void> {
  /** The delivery tag of each publish that awaits its confirm. */
  const unconfirmed = new Map<number, number>();
  let published = 0;
  let batchBytes = 0;

  const settle = async (): Promise<void> => {
    let refusal: string | undefined;
    while (unconfirmed.size > 0) {
      const { method } = await to
        .expect("basic.ack", "basic.nack", "basic.return")
        .catch((cause: unknown) => {
          throw cause instanceof ChannelClosed ? new Refused(cause.message, { cause }) : cause;
        });
      // A return does not say which publish it is for, so none that is still open may be acked.
      if (method.name === "basic.return") throw new Refused("the queue was deleted on the home");
      for (const [sequence, deliveryTag] of unconfirmed) {
        if (sequence !== method.deliveryTag && !(method.multiple && sequence < method.deliveryTag)) continue;
        unconfirmed.delete(sequence);
        if (method.name === "basic.nack") refusal = "the home's queue is full, or refuses publishes";
        else {
          from.send({ name: "basic.ack", deliveryTag, multiple: false });
          move.moved(1);
        }
      }
    }
    batchBytes = 0;
    if (refusal) throw new Refused(refusal);
  };

  const get = { name: "basic.get", ticket: 0, queue: fromText(move.queue.name), noAck: false } as const;
  try {
    while (move.wanted()) {
      const got = await from.call(get, "basic.get-ok", "basic.get-empty");
      if (got.method.name === "basic.get-empty") break;
      // A publish that closes the channel takes the confirms of those before it along, which would duplicate them.
      const alone = got.bytes.length > MiB || hasUserId(got.bytes);
      if (alone) await settle();
      to.write(republished(got as Command<"basic.get-ok">, exchange, move.fromTag, to.frameMax));
      unconfirmed.set(++published, got.method.deliveryTag);
      batchBytes += got.bytes.length;
      if (alone || unconfirmed.size >= MAX_BATCH_MESSAGES || batchBytes >= MAX_BATCH_BYTES) await settle();
    }
  } catch (error) {
    // Only a close of the home's channel may be taken for one further up.
    throw error instanceof ChannelClosed ? new Error(error.message) : error;
  }
  await settle();
}

function republished(
  { method, bytes }: Command<"basic.get-ok">,
  exchange: string,
  tag: string,
  frameMax: number,
): Buffer {
  const { routingKey } = method;
  const publish = {
    name: "basic.publish",
    ticket: 0,
    exchange,
    routingKey,
    mandatory: true,
    immediate: false,
  } as const;
  const message = reframe(withMethod(bytes, publish), frameMax);
  const replyTo = replyToOffset(message, 0);
  // A direct reply-to address works only on the node that the request was first published to.
  return replyTo < 0 ? message : withReplyTo(message, tagReplyAddress(shortStringAt(message, replyTo), tag));
}

function hasUserId(message: Buffer): boolean {
  return (readShort(message, frameEnd(message, 0) + PROPERTY_FLAGS_OFFSET) & USER_ID_FLAG) !== 0;
}
