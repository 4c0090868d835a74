import { keep } from "../../amqp/frames.ts";
import { type Method, encodeMethod } from "../../amqp/methods.ts";
import { Delivery } from "../consume/deliveries.ts";
import { REMEMBERED_DECLARES } from "../limits.ts";
import { QueueId } from "../stamps/copy.ts";
import type { Call } from "../upstream/call.ts";
import type { Lane } from "../upstream/lane.ts";
import type { Node } from "../upstream/node.ts";
import type { Channel } from "./channel.ts";
import type { Tally } from "./tallies.ts";
import { messageCount } from "./topology-methods.ts";

/** A channel's last `basic.get`. A client that polls sends the same frame again, which is then not decoded. */
export class Poll {
  readonly method: Method<"basic.get">;
  readonly queueId: QueueId;
  readonly tally: Tally;
  /** The message that a node last handed over. Undefined under `no_ack`. */
  delivery: Delivery | undefined;
  private readonly channel: Channel;
  private readonly frame: Buffer;

  /** The method must name its queue. */
  constructor(channel: Channel, method: Method<"basic.get">) {
    const { hub, client } = channel;
    const frame = encodeMethod(channel.number, method);
    this.channel = channel;
    const polled = (channel.polled ??= new Set()).add(method.queue);
    if (polled.size > REMEMBERED_DECLARES) polled.delete(polled.values().next().value!);
    this.method = method;
    this.frame = keep(frame, 0, frame.length);
    this.queueId = new QueueId(client.vhost, method.queue);
    this.tally = hub.tallies.of(client.vhost, method.queue);
  }

  isAt(bytes: Buffer, start: number, end: number): boolean {
    const { frame } = this;
    if (end - start !== frame.length) return false;
    for (let index = 0; index < frame.length; index++)
      if (bytes[start + index] !== frame[index]) return false;
    return true;
  }

  isOpenOn(node: Node): boolean {
    const { hub, client } = this.channel;
    return !hub.isShut(client.vhost, this.method.queue, node);
  }

  /** A message whose lane has gone is back in its queue, unless it was taken for good. */
  holdsMessage(call: Call | undefined): boolean {
    return !!call?.message && (this.method.noAck || call.lane.state === "open");
  }

  readonly request = (lane: Lane): Call => {
    const { changes } = lane.node;
    this.channel.consumers.plan.passGlobal(lane);
    const onDone = (call: Call): void => {
      this.note(call, changes);
      // Listed at once, so that no `multiple` ack can cover it while the counts come in.
      if (call.reply?.name === "basic.get-ok" && !this.method.noAck)
        this.delivery = new Delivery(lane, call.reply.deliveryTag, undefined, this.method.queue);
    };
    return lane.call(this.method, onDone, this.frame);
  };

  /** `changes` are the node's from before it was asked. */
  note(call: Call, changes: number): void {
    const atMs = this.channel.hub.host.clockMs();
    this.tally.note(call.lane.node, { messages: messageCount(call), atMs, changes });
  }
}
