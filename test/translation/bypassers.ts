/** The part of an estate that does not go through Warren at first, and what docs/migrating.md says to do with each. */

import { type ConfirmChannel, connect } from "amqplib";
import { expect } from "vitest";
import { onCleanup, type Rabbit, until, type Warren } from "../support/index.ts";
import { type Subscriber, subscribeAmqp10, subscribeMqtt } from "../support/other-protocols.ts";
import { Flows } from "./flows.ts";

export const VHOST = "site";
export const FEED_PLUGINS = ["rabbitmq_shovel", "rabbitmq_federation"];

export interface Site {
  readonly broker: Rabbit;
  readonly mqttPort: number;
}

/** Flows to lasting queues. A feed or a client that reconnects may repeat a message. */
const LASTING = ["direct", "amqp10", "mqtt", "shovelled", "imported", "exported"];

export class Bypassers {
  private readonly flows = new Flows();
  private readonly subscribers: Subscriber[] = [];
  private cleanSession!: Subscriber;
  private direct!: { channel: ConfirmChannel; close: () => Promise<void> };
  private out!: ConfirmChannel;
  /** On the partner. */
  private far!: ConfirmChannel;
  private isExporting = true;
  private round: Promise<unknown> = Promise.resolve();
  private isPaused = false;

  constructor(
    private readonly partner: Rabbit,
    private readonly warren: Warren,
  ) {}

  async start(old: Site) {
    const { flows, partner } = this;
    const far = (this.far = await flows.channel(partner.url));
    for (const queue of ["outbox", "exported"]) await far.assertQueue(queue);
    await this.connectDirect(old.broker.url, true);
    for (const exchange of ["imports", "exports"]) await far.assertExchange(exchange, "fanout");
    await far.bindQueue("exported", "exports", "");
    await flows.consume(far, "exported");
    await this.connectOut(this.warren.url);
    await this.subscribe(old);

    const shovel = { "src-uri": partner.url, "src-queue": "outbox", "dest-uri": `amqp:///${VHOST}` };
    await old.broker.api("PUT", `/parameters/shovel/${VHOST}/inbound`, {
      value: { ...shovel, "dest-queue": "shovelled" },
    });
    await old.broker.api("PUT", `/parameters/federation-upstream/${VHOST}/partner`, {
      value: { uri: `${partner.url}/%2F` },
    });
    await old.broker.api("PUT", `/policies/${VHOST}/imports`, federating("imports", "partner"));
    await this.exportFrom(old.broker.url, "default");
    await partner.api("PUT", "/policies/%2F/exports", federating("exports", "site"));
    await this.untilRouted(far, "imports");
    await this.untilRouted(this.out, "exports");

    const round = () =>
      Promise.all([
        flows.send(this.direct.channel, "direct", "", "direct"),
        flows.send(this.out, "amqp10", "", "amqp10"),
        flows.send(this.out, "mqtt", "amq.topic", "readings"),
        flows.send(far, "shovelled", "", "outbox"),
        flows.send(far, "imported", "imports", ""),
        this.isExporting && flows.send(this.out, "exported", "exports", ""),
      ]);
    flows.keepSending(async () => this.isPaused || (this.round = round()), 200);
    await this.expectAllArrives("at first");
  }

