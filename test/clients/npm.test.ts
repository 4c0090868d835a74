import "reflect-metadata";
import { setTimeout as sleep } from "node:timers/promises";
import { AMQPClient } from "@cloudamqp/amqp-client";
import { Controller, Module } from "@nestjs/common";
import { NestFactory } from "@nestjs/core";
import {
  ClientProxyFactory,
  EventPattern,
  MessagePattern,
  Ctx,
  Payload,
  type RmqContext,
  Transport,
} from "@nestjs/microservices";
import { connect } from "amqplib";
import { Connection } from "rabbitmq-client";
import { lastValueFrom, of, toArray } from "rxjs";
import { useFleet } from "../proxy/fleet.ts";
import { CALL_TIMEOUT_MS, type Report, testLibraries } from "./rounds.ts";

const REPLY_TO = "amq.rabbitmq.reply-to";

interface Steps {
  /** Resolves once the message is confirmed. */
  send: (id: string) => Promise<unknown>;
  /** Resolves to the reply, which is "re:" and the request. */
  call: (request: string) => Promise<string>;
  close: () => Promise<unknown>;
}

function inRounds(report: Report, { send, call, close }: Steps) {
  let stopped = false;
  const work = async () => {
    for (let round = 0; !stopped; round++) {
      report(`begin ${round}`);
      const ids = [1, 2, 3, 4, 5].map((index) => `${round}.${index}`);
      await Promise.all(ids.map((id) => send(id).then(() => report(`sent ${id}`))));
      const reply = await Promise.race([call(String(round)), sleep(CALL_TIMEOUT_MS, null, { ref: false })]);
      if (reply === null) report(`timeout ${round}`);
      else report(reply === `re:${round}` ? `answered ${round}` : `error round ${round} got ${reply}`);
      await sleep(50);
    }
  };
  const working = work().catch((error) => report(`error ${error?.stack}`));
  return () => {
    stopped = true;
    return working.then(close);
  };
}

/** Matches replies to requests, for libraries that leave that to their users. */
function correlator() {
  const waiting = new Map<string, (reply: string) => void>();
  return {
    reply: (id: string) => new Promise<string>((resolve) => waiting.set(id, resolve)),
    arrived: (id: string, reply: string) => waiting.get(id)?.(reply),
  };
}

