/** A client that does random legal things, and checks everything it is sent. */

import { PROTOCOL_HEADER } from "../../src/amqp/frames.ts";
import { decodeMethod, encodeMethod, type Method } from "../../src/amqp/methods.ts";
import { CommandReader } from "../../src/amqp/reader.ts";
import { NORMAL_CLOSE } from "../../src/amqp/refusal.ts";
import { encodeTable, TRUE } from "../../src/amqp/tables.ts";
import { FAREWELL_MS } from "../../src/core/limits.ts";
import { contentOf } from "../support/messages.ts";
import { ClientChannel } from "./model-channel.ts";
import type { Endpoint } from "./network.ts";
import { idIn, type World } from "./world.ts";

export const SHUTDOWN_MS = 3000;
const FRAME_MAX = 8192;
const PROPERTIES = encodeTable([
  ["capabilities", { type: "F", value: encodeTable([["consumer_cancel_notify", TRUE]]) }],
]);

export class ModelClient {
  state: "opening" | "open" | "closing" | "closed" = "opening";
  channels = new Map<number, ClientChannel>();
  readonly everyChannel: ClientChannel[] = [];
  private slow = false;
  exclusiveQueue: string | undefined;
  frameMax = 0;
  /** With both of these, Warren has to close it, since its queue went while no node failed or none was left. */
  lostLinks = false;
  askedForExclusive = false;
  /** The same goes for messages that no node would put back. */
  askedForNoAck = false;
  private reader = new CommandReader(this, FRAME_MAX, Infinity);

  constructor(
    readonly world: World,
    readonly name: string,
    readonly endpoint: Endpoint,
    readonly proxy: { stoppingSinceMs?: number },
  ) {
    endpoint.peer = this;
    endpoint.stalled = () => this.slow;
    endpoint.write(PROTOCOL_HEADER);
  }

  send(channel: number, method: Method) {
    this.world.note(`${this.name} →`, channel, method);
    this.askedForNoAck ||= "noAck" in method && method.noAck;
    this.endpoint.write(encodeMethod(channel, method));
  }

  receive(chunk: Buffer) {
    this.reader.push(chunk);
  }

  drained() {}

  oversized() {}

  closed() {
    if (this.state === "opening" && this.proxy.stoppingSinceMs !== undefined) this.state = "closed";
    this.world.check(this.state === "closed", `${this.name} lost its socket while ${this.state}`);
  }

  command(number: number, bytes: Buffer, start: number, end: number) {
    const method = decodeMethod(bytes, start);
    const content = contentOf(bytes, start, end);
    this.world.note(`${this.name} ←`, number, method, content && idIn(content.body));
    // As on one broker, an ack or an unconfirmed publish that crosses a close is void, also if the client has hung up and never reads that.
    if (
      this.state === "closed" &&
      method.name === "connection.close" &&
      !method.replyText.includes("shutting down")
    )
      for (const channel of this.channels.values()) channel.forgive();
    if (this.state === "closed") return;
    if (number !== 0) {
      const channel = this.channels.get(number);
      this.world.check(channel, `${this.name} got ${method.name} on closed channel ${number}`);
      return channel!.handle(method, content);
    }
    switch (method.name) {
      case "connection.start": {
        const response = Buffer.from("\0app\0secret");
        return this.send(0, {
          name: "connection.start-ok",
          properties: PROPERTIES,
          mechanism: "PLAIN",
          response,
          locale: "",
        });
      }
      case "connection.tune":
        this.send(0, {
          name: "connection.tune-ok",
          channelMax: 8,
          frameMax: Math.min(FRAME_MAX, method.frameMax),
          heartbeat: 0,
        });
        this.frameMax = Math.min(FRAME_MAX, method.frameMax);
        return this.send(0, { name: "connection.open", vhost: "/", capabilities: "", insist: false });
      case "connection.open-ok":
        this.state = "open";
        return;
      case "connection.close":
        if (method.replyText.includes("shutting down")) this.checkShutdown();
        else {
          // The links of a lone node break before the fleet has seen it fail.
          this.lostLinks ||= !this.world.steady && method.replyText.includes("the link to node a broke");
          this.world.check(
            (this.lostLinks && this.askedForExclusive) ||
              (this.lostLinks && this.askedForNoAck && method.replyText.includes("no_ack")) ||
              // Its own delete was carried out, and the answer went with the link.
              (this.lostLinks && /has gone: NOT_FOUND - no \w+ 'scratch/.test(method.replyText)) ||
              this.state === "opening" ||
              /^CONNECTION_FORCED.*refuses this login/.test(method.replyText),
            `${this.name} was closed: ${method.replyText}`,
          );
          for (const channel of this.channels.values()) channel.forgive();
        }
        this.send(0, { name: "connection.close-ok" });
        return this.hangUp();
      default:
        this.world.check(
          method.name === "connection.close-ok" && this.state === "closing",
          `unexpected ${method.name}`,
        );
        return this.hangUp();
    }
  }

  /** A proxy that stops gives a client most of its time to finish what it holds. */
  private checkShutdown() {
    const { world } = this;
    const waitedMs = world.nowMs - this.proxy.stoppingSinceMs!;
    world.check(waitedMs >= 0, `${this.name} was told of a shutdown, and there is none`);
    world.reach("closed by a shutdown");
    // While a node holds the client back, the time may run out with some of its publishes unread.
    // So it may for one that is slow to read the close.
    if (!world.steady || waitedMs >= FAREWELL_MS) for (const channel of this.everyChannel) channel.forgive();
    for (const { unacked, closing } of this.channels.values()) {
      const isWorking = [...unacked.values()].some(({ queue }) => queue !== this.exclusiveQueue) && !closing;
      world.check(
        !isWorking || !world.steady || this.state !== "open" || waitedMs >= SHUTDOWN_MS * 0.7,
        `${this.name} was closed at work`,
      );
    }
  }

  /** Its proxy was killed. */
  orphan() {
    this.state = "closed";
    for (const channel of this.everyChannel) channel.forgive();
  }

  readSlowly(slow: boolean) {
    this.slow = slow;
  }

  hangUp() {
    this.state = "closed";
    this.endpoint.end();
  }

  close() {
    this.state = "closing";
    this.send(0, { name: "connection.close", ...NORMAL_CLOSE });
  }

  open(number: number) {
    const channel = new ClientChannel(this, number);
    this.channels.set(number, channel);
    this.everyChannel.push(channel);
    channel.call({ name: "channel.open", outOfBand: "" });
    return channel;
  }

  act() {
    const { random } = this.world;
    if (this.state !== "open") return;
    if (random.chance(0.01)) return random.chance(0.5) ? this.close() : this.hangUp();
    const number = 1 + random.below(2);
    const channel = this.channels.get(number);
    if (channel) channel.act();
    else if (random.chance(0.7)) this.open(number).confirm();
    else this.open(number);
  }
}
