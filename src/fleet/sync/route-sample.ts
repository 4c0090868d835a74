/**
 * Finds where an exchange routes keys, with no message reaching a queue. RabbitMQ routes and traces a publish at once,
 * also in a transaction, and this one is rolled back. Tracing is on in the vhost for just that long.
 */

import { findHeader } from "../../amqp/content.ts";
import { BODY_FRAME, frame, HEADER_FRAME } from "../../amqp/frames.ts";
import { EMPTY, encodeMethod } from "../../amqp/methods.ts";
import { passiveExchange } from "../../amqp/passive.ts";
import { encodeTable, stringField } from "../../amqp/tables.ts";
import { fromText } from "../../amqp/text.ts";
import { UserError } from "../../support/errors.ts";
import { defaultTypeOf, type Row } from "../definitions/definitions.ts";
import { exchangeDelete } from "../definitions/methods.ts";
import { LOCK_QUEUE, MOVE_EXCHANGE_PREFIX } from "../own.ts";
import { type ByteChannel, CHANNEL } from "../rabbit/byte-channel.ts";
import { Management, path } from "../rabbit/management.ts";
import type { Contact } from "../record/member.ts";
import { withLock } from "./lock.ts";

/** Headers, correlation id, message id and timestamp: all that an exchange can be set to hash. */
const PROPERTY_FLAGS = 0x2000 | 0x0400 | 0x0080 | 0x0040;
/** A field's type and length, before a string in an array. */
const STRING_START_BYTES = 5;

/** While this exchange is there, it was Warren that turned tracing on. A restart of the broker ends both. */
const TRACING_MARK = `${MOVE_EXCHANGE_PREFIX}tracing`;
/** Tracing is on for one broker only. Behind a balanced address, it takes luck to reach that one with a connection. */
const MAX_CONNECTIONS = 40;

/** Resolves to the queue of each key from 0 up, in wire form. */
export async function sampleRoutes(contact: Contact, exchange: Row, count: number): Promise<string[]> {
  const { host, member } = contact;
  // Its requests follow each other over one connection, and so reach one broker.
  const management = new Management(host, member.config, member.probe.index);
  const brokerOf = async (apiPath: string): Promise<string | undefined> =>
    (await management.get<{ node: string }>(`${apiPath}?disable_stats=true&columns=node`))?.node;
  try {
    for (let tries = 0; tries < MAX_CONNECTIONS; tries++) {
      const routes = await withLock(contact, exchange.vhost, async (channel) =>
        (await brokerOf("/overview")) === (await brokerOf(path`/queues/${exchange.vhost}/${LOCK_QUEUE}`))
          ? trace(channel, management, exchange, count)
          : undefined,
      );
      if (routes) return routes;
    }
  } finally {
    management.close();
  }
  throw new UserError(
    "a hash ring cannot be checked, as its AMQP and management addresses lead to different brokers",
  );
}

async function trace(
  channel: ByteChannel,
  management: Management,
  exchange: Row,
  count: number,
): Promise<string[]> {
  const { vhost } = exchange;
  const row = await management.get<Row>(path`/vhosts/${vhost}`);
  const wasLeftOn = (await management.get(path`/exchanges/${vhost}/${TRACING_MARK}`)) !== undefined;
  const switchesIt = row?.["tracing"] === false || wasLeftOn;
  const entrance = switchesIt ? TRACING_MARK : `${MOVE_EXCHANGE_PREFIX}sample`;
  // What a PUT leaves out is cleared.
  const kept = row && {
    description: row["description"],
    tags: (row["tags"] as string[] | undefined)?.join() ?? "",
    default_queue_type: defaultTypeOf(row),
  };
  const setTracing = async (tracing: boolean): Promise<unknown> =>
    switchesIt && management.call("PUT", path`/vhosts/${vhost}`, { body: { ...kept, tracing } });
  const removeEntrance = (): Promise<unknown> => channel.call(exchangeDelete(entrance), "exchange.delete-ok");
  if (wasLeftOn) await setTracing(false);
  await removeEntrance();
  await listen(channel, entrance, exchange);
  try {
    await setTracing(true);
    return await route(channel, entrance, exchange, count);
  } finally {
    await setTracing(false);
    await removeEntrance();
  }
}

/** The samples go in by an exchange of their own, so that only their traces are heard. */
async function listen(channel: ByteChannel, exchange: string, { name }: Row): Promise<void> {
  const common = { ticket: 0, nowait: false, arguments: EMPTY };
  await channel.call(
    { ...passiveExchange(exchange), passive: false, type: "fanout", autoDelete: true },
    "exchange.declare-ok",
  );
  await channel.call(
    { name: "exchange.bind", ...common, source: exchange, destination: fromText(name), routingKey: "" },
    "exchange.bind-ok",
  );
  const traces = { queue: LOCK_QUEUE, exchange: "amq.rabbitmq.trace", routingKey: `publish.${exchange}` };
  await channel.call({ name: "queue.bind", ...common, ...traces }, "queue.bind-ok");
  const flags = { consumerTag: "", noLocal: false, noAck: true, exclusive: false };
  await channel.call({ name: "basic.consume", ...common, ...flags, queue: LOCK_QUEUE }, "basic.consume-ok");
  await channel.call({ name: "tx.select" }, "tx.select-ok");
}

async function route(
  channel: ByteChannel,
  entrance: string,
  exchange: Row,
  count: number,
): Promise<string[]> {
  const header = exchange.arguments["hash-header"];
  for (let key = 0; key < count; key++)
    channel.write(sample(entrance, key, typeof header === "string" ? fromText(header) : "key"));
  const routes: string[] = [];
  while (routes.length < count) {
    const { bytes } = await channel.expect("basic.deliver");
    routes.push(findHeader(bytes, 0, "routed_queues")?.value.toString("latin1", STRING_START_BYTES) ?? "");
  }
  await channel.call({ name: "tx.rollback" }, "tx.rollback-ok");
  return routes;
}

function sample(exchange: string, key: number, header: string): Buffer {
  const routingKey = String(key);
  const text = Buffer.from(String.fromCharCode(routingKey.length) + routingKey, "latin1");
  const headers = encodeTable([[header, stringField(routingKey)]]);
  const [start, timestamp] = [Buffer.alloc(18), Buffer.alloc(8)];
  start.writeUInt16BE(60);
  start.writeUInt32BE(text.length, 8);
  start.writeUInt16BE(PROPERTY_FLAGS, 12);
  start.writeUInt32BE(headers.length, 14);
  timestamp.writeUInt32BE(key, 4);
  return Buffer.concat([
    encodeMethod(CHANNEL, {
      name: "basic.publish",
      ticket: 0,
      exchange,
      routingKey,
      mandatory: false,
      immediate: false,
    }),
    frame(HEADER_FRAME, CHANNEL, Buffer.concat([start, headers, text, text, timestamp])),
    frame(BODY_FRAME, CHANNEL, text),
  ]);
}
