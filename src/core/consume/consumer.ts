import type { Method } from "../../amqp/methods.ts";
import { Fifo } from "../../support/fifo.ts";
import type { ConsumingChannel } from "./needs.ts";
import type { Delivery } from "./deliveries.ts";
import type { Lane } from "../upstream/lane.ts";
import { DEEP_WINDOW } from "../limits.ts";
import type { Node } from "../upstream/node.ts";
import { REPLY_QUEUE } from "../publish/reply-address.ts";

export interface Failure {
  readonly sinceMs: number;
  readonly text: string;
  retryAtMs: number;
  /** The node has since shown that it has the queue. */
  queueSeen: boolean;
}

/** What a client asked for with one `basic.consume`. It runs on every node. */
export class Consumer {
  readonly channel: ConsumingChannel;
  readonly method: Method<"basic.consume">;
  readonly tag: string;
  readonly queue: string;
  readonly noAck: boolean;
  /** Direct replies use up no delivery tag. */
  readonly takesReplies: boolean;
  /** The channel's per-consumer limit when it began; 0 for none. */
  readonly prefetch: number;
  /** A quorum queue refuses a consumer that begins under a global limit, but not one that began before it. */
  readonly beganUnderGlobal: boolean;
  /** Its prefetch is small, or it takes replies, so every delay to a delivery slows it. */
  readonly waitsInStep: boolean;
  /** `stopping`: cancelled on the nodes, while the client still takes what is on its way. */
  state: "active" | "stopping" | "ended" = "active";
  /** Deliveries that the client has and has not settled. */
  unacked = 0;
  readonly parked = new Fifo<Delivery>();
  nextParkedCheckMs = 0;
  /** Nodes that have refused or cancelled it. */
  failures: Map<Node, Failure> | undefined;
  /** Lanes that have not yet answered its `basic.consume`. */
  startingOn: Lane[] = [];

  constructor(channel: ConsumingChannel, method: Method<"basic.consume">) {
    this.channel = channel;
    this.method = method;
    this.tag = method.consumerTag;
    this.queue = method.queue;
    this.noAck = method.noAck;
    this.takesReplies = method.queue === REPLY_QUEUE;
    this.prefetch = channel.deliveries.prefetch;
    this.waitsInStep = this.takesReplies || (!this.noAck && this.prefetch > 0 && this.prefetch < DEEP_WINDOW);
    this.beganUnderGlobal = channel.deliveries.globalPrefetch > 0;
  }
}
