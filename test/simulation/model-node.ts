/** As much of RabbitMQ as the simulated clients use. It is strict about what the proxy sends it. */

import { decodeMethod, EMPTY, encodeMethod, type Method } from "../../src/amqp/methods.ts";
import { CommandReader } from "../../src/amqp/reader.ts";
import { reason } from "../../src/amqp/refusal.ts";
import { contentOf } from "../support/messages.ts";
import type { Proxy } from "./ledger.ts";
import { NodeChannel } from "./model-lane.ts";
import { type Message, putBack, type Queue, Topology } from "./model-topology.ts";
import type { Endpoint } from "./network.ts";
import { idIn, type World } from "./world.ts";

export class ModelNode extends Topology {
  connections = new Set<Connection>();
  running = true;
  frozen = false;
  alarm = false;
  refusesLogins = false;
  ordinal = 0;
  /** How often it has stopped, or been taken for down. */
  failures = 0;
  /** What clients have put in its shared queues, but for requests. */
  readonly published: Message[] = [];
  /** Settled, and not yet so on the disk. */
  lazy: { queue: Queue; message: Message }[] = [];

  constructor(
    readonly world: World,
    readonly name: string,
    readonly frameMax: number,
  ) {
    super();
  }

  enqueue(
    queue: string,
    from: Omit<Message, "ordinal" | "redelivered" | "returns" | "bornAt">,
    bornAt = this.world.now(),
  ) {
    const message = { ...from, ordinal: this.ordinal++, redelivered: false, returns: 0, bornAt };
    this.queues.get(queue)!.ready.push(message);
    return message;
  }

  accept(endpoint: Endpoint, proxy: Proxy) {
    const connection = new Connection(this, endpoint, proxy);
    endpoint.peer = connection;
    endpoint.stalled = () => this.frozen || connection.blocked;
    if (this.running) this.connections.add(connection);
    else endpoint.destroy();
  }

  /** `graceful`: the links are told why. */
  stop(graceful: boolean) {
    this.running = this.frozen = this.alarm = false;
    this.failures++;
    for (const connection of this.connections) {
      if (graceful) {
        const why = reason("CONNECTION_FORCED", "broker forced connection closure with reason 'shutdown'");
        connection.send(0, { name: "connection.close", ...why });
      } else {
        connection.endpoint.other.truncate(this.world.random);
      }
      connection.closed();
    }
    for (const { queue, message } of this.lazy.splice(0)) if (!graceful) putBack(queue, message);
    // A classic queue marks all that it recovers, and a quorum queue only what it had delivered.
    const marksAll = this.world.random.chance(0.5);
    for (const queue of this.queues.values()) {
      queue.ready = queue.ready.filter(({ stored }) => stored);
      for (const message of queue.ready) message.redelivered ||= marksAll;
    }
  }

  clearAlarm() {
    this.alarm = false;
    for (const connection of this.connections) {
      if (connection.blocked) connection.send(0, { name: "connection.unblocked" });
      connection.blocked = false;
    }
  }

  get channels() {
    return [...this.connections].flatMap((connection) => [...connection.channels.values()]);
  }

  /** Confirms and deliveries, which a broker sends in its own time. True if there was any. */
  work() {
    if (!this.running || this.frozen) return false;
    let worked = false;
    if (this.world.random.chance(0.05)) this.lazy = [];
    for (const connection of this.connections) {
      for (const channel of connection.channels.values()) worked = channel.answerSome() || worked;
    }
    for (const queue of this.queues.values()) {
      while (queue.ready.length > 0) {
        const index = queue.consumers.findIndex((consumer) => consumer.channel.hasCredit(consumer));
        if (index < 0) break;
        const [consumer] = queue.consumers.splice(index, 1);
        queue.consumers.push(consumer);
        consumer.channel.deliver(queue, consumer);
        worked = true;
      }
    }
    return worked;
  }
}

export class Connection {
  channels = new Map<number, NodeChannel>();
  blocked = false;
  wasCut = false;
  frameMax = 0;
  private header = 0;
  private reader: CommandReader;

  constructor(
    readonly node: ModelNode,
    readonly endpoint: Endpoint,
    readonly proxy: Proxy,
  ) {
    this.reader = new CommandReader(this, node.frameMax, Infinity);
  }

  send(channel: number, method: Method) {
    this.node.world.note(`node ${this.node.name} →`, channel, method);
    this.endpoint.write(encodeMethod(channel, method));
  }

  receive(chunk: Buffer) {
    const skip = Math.min(8 - this.header, chunk.length);
    this.header += skip;
    if (skip > 0 && this.header === 8) {
      this.send(0, {
        name: "connection.start",
        major: 0,
        minor: 9,
        properties: EMPTY,
        mechanisms: EMPTY,
        locales: EMPTY,
      });
    }
    this.reader.push(chunk, skip);
  }

  drained() {}

  oversized() {}

  closed() {
    this.reader.stop();
    this.endpoint.destroy();
    this.node.connections.delete(this);
    for (const channel of this.channels.values()) channel.release();
    for (const queue of this.node.queues.values())
      if (queue.owner === this) this.node.queues.delete(queue.name);
  }

  command(number: number, bytes: Buffer, start: number, end: number) {
    const { world, name, frameMax } = this.node;
    const method = decodeMethod(bytes, start);
    const content = contentOf(bytes, start, end);
    world.note(`node ${name} ←`, number, method, content && idIn(content.body));
    if (method.name === "connection.start-ok" && this.node.refusesLogins) {
      this.send(0, { name: "connection.close", ...reason("ACCESS_REFUSED", "Login was refused") });
      this.closed();
    } else if (method.name === "connection.start-ok") {
      this.send(0, { name: "connection.tune", channelMax: 8, frameMax, heartbeat: 60 });
    } else if (method.name === "connection.tune-ok") {
      this.reader.frameMax = this.frameMax = method.frameMax;
    } else if (method.name === "connection.open") {
      this.send(0, { name: "connection.open-ok", knownHosts: "" });
    } else if (method.name === "connection.close") {
      this.send(0, { name: "connection.close-ok" });
      this.closed();
    } else if (method.name === "channel.open") {
      world.check(!this.channels.has(number), `node ${name} got a second channel.open on ${number}`);
      this.channels.set(number, new NodeChannel(this, number));
      this.send(number, { name: "channel.open-ok", channelId: EMPTY });
    } else {
      const channel = this.channels.get(number);
      world.check(channel, `node ${name} got ${method.name} on channel ${number}, which is not open`);
      channel!.handle(method, content);
    }
  }
}
