/** The real core between scripted nodes and clients, for orders of events that a broker will not produce on demand. */

import { PROTOCOL_HEADER } from "../../src/amqp/frames.ts";
import { decodeMethod, EMPTY, encodeMethod, type Method } from "../../src/amqp/methods.ts";
import { CommandReader } from "../../src/amqp/reader.ts";
import { encodeTable, stringField, TRUE } from "../../src/amqp/tables.ts";
import type { NodeMode } from "../../src/core/fleet-view.ts";
import type { Peer, Settings } from "../../src/core/host.ts";
import { Hub } from "../../src/core/hub.ts";
import { encodeMessage, encodeProperties } from "../support/messages.ts";

/** A method's name and those of its arguments that matter. The rest are zero or empty. */
export type Sketch = { name: Method["name"] } & Record<string, unknown>;

const BLANKS = {
  ...Object.fromEntries(
    ["ticket", "classId", "methodId", "messageCount", "consumerCount", "major", "minor"].map((key) => [
      key,
      0,
    ]),
  ),
  ...Object.fromEntries(
    ["exchange", "routingKey", "knownHosts", "outOfBand", "capabilities", "locale"].map((key) => [key, ""]),
  ),
  ...Object.fromEntries(
    ["arguments", "channelId", "properties", "mechanisms", "locales"].map((key) => [key, EMPTY]),
  ),
};
const TUNE = { channelMax: 2047, frameMax: 131072, heartbeat: 0 };
const CAPABILITIES = ["connection.blocked", "consumer_cancel_notify"];

/** The far end of one of the core's sockets. */
export class Actor {
  peer!: Peer;
  got: (Method & { channel: number })[] = [];
  /** Returns true to keep a node from giving its usual answer. */
  intercept = (_method: Method, _channel: number): unknown => false;

  constructor(
    private readonly stage: Stage,
    readonly node?: string,
  ) {}

  transport() {
    const reader = new CommandReader(
      { command: (...args) => this.take(...args), oversized() {} },
      1e9,
      Infinity,
    );
    const write = (bytes: Buffer) => {
      const copy = Buffer.from(bytes);
      this.stage.later(() => reader.push(copy, copy.subarray(0, 8).equals(PROTOCOL_HEADER) ? 8 : 0));
    };
    return { write, backlogBytes: () => 0, pause() {}, resume() {}, end() {}, destroy() {} };
  }

  private take(channel: number, bytes: Buffer, start: number) {
    const method = decodeMethod(bytes, start);
    this.got.push({ ...method, channel });
    if (!this.node || this.intercept(method, channel)) return;
    if (method.name === "connection.start-ok") this.send(0, { name: "connection.tune", ...TUNE });
    else if (!/-ok$|publish|ack$|confirm/.test(method.name))
      this.send(channel, { ...method, name: `${method.name}-ok` } as Sketch);
  }

  send(channel: number, sketch: Sketch, bodyBytes?: number) {
    const method = { ...BLANKS, ...sketch } as Method;
    const body = Buffer.alloc(bodyBytes ?? 0);
    const bytes =
      bodyBytes === undefined
        ? encodeMethod(channel, method)
        : encodeMessage(channel, method, encodeProperties({}), body, 131072);
    this.stage.later(() => this.peer.receive(bytes));
  }

  /** Under an alarm a node says so, and then reads nothing. */
  block() {
    this.intercept = () => true;
    this.send(0, { name: "connection.blocked", reason: "low on memory" });
  }

  count(name: string) {
    return this.got.filter((method) => method.name === name).length;
  }
}

export class Stage {
  readonly hub: Hub;
  readonly links: Actor[] = [];
  readonly repairs: string[] = [];
  /** Of each change that the core has reported. */
  readonly takers: (readonly string[])[] = [];
  /** For links that open from now on. */
  intercept: Actor["intercept"] = () => false;
  /** What nodes greet with. */
  version = "";
  private readonly pending: (() => void)[] = [];
  private running = false;

  /** The first node is the home. */
  constructor(modes: Record<string, NodeMode>, settings: Partial<Settings> = {}) {
    const connect = (node: string, peer: Peer) => {
      const link = Object.assign(new Actor(this, node), { peer, intercept: this.intercept });
      this.links.push(link);
      const properties = this.version ? encodeTable([["version", stringField(this.version)]]) : EMPTY;
      link.send(0, { name: "connection.start", properties });
      return link.transport();
    };
    this.hub = new Hub(
      {
        connect,
        clockMs: () => this.hub.nowMs,
        wallMs: () => this.hub.nowMs,
        randomName: () => "name",
        scheduleFlush: () => this.pending.push(() => this.hub.outbox.flush()),
        suspect() {},
        repair: (node) => this.repairs.push(node),
        changed: ({ takers }) => this.takers.push(takers) > 0,
        log() {},
      },
      {
        spread: [],
        loopbackUsers: [],
        holdForMs: 30_000,
        clientBytes: 1e7,
        processBytes: 1e9,
        messageBytes: 1e8,
        ...settings,
      },
    );
    this.setModes(modes);
  }

  /** Runs `work`, and all that follows from it, once the core has returned. */
  later(work: () => void) {
    this.pending.push(work);
    if (this.running) return;
    this.running = true;
    while (this.pending.length > 0) this.pending.shift()!();
    this.running = false;
  }

  setModes(modes: Record<string, NodeMode>) {
    const nodes = Object.entries(modes).map(([name, mode]) => ({ name, id: name, mode, generation: 0 }));
    this.later(() => this.hub.setFleet({ home: nodes[0].name, reason: "", nodes }));
  }

  pass(durationMs: number) {
    for (let ticks = durationMs / 100; ticks > 0; ticks--) this.later(() => this.hub.tick(100));
  }

  link(node: string) {
    return this.links.findLast((link) => link.node === node)!;
  }

  greet() {
    const client = new Actor(this);
    client.peer = this.hub.accept(client.transport(), { address: "test", loopback: true });
    this.later(() => client.peer.receive(PROTOCOL_HEADER));
    return client;
  }

  /** A client with channel 1 open. */
  connect(capabilities = CAPABILITIES, frameMax = TUNE.frameMax) {
    const client = this.greet();
    const value = encodeTable(capabilities.map((name) => [name, TRUE]));
    client.send(0, {
      name: "connection.start-ok",
      properties: encodeTable([["capabilities", { type: "F", value }]]),
      mechanism: "PLAIN",
      response: Buffer.from("\0u\0p"),
    });
    client.send(0, { name: "connection.tune-ok", ...TUNE, frameMax });
    client.send(0, { name: "connection.open", vhost: "/" });
    client.send(1, { name: "channel.open" });
    return client;
  }
}
