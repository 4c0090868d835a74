import { Fifo } from "../../support/fifo.ts";
import { COMMAND_OVERHEAD_BYTES, REMOVAL_WAIT_MS } from "../limits.ts";
import type { Task } from "../upstream/call.ts";
import type { Lane } from "../upstream/lane.ts";
import type { Node } from "../upstream/node.ts";
import type { Disposition } from "../wire.ts";

interface OrderedChannel {
  readonly hub: { readonly home: Node | undefined; readonly nowMs: number };
  readonly client: { hold(sizeBytes: number): void; release(sizeBytes: number): void };
  readonly lanes: ReadonlyMap<Node, Lane>;
  readonly publisher: {
    readonly pending: number;
    readonly isWaiting: boolean;
    readonly hasAbandoned: boolean;
  };
}

/** A lane's publishes up to this sequence number. */
interface Mark {
  readonly lane: Lane;
  readonly sequence: number;
}

/** An ack, nack or reject that waits until other nodes have taken the publishes before it. */
interface Held {
  readonly lane: Lane;
  readonly tag: number;
  readonly disposition: Disposition;
  marks: readonly Mark[];
}

/** Ends a method that follows a refused command, with no effect and no answer. */
export class Voided extends Error {}

const isOpen = ({ lane, sequence }: Mark): boolean => lane.taken < sequence;
const isLost = (mark: Mark): boolean => isOpen(mark) && mark.lane.state !== "open";

/**
 * Keeps a channel's commands in order over all nodes. A node does so for its own lane: it ignores all that
 * follows a publish it refuses. So a command waits only for the publishes that went to other nodes, and only
 * until they are taken, which is a round trip. A confirm may take much longer, or never come.
 */
export class Order {
  /** A command was refused, so those behind it are void. */
  refused = false;
  private readonly channel: OrderedChannel;
  private readonly held = new Fifo<Held>();

  constructor(channel: OrderedChannel) {
    this.channel = channel;
  }

  get isHolding(): boolean {
    return this.held.length > 0;
  }

  private get isVoid(): boolean {
    return this.refused || this.channel.publisher.hasAbandoned;
  }

  /** Whether a method may go to `node` now or, with no node, be answered. Throws if it never may. */
  allows(node?: Node): boolean {
    if (this.isVoid) throw new Voided();
    return this.hasCaughtUp(node);
  }

  /** Waits until an error may be raised: an earlier command's own would come first. */
  *beforeRefusal(): Task {
    while (!this.refused && !this.hasCaughtUp(undefined)) yield;
    if (this.refused) throw new Voided();
  }

  /** Until it is confirmed a publish may be replayed, and would then miss its route or outlive its purge. */
  *beforeRemoval(): Task {
    const { hub, lanes, publisher } = this.channel;
    const untilMs = hub.nowMs + REMOVAL_WAIT_MS;
    for (; hub.nowMs < untilMs && !this.refused; yield) {
      const unconfirmed = [...lanes.values()].filter(
        (lane) => lane.publishes.size > 0 && !this.isExcused(lane),
      );
      for (const { link } of unconfirmed) link.awaited();
      if (unconfirmed.length === 0 && !publisher.isWaiting) return;
    }
  }

  /** An alarm on a node other than the home must not stop every method of a client that has spread to it. */
  private isExcused(lane: Lane): boolean {
    return lane.link.blocked !== undefined && lane.node !== this.channel.hub.home;
  }

  private hasCaughtUp(except: Node | undefined): boolean {
    const { lanes, publisher } = this.channel;
    let caughtUp = !this.isHolding && !publisher.isWaiting;
    if (publisher.pending === 0) return caughtUp;
    for (const lane of lanes.values()) {
      if (lane.node === except || lane.taken === lane.sent || this.isExcused(lane)) continue;
      lane.askTaken();
      lane.link.awaited();
      caughtUp = false;
    }
    return caughtUp;
  }

  /** Passes a client's ack, nack or reject to its node, now or once it is safe. The commands behind it go on. */
  settle(lane: Lane, tag: number, disposition: Disposition): void {
    if (this.isVoid || lane.state !== "open") return;
    if (disposition !== "ack") lane.hasGivenBack = true;
    if (this.channel.publisher.pending === 0 && !this.isHolding) return lane.settle(tag, disposition);
    const marks = this.mark(lane);
    if (marks.length === 0 && lane.heldSettlements === 0) return lane.settle(tag, disposition);
    this.held.push({ lane, tag, disposition, marks });
    lane.heldSettlements++;
    this.channel.client.hold(COMMAND_OVERHEAD_BYTES);
  }

  /** Each mark gets its own question, so that a later publish's refusal cannot hide the answer. */
  private mark(except: Lane): Mark[] {
    const marks: Mark[] = [];
    for (const lane of this.channel.lanes.values()) {
      if (lane === except || lane.taken === lane.sent) continue;
      lane.askTaken();
      marks.push({ lane, sequence: lane.sent });
    }
    return marks;
  }

  /** Sends the held settlements whose turn has come. */
  release(): void {
    for (let next = this.held.peek(); next; next = this.held.peek()) {
      if (next.marks.some(isLost)) {
        if (this.isVoid) return this.dropHeld();
        // Those publishes are being replayed, and another node has yet to take them.
        if (this.channel.publisher.isWaiting) return;
        next.marks = this.mark(next.lane);
      }
      const open = next.marks.filter(isOpen);
      for (const { lane } of open) lane.link.awaited();
      if (open.length > 0) return;
      this.forget(this.held.shift()!);
      next.lane.settle(next.tag, next.disposition);
    }
  }

  /** Their messages go back to their queues as the lanes close. */
  dropHeld(): void {
    for (const held of this.held.extract()) {
      this.forget(held);
      held.lane.isLost ||= !this.isVoid;
    }
  }

  private forget({ lane }: Held): void {
    lane.heldSettlements--;
    this.channel.client.release(COMMAND_OVERHEAD_BYTES);
  }
}
