/** Publishes and consumes persistent messages through the loss and return of the home, with no reconnection. */

import { readFileSync } from "node:fs";
import { fileURLToPath } from "node:url";
import { connect } from "amqplib";
import { Child } from "../../src/dev/child.ts";
import { onCleanup, type Rabbit, until, type Warren } from "../support/index.ts";
import { obtainPika } from "../support/pika.ts";
import { Ledger, nowMs } from "./ledger.ts";

export const WINDOW = 500;
export const BODY_BYTES = 256;
const TIMEOUT_MS = 170_000;

interface Load {
  url: string;
  queue: string;
  count: number;
  ledger: Ledger;
  /** The CA's file, for an `amqps` URL. */
  ca?: string;
  window?: number;
}

/** Each publishes until it has sent `count` and been told to `finish`, with at most `window` unconfirmed. */
export const CLIENTS = {
  async amqplib({ url, queue, count, ledger, ca, window = WINDOW }: Load) {
    const fail = (error: unknown) => void ledger.errors.push(String(error));
    const connection = (await connect(url, { noDelay: true, ca: ca && readFileSync(ca) }))
      .on("error", fail)
      .on("close", fail);
    const publisher = (await connection.createConfirmChannel()).on("error", fail);
    const consumer = (await connection.createChannel()).on("error", fail);
    await publisher.assertQueue(queue);
    await consumer.prefetch(window);
    await consumer.consume(queue, (message) => {
      if (!message) return fail("the consumer was cancelled");
      ledger.deliver(message.content.toString().trimEnd(), message.fields.redelivered);
      consumer.ack(message);
    });
    let finishing = false;
    const publish = () => {
      ledger.finished ||= finishing && ledger.sentAtMs.length >= count;
      if (ledger.finished) return;
      const id = ledger.sentAtMs.push(nowMs()) - 1;
      publisher.sendToQueue(
        queue,
        Buffer.from(String(id).padEnd(BODY_BYTES)),
        { persistent: true },
        (error) => {
          if (error) return fail(error);
          ledger.confirm(id, nowMs());
          publish();
        },
      );
    };
    for (let sent = 0; sent < window; sent++) publish();
    return { finish: () => void (finishing = true), close: () => connection.off("close", fail).close() };
  },

  async pika({ url, queue, count, ledger, ca, window = WINDOW }: Load) {
    const script = fileURLToPath(new URL("../clients/pika_failover.py", import.meta.url));
    const onLine = (line: string) => {
      const [event, subject, value] = line.split(" ");
      if (event === "sent") ledger.sentAtMs.push(Number(value));
      else if (event === "confirmed") ledger.confirm(Number(subject), Number(value));
      else if (event === "delivered") ledger.deliver(subject, value === "True");
      else if (event === "finished") ledger.finished = true;
      else ledger.errors.push(line);
    };
    const settings = [count, window, BODY_BYTES].map(String);
    const { python, env } = await obtainPika();
    const query = ca ? `?ssl_options=${encodeURIComponent(JSON.stringify({ ca_certs: ca }))}` : "";
    const child = new Child([python, script, `${url}/%2F${query}`, queue, ...settings], { env, onLine });
    onCleanup(() => child.kill());
    void child.exited.then(() => ledger.errors.push(`pika ended: ${child.output.slice(-1000)}`));
    return { finish: () => child.signal("SIGUSR1"), close: () => child.kill() };
  },
};

export interface FailoverOptions {
  warren: Warren;
  nodes: Rabbit[];
  /** All run at once, through one kill. */
  loads: { client: keyof typeof CLIENTS; queue: string; url?: string; ca?: string; window?: number }[];
  /** Runs under the load, before the kill. */
  beforeKill?: () => Promise<unknown>;
  count: number;
  /** Publishing goes on past `count` until the node is up again, so that its return is measured too. */
  outlastReturn?: boolean;
}

export async function failOver({ warren, nodes, loads, count, outlastReturn, beforeKill }: FailoverOptions) {
  const ledgers = loads.map(() => new Ledger());
  const errors = () => ledgers.flatMap((ledger) => ledger.errors);
  const untilAll = async (condition: (ledger: Ledger) => boolean) => {
    await until(() => errors().length > 0 || ledgers.every(condition), {
      timeoutMs: TIMEOUT_MS,
      intervalMs: 5,
      what: String(condition),
    });
    if (errors().length > 0) throw new Error(`a client saw an error: ${errors()[0]}`);
  };
  const allUp = () =>
    until(async () => (await warren.nodes()).every(({ state, stale }) => state === "up" && !stale));
  await allUp();
  const { name } = (await warren.nodes()).find(({ home }) => home)!;
  const victim = nodes.find((node) => node.name === name)!;
  const clients = await Promise.all(
    loads.map(({ client, ...load }, index) =>
      CLIENTS[client]({ url: warren.url, ...load, count, ledger: ledgers[index] }),
    ),
  );

  await untilAll(({ confirmed }) => confirmed >= count / 3);
  // A proxy that has just started may have fenced a node, which could then not take over.
  await beforeKill?.().then(allUp);
  const fromMs = nowMs();
  const exited = victim.kill();
  const kill = { fromMs, toMs: nowMs() };
  await exited;
  const returning = victim.start().then(() => warren.untilState(name, "up"));
  if (outlastReturn) await returning;
  for (const client of clients) client.finish();
  await Promise.all([returning, untilAll(({ finished, unconfirmed }) => finished && unconfirmed === 0)]);

  // Each queue delivers in order, so nothing more will come once a last message from every node has.
  for (const node of nodes) {
    const connection = await connect(node.url);
    const channel = await connection.createConfirmChannel();
    for (const { queue } of loads) channel.sendToQueue(queue, Buffer.from(`last-on-${node.name}`));
    await channel.waitForConfirms();
    await connection.close();
  }
  await untilAll(({ markers }) => markers.size === nodes.length);
  for (const client of clients) await client.close();
  return ledgers.map((ledger) => ledger.summary(kill));
}
