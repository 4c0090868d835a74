/**
 * Each feature is set up once, and checked with all nodes up, with the home dead, and with it back.
 * A check may leave work under way for the next to finish.
 */

import { createServer } from "node:net";
import { setTimeout as sleep } from "node:timers/promises";
import { expect } from "vitest";
import { parseConfig } from "../../../src/config/config.ts";
import { admit } from "../../../src/proxy/listener.ts";
import { startProxy } from "../../../src/proxy/proxy.ts";
import { listen } from "../../../src/support/listen.ts";
import { createLog } from "../../../src/support/log.ts";
import { nodeEntry, onCleanup, reservePort, until } from "../../support/index.ts";
import type { PublishOptions, RawChannel } from "../../support/raw-client.ts";
import {
  addUser,
  connect,
  declare,
  declareFanout,
  depths,
  directly,
  drain,
  fresh,
  inspect,
  nodes,
  onEveryNode,
  open,
  range,
  receives,
  roundTrip,
  running,
  sum,
  untilConsumers,
} from "../fleet.ts";

export type Phase = "before" | "down" | "back";
type Feature = (channel: RawChannel) => Promise<(phase: Phase) => Promise<unknown>>;

const REPLY_TO = "amq.rabbitmq.reply-to";
const KEYS = 40;

/** Publishes fresh bodies under enough keys to reach every node that is up. */
export function scatter(channel: RawChannel, routingKey: string, options: PublishOptions = {}) {
  return range(KEYS).map((key) => {
    const body = fresh("message");
    channel.publish(routingKey, body, { ...options, headers: { "x-warren-key": key } });
    return body;
  });
}

async function expectGoneEverywhere(queue: string) {
  for (const node of running()) {
    const refusal = () =>
      directly(node, (direct) => inspect(direct, queue)).catch((error) => error.replyCode);
    await expect.poll(refusal).toBe(404);
  }
}

async function confirming(channel: RawChannel) {
  await channel.call("confirm.select");
  return channel;
}