  /** While the old node's drain runs. */
  async followAdvice(old: Site, fresh: Site) {
    const { warren, partner, flows } = this;
    const oldNode = async () => (await warren.nodes()).find(({ name }) => name === "old")!;
    const status = async () => (await warren.status()).stdout;
    await expect.poll(async () => (await oldNode()).drain?.problem).toMatch(/bypass Warren|come twice/);
    const named = await status();
    for (const queue of [
      "direct",
      "amqp10",
      "mqtt-subscription-meter",
      "mqtt-subscription-lamp",
      "federation: exports",
    ])
      expect(named).toContain(`"${queue}`);
    await this.expectAllArrives("while the drain waits");

    await this.paused(async () => {
      await this.direct.close();
      await this.connectDirect(warren.url);
    });

    // The end of the partner's link changes the old node's routing, which fences it. A long fence loses order.
    await until(() => warren.logs.some(({ msg }) => msg === 'vhost "billing"'));
    this.isExporting = false;
    await this.expectAllArrives("before the partner's upstream changes");
    await this.exportFrom(warren.url, "never");
    await this.untilLinked(warren.port);
    await this.untilRouted(this.out, "exports");
    this.isExporting = true;

    for (const subscriber of [...this.subscribers.slice(-2), this.cleanSession]) subscriber.close();
    await flows.until(
      async () => !/"(amqp10|mqtt-subscription-[^"]*)"/.test(await status()),
      "the status no longer lists their queues",
    );
    await this.subscribe(fresh);

    const [command] = await until(async () =>
      /(?<=`rabbitmqctl )clear_parameter[^`]*/.exec((await oldNode()).drain.problem),
    );
    await until(async () => {
      const queues = await partner.api<{ name: string; messages: number }[]>("GET", "/queues");
      const feeding = queues.filter(({ name }) => name.startsWith("federation: imports"));
      return feeding.length === 2 && feeding.every(({ messages }) => messages === 0);
    });
    await old.broker.ctl(...command.split(" "));
  }

  /** Points what went through Warren at the broker, as before Warren is stopped. */
  async leaveFor(broker: Rabbit) {
    await this.paused(async () => {
      await this.direct.close();
      await this.connectDirect(broker.url, true);
      await this.connectOut(broker.url);
    });
    await this.exportFrom(broker.url, "never");
    await this.untilLinked(broker.port);
  }

  /** Stops the flows while the broker is replaced, and then connects to that. */
  async outlast(site: Site, replace: () => Promise<void>) {
    await this.paused(async () => {
      await this.expectAllArrives("before the broker is replaced");
      await replace();
      await this.connectDirect(site.broker.url, true);
      await this.connectOut(site.broker.url);
      await this.subscribe(site);
      await this.untilRouted(this.far, "imports");
      await this.untilRouted(this.out, "exports");
    });
  }

  /** All that has been confirmed so far, and something more of each flow that runs. */
  async expectAllArrives(when: string) {
    const { flows } = this;
    const more = (flow: string) => (this.isPaused || (flow === "exported" && !this.isExporting) ? 0 : 2);
    const due = LASTING.map((flow) => [flow, (flows.sent[flow] ?? 0) + more(flow)] as const);
    const heard = this.cleanSession.bodies.length;
    const missing = () => {
      const bodies = new Set(this.subscribers.flatMap((each) => each.bodies));
      for (const [flow, numbers] of Object.entries(flows.received))
        for (const number of numbers) bodies.add(`${flow} ${number}`);
      const expected = due.flatMap(([flow, count]) =>
        Array.from({ length: count }, (_, at) => `${flow} ${at}`),
      );
      const silent = this.isPaused || this.cleanSession.bodies.length > heard ? [] : ["the clean session"];
      return [...flows.errors, ...silent, ...expected.filter((body) => !bodies.has(body))];
    };
    await expect.poll(missing, { message: when }).toEqual([]);
  }

  stop() {
    return this.flows.stopSending();
  }

  private async paused(work: () => Promise<void>) {
    this.isPaused = true;
    await this.round;
    await work();
    this.isPaused = false;
  }

  private async open(url: string) {
    const connection = await connect(`${url}/${VHOST}`);
    const close = () => connection.close().catch(() => {});
    onCleanup(close);
    connection.on("error", () => {});
    const channel = await connection.createConfirmChannel();
    channel.on("error", (error) => this.flows.errors.push(error.message));
    return { channel, close };
  }

  private async connectDirect(url: string, declares = false) {
    const { channel } = (this.direct = await this.open(url));
    if (declares) await channel.assertQueue("direct");
    await this.flows.consume(channel, "direct");
  }

  private async connectOut(url: string) {
    const { channel } = await this.open(url);
    this.out = channel;
    for (const queue of ["amqp10", "shovelled", "imported"]) await channel.assertQueue(queue);
    for (const exchange of ["imports", "exports"]) await channel.assertExchange(exchange, "fanout");
    await channel.bindQueue("imported", "imports", "");
    for (const queue of ["shovelled", "imported"]) await this.flows.consume(channel, queue);
  }

  private async subscribe({ broker, mqttPort }: Site) {
    this.subscribers.push(
      await subscribeAmqp10(broker, VHOST, "amqp10"),
      await subscribeMqtt(mqttPort, VHOST, "meter", "readings", false),
    );
    this.cleanSession = await subscribeMqtt(mqttPort, VHOST, "lamp", "readings", true);
  }

  private exportFrom(url: string, cleanup: "default" | "never") {
    return this.partner.api("PUT", "/parameters/federation-upstream/%2F/site", {
      value: { uri: `${url}/${VHOST}`, "resource-cleanup-mode": cleanup },
    });
  }

  private untilLinked(port: number) {
    const links = () => this.partner.api<{ uri: string; status: string }[]>("GET", "/federation-links");
    return expect
      .poll(links)
      .toMatchObject([{ uri: expect.stringContaining(`:${port}/`), status: "running" }]);
  }

  /** A federation link binds a moment after it has connected. */
  private untilRouted(channel: ConfirmChannel, exchange: string) {
    const arrived = () => this.flows.received[`probe-${exchange}`]?.length ?? 0;
    const before = arrived();
    return until(
      async () => {
        await this.flows.send(channel, `probe-${exchange}`, exchange, "", { mandatory: false });
        return arrived() > before;
      },
      { what: `${exchange} is federated`, intervalMs: 200 },
    );
  }
}

function federating(exchange: string, upstream: string) {
  return {
    pattern: `^${exchange}$`,
    "apply-to": "exchanges",
    priority: 1,
    definition: { "federation-upstream": upstream },
  };
}