useFleet();
testLibraries({
  async amqplib(url, report) {
    const fail = (error: unknown) => report(`error ${String(error)}`);
    const connection = (await connect(url, { noDelay: true })).on("error", fail).on("close", fail);
    const channel = (await connection.createConfirmChannel()).on("error", fail);
    const calls = correlator();
    await channel.prefetch(3);
    for (const queue of ["work", "calls"]) await channel.assertQueue(queue);
    const { queue: replyTo } = await channel.assertQueue("", { exclusive: true });
    const consume = (queue: string, handle: (text: string, properties: any) => unknown) =>
      channel.consume(queue, (message) => {
        if (!message) return fail("cancelled");
        handle(message.content.toString(), message.properties);
        channel.ack(message);
      });
    await consume("work", (id) => report(`received ${id}`));
    await consume(replyTo, (text, { correlationId }) => calls.arrived(correlationId, text));
    await consume("calls", (text, { replyTo, correlationId }) =>
      channel.sendToQueue(replyTo, Buffer.from(`re:${text}`), { correlationId }),
    );
    return inRounds(report, {
      send(id) {
        channel.sendToQueue("work", Buffer.from(id), { persistent: true });
        return channel.waitForConfirms();
      },
      call(request) {
        channel.sendToQueue("calls", Buffer.from(request), { replyTo, correlationId: request });
        return calls.reply(request);
      },
      close: () => connection.close(),
    });
  },

  async "rabbitmq-client"(url, report) {
    const fail = (error: unknown) => report(`error ${String(error)}`);
    const connection = new Connection({ url, noDelay: true }).on("error", fail);
    const consume = async (queue: string, handle) => {
      const settings = { queue, queueOptions: { durable: true }, qos: { prefetchCount: 3 } };
      const consumer = connection.createConsumer(settings, handle).on("error", fail);
      await new Promise<void>((resolve) => consumer.once("ready", resolve));
      return consumer;
    };
    const consumers = [
      await consume("work", ({ body }) => report(`received ${body.trimEnd()}`)),
      await consume("calls", ({ body }, reply) => reply(`re:${body}`)),
    ];
    const publisher = connection.createPublisher({ confirm: true });
    const caller = connection.createRPCClient({ confirm: true, timeout: 2 * CALL_TIMEOUT_MS });
    return inRounds(report, {
      // This library counts body frames, so one message of each round takes several.
      send: (id) =>
        publisher.send({ routingKey: "work", durable: true }, id.padEnd(id.endsWith("1") ? 20_000 : 0)),
      call: async (request) => (await caller.send("calls", request)).body,
      async close() {
        for (const part of [publisher, ...consumers]) await part.close();
        connection.unsafeDestroy();
      },
    });
  },

  async "@cloudamqp/amqp-client"(url, report) {
    const fail = (error: unknown) => report(`error ${String(error)}`);
    const connection = new AMQPClient(url);
    connection.onerror = fail;
    await connection.connect();
    const channel = await connection.channel();
    channel.onerror = fail;
    const calls = correlator();
    await channel.confirmSelect();
    await channel.prefetch(3);
    for (const queue of ["work", "calls"]) await channel.queueDeclare(queue);
    await channel.basicConsume("work", { noAck: false }, (message) => {
      report(`received ${message.bodyToString()}`);
      return message.ack();
    });
    await channel.basicConsume("calls", { noAck: true }, async (message) => {
      const { replyTo, correlationId } = message.properties;
      await channel.basicPublish("", replyTo!, `re:${message.bodyToString()}`, { correlationId });
    });
    await channel.basicConsume(REPLY_TO, { noAck: true }, (message) =>
      calls.arrived(message.properties.correlationId!, message.bodyToString()!),
    );
    return inRounds(report, {
      send: (id) => channel.basicPublish("", "work", id, { deliveryMode: 2 }),
      async call(request) {
        const reply = calls.reply(request);
        await channel.basicPublish("", "calls", request, { replyTo: REPLY_TO, correlationId: request });
        return reply;
      },
      close: () => connection.close(),
    });
  },

  async NestJS(url, report) {
    class Handlers {
      work(id: string, context: RmqContext) {
        report(`received ${id}`);
        context.getChannelRef().ack(context.getMessage());
      }

      /** Several replies to one request, which must keep their order. */
      call(request: string) {
        return of("r", "e", ":", request);
      }
    }
    class Service {}
    const decorate = (name: keyof Handlers, decorator: MethodDecorator) =>
      decorator(Handlers.prototype, name, Object.getOwnPropertyDescriptor(Handlers.prototype, name)!);
    decorate("work", EventPattern("work"));
    Payload()(Handlers.prototype, "work", 0);
    Ctx()(Handlers.prototype, "work", 1);
    decorate("call", MessagePattern("call"));
    Controller()(Handlers);
    Module({ controllers: [Handlers] })(Service);

    const start = async (options: object) => {
      const settings = { transport: Transport.RMQ, options: { urls: [url], ...options } } as const;
      const service = await NestFactory.createMicroservice(Service, { ...settings, logger: false });
      await service.listen();
      // The client's own consumer is on direct reply-to, which takes no acks.
      const client = ClientProxyFactory.create({
        ...settings,
        options: { ...settings.options, noAck: true },
      });
      await client.connect();
      // Both would reconnect by themselves, and so hide a close.
      for (const side of [service, client]) {
        side.status.subscribe((status) => status === "connected" || report(`error ${status}`));
      }
      return { client, close: () => service.close().then(() => client.close()) };
    };
    const calls = await start({ queue: "calls" });
    const work = await start({ queue: "work", noAck: false, persistent: true, prefetchCount: 3 });
    return inRounds(report, {
      send: (id) => lastValueFrom(work.client.emit("work", id)),
      call: async (request) =>
        (await lastValueFrom(calls.client.send("call", request).pipe(toArray()))).join(""),
      close: () => Promise.all([calls.close(), work.close()]),
    });
  },
});