export const FEATURES: Record<string, Feature> = {
  async "a server-named exclusive queue"(channel) {
    const { queue } = await channel.call("queue.declare", { exclusive: true });
    expect(queue).toMatch(/^warren\.gen-/);
    const exchange = await declareFanout(channel, "plain", queue);
    await drain(channel, "");
    return async (phase) => {
      await receives(channel, scatter(await open(), "", { exchange }));
      await expect(drain(await open(), queue)).rejects.toThrow(/405/);
      if (phase !== "back") return;
      await channel.client.close();
      await expectGoneEverywhere(queue);
    };
  },

  async "an auto-delete queue behind an auto-delete exchange"(channel) {
    const queue = await declare(channel, "plain", { durable: false, autoDelete: true });
    const exchange = fresh("plain");
    await channel.call("exchange.declare", { exchange, type: "fanout", autoDelete: true });
    await channel.call("queue.bind", { queue, exchange });
    const consumerTag = await drain(channel, queue);
    return async (phase) => {
      await receives(channel, scatter(channel, "", { exchange }));
      if (phase !== "back") return;
      await channel.call("basic.cancel", { consumerTag });
      await expectGoneEverywhere(queue);
      await expect((await open()).call("exchange.declare", { exchange, passive: true })).rejects.toThrow(
        /404/,
      );
    };
  },

  async "an expiring queue"(channel) {
    const queue = await declare(channel, "plain", { durable: false, arguments: { "x-expires": 3000 } });
    const consumerTag = await drain(channel, queue);
    return async (phase) => {
      await receives(channel, scatter(channel, queue));
      if (phase !== "back") return;
      await channel.call("basic.cancel", { consumerTag });
      // A passive declare would renew it.
      for (const node of nodes) {
        const listed = () => node.api("GET", "/queues?disable_stats=true&columns=name");
        await expect.poll(listed, { interval: 250 }).not.toContainEqual({ name: queue });
      }
    };
  },

  async "direct reply-to"(channel) {
    const server = await open();
    const queue = await declare(server, "plain");
    server.onDelivery = ({ replyTo, text }) => server.publish(replyTo!, `re: ${text}`);
    await server.call("basic.consume", { queue, noAck: true });
    await channel.call("basic.consume", { queue: REPLY_TO, noAck: true });
    return async () => {
      const replies = scatter(channel, queue, { replyTo: REPLY_TO }).map((body) => `re: ${body}`);
      await receives(channel, replies);
      expect(await inspect(server, server.deliveries.at(-1)!.replyTo!)).toMatchObject({ consumerCount: 1 });
      // The first requests came through every node, also the one that dies.
      for (const { replyTo } of server.deliveries.slice(0, KEYS)) server.publish(replyTo!, "late");
      await server.confirmed();
    };
  },

  async tx(channel) {
    const reader = await open();
    const queue = await declare(reader, "plain");
    await channel.call("tx.select");
    let uncommitted = scatter(channel, queue);
    return async () => {
      expect(sum(await depths(queue))).toBe(0);
      await channel.call("tx.commit");
      expect(sum(await depths(queue))).toBe(KEYS);
      scatter(channel, queue);
      await channel.call("tx.rollback");
      await channel.call("tx.commit");
      const got: string[] = [];
      for (const _ of range(KEYS)) got.push((await reader.call("basic.get", { queue, noAck: true })).text);
      expect(got.sort()).toEqual(uncommitted.sort());
      uncommitted = scatter(channel, queue);
    };
  },

  async "global qos with live changes"(channel) {
    const publisher = await open();
    const queue = await declare(publisher, "plain");
    await channel.call("basic.qos", { prefetchCount: 2, global: true });
    for (const _ of range(2)) await channel.call("basic.consume", { queue });
    const expectUnacked = async (count: number) => {
      await channel.delivered(count);
      await inspect(channel, queue);
      expect(channel.deliveries).toHaveLength(count);
    };
    return async () => {
      scatter(publisher, queue);
      await publisher.confirmed();
      await expectUnacked(2);
      await channel.call("basic.qos", { prefetchCount: 7, global: true });
      await expectUnacked(7);
      await channel.call("basic.qos", { prefetchCount: 2, global: true });
      channel.ack(channel.deliveries.splice(0, 7).at(-1)!, true);
      await expectUnacked(2);
    };
  },

  async recover(channel) {
    const queue = await declare(channel, "plain");
    await channel.call("basic.consume", { queue });
    return async () => {
      const bodies = scatter(channel, queue);
      await receives(channel, bodies);
      channel.deliveries.length = 0;
      await channel.call("basic.recover", { requeue: true });
      await receives(channel, bodies);
      expect(channel.deliveries.filter(({ redelivered }) => !redelivered)).toEqual([]);
    };
  },

  async nowait(channel) {
    const routes: string[] = [];
    return async () => {
      const [queue, exchange] = [fresh("plain"), fresh("plain")];
      channel.send("exchange.declare", { exchange, type: "fanout", nowait: true });
      channel.send("queue.declare", { queue, nowait: true });
      channel.send("queue.bind", { queue, exchange, nowait: true });
      channel.send("basic.consume", { queue, consumerTag: queue, noAck: true, nowait: true });
      routes.push(exchange);
      for (const each of routes) await receives(channel, scatter(channel, "", { exchange: each }));
    };
  },

  async "exchange-to-exchange bindings"(channel) {
    const queue = await declare(channel, "plain");
    const destination = await declareFanout(channel, "plain", queue);
    await drain(await confirming(channel), queue);
    const bound: string[] = [];
    const unbound: string[] = [];
    return async () => {
      for (const list of [bound, unbound]) {
        list.push(await declareFanout(channel, "plain"));
        await channel.call("exchange.bind", { source: list.at(-1), destination });
      }
      for (const exchange of bound) await receives(channel, scatter(channel, "", { exchange }));
      // Those unbound while a node was away must be unbound there too.
      if (unbound.length > 1) await channel.call("exchange.unbind", { source: unbound.at(-2), destination });
      channel.returns.length = 0;
      for (const exchange of unbound.slice(0, -1)) scatter(channel, "", { exchange, mandatory: true });
      await channel.confirmed();
      expect(channel.returns).toHaveLength(KEYS * (unbound.length - 1));
    };
  },

  async mandatory(channel) {
    const queue = await declare(await confirming(channel), "plain", { durable: false });
    return async () => {
      scatter(channel, queue, { mandatory: true });
      const unroutable = scatter(channel, "nowhere", { mandatory: true });
      await channel.confirmed();
      const returned = channel.returns.splice(0).map(({ replyCode, text }) => `${replyCode} ${text}`);
      expect(returned.sort()).toEqual(unroutable.map((body) => `312 ${body}`).sort());
    };
  },

  async "an exclusive consumer"(channel) {
    const queue = await declare(channel, "plain");
    await drain(channel, queue, { exclusive: true });
    return async () => {
      await expect(drain(await open(), queue)).rejects.toThrow(/403.*in exclusive use/);
      await receives(channel, scatter(channel, queue));
    };
  },

  async "a single active consumer"(channel) {
    const queue = await declare(channel, "plain", { arguments: { "x-single-active-consumer": true } });
    const consumers = [channel, await open(), await open()];
    for (const consumer of consumers) await drain(consumer, queue);
    return async (phase) => {
      const publisher = await open({ properties: { "warren-spread": true } });
      const expectAllGoTo = async (active: RawChannel) => {
        const bodies = range(KEYS).map(() => fresh("message"));
        for (const body of bodies) publisher.publish(queue, body);
        await receives(active, bodies);
        expect(active.texts.slice(-KEYS)).toEqual(bodies);
      };
      await expectAllGoTo(channel);
      if (phase !== "back") return;
      await channel.close();
      await expectAllGoTo(consumers[1]);
    };
  },

  async "consumer priorities"(channel) {
    const queue = await declare(channel, "plain");
    const low = await open();
    await drain(low, queue);
    await channel.call("basic.consume", { queue, arguments: { "x-priority": 5 } });
    return async () => {
      await untilConsumers(queue, 2);
      await receives(channel, scatter(low, queue));
      expect(low.deliveries).toEqual([]);
    };
  },

  async "cancel notification, but none for a death (node-amqp-connection-manager#378)"(channel) {
    // Only a temporary queue can be deleted while a node that took its messages is away.
    const temporary = () => declare(channel, "plain", { arguments: { "x-expires": 3_600_000 } });
    const queues = [await temporary(), await temporary(), await temporary()];
    for (const queue of queues) await drain(channel, queue, { consumerTag: queue });
    return async () => {
      const queue = queues.pop()!;
      await receives(channel, scatter(channel, queue));
      expect(channel.inbox).toEqual([]);
      await (await open()).call("queue.delete", { queue });
      expect(await channel.next("basic.cancel")).toMatchObject({ consumerTag: queue });
      await declare(channel, "plain");
    };
  },

  async "update-secret"() {
    const user = await addUser();
    const channel = await open(user);
    const queue = await declare(channel, "plain");
    await drain(channel, queue);
    // The returning node is logged in to with the secret that was set while it was away.
    return async (phase) => {
      await receives(channel, scatter(channel, queue));
      await onEveryNode("PUT", `/users/${user.username}`, { password: phase, tags: "" });
      await channel.client.control.call("connection.update-secret", { secret: Buffer.from(phase) });
      await receives(channel, scatter(channel, queue));
    };
  },

  async "TTL and dead-lettering"(channel) {
    const dead = await declare(channel, "plain");
    const exchange = await declareFanout(channel, "plain", dead);
    const expiring = await declare(channel, "plain", {
      arguments: { "x-message-ttl": 20, "x-dead-letter-exchange": exchange },
    });
    const rejecter = await open();
    const refused = await declare(channel, "plain", { arguments: { "x-dead-letter-exchange": exchange } });
    rejecter.onDelivery = ({ deliveryTag }) => rejecter.send("basic.reject", { deliveryTag });
    await rejecter.call("basic.qos", { prefetchCount: 3 });
    await rejecter.call("basic.consume", { queue: refused });
    await drain(channel, dead);
    return async () => {
      for (const [queue, reason] of [
        [expiring, "expired"],
        [refused, "rejected"],
      ]) {
        channel.deliveries.length = 0;
        await receives(channel, scatter(channel, queue));
        expect(channel.deliveries.filter(({ header }) => header.includes(reason))).toHaveLength(KEYS);
      }
    };
  },

  async "a quorum queue"(channel) {
    const queue = await declare(channel, "plain", { arguments: { "x-queue-type": "quorum" } });
    // RabbitMQ 3.10, killed a second after it made a quorum queue, can come back with no leader for it.
    const aged = sleep(6000);
    await channel.call("basic.qos", { prefetchCount: 5 });
    await channel.call("basic.consume", { queue });
    await confirming(channel);
    const all: string[] = [];
    return async (phase) => {
      const bodies = scatter(channel, queue, { persistent: true });
      all.push(...bodies);
      await channel.confirmed();
      // The first are left on the nodes, so some wait out the death.
      if (phase === "before") return Promise.all([channel.delivered(5), aged]);
      channel.onDelivery = (message) => channel.ack(message);
      if (phase === "down") channel.ack(channel.deliveries[4], true);
      await receives(channel, phase === "down" ? bodies : all);
    };
  },

  async "a different frame_max on each side and on each node"(channel) {
    const queue = await declare(channel, "plain");
    const consumers = [await open({ frameMax: 8192 }), await open({ frameMax: 131_072 })];
    const exchange = await declareFanout(channel, "plain");
    for (const consumer of consumers) {
      const own = await declare(consumer, queue);
      await consumer.call("queue.bind", { queue: own, exchange });
      await drain(consumer, own);
    }
    return async () => {
      const body = Buffer.alloc(140_000, fresh("filler"));
      for (const key of range(KEYS))
        channel.publish("", body, { exchange, headers: { "x-warren-key": key } });
      for (const consumer of consumers) {
        for (const message of (await consumer.delivered(KEYS)).splice(0)) {
          expect(message.body.equals(body)).toBe(true);
          const sizes = new Set(message.pieces.slice(0, -1).map(({ length }) => length));
          expect(sizes).toEqual(new Set([consumer.client.frameMax - 8]));
        }
      }
    };
  },

  /** A second proxy, in this process, which is told that the clients of one port come from another machine. */
  async loopbackUsers() {
    const config = parseConfig({
      listen: await reservePort(),
      nodes: nodes.map((node) => nodeEntry(node)),
      health: { downAfter: "20s" },
      shutdownTimeout: "1s",
    });
    const proxy = await startProxy(config, createLog({ level: "silent" }));
    const server = createServer((socket) =>
      admit(proxy.hub, socket, { address: "192.0.2.7:4000", loopback: false }),
    );
    const remote = await listen(server, { host: "127.0.0.1", port: await reservePort() });
    const stop = () => (server.close(), proxy.shutdown());
    onCleanup(stop);
    const guest = { username: "guest", password: "guest" };
    return async (phase) => {
      await until(() => proxy.ready());
      await expect(connect(guest, remote.port)).rejects.toThrow(/403.*only connect via localhost/);
      await roundTrip(await connect({}, remote.port));
      await roundTrip(await connect(guest, proxy.address.port));
      if (phase === "back") await stop();
    };
  },
};
