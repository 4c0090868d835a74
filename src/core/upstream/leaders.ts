import { isSureCount, passiveDeclare } from "../../amqp/passive.ts";
import type { Context } from "../context.ts";
import type { Lane, LaneOwner } from "./lane.ts";

interface AskingLink {
  readonly owner: { wake(): void };
  openLane(preferred: number, owner: LaneOwner): Lane | undefined;
}

/**
 * Finds out whether one link's broker knows a leader that answers, for each queue that is to be consumed.
 *
 * A consume that was sent to a silent leader cannot be taken back. It succeeds a minute later, is handed messages,
 * and spends a delivery of each as its lane closes. A passive declare goes to the same leader, but gives it
 * only 250 ms, and then counts no messages and no consumers.
 */
export class Leaders {
  /** The failure that its answers came after. */
  readonly silentAtMs: number;
  private readonly hub: Context;
  private readonly link: AskingLink;
  private readonly queues = new Map<string, "asked" | "answers">();

  constructor(hub: Context, link: AskingLink, silentAtMs: number) {
    this.silentAtMs = silentAtMs;
    this.hub = hub;
    this.link = link;
  }

  /** If not, the link's owner is woken when it is worth asking again. */
  answers(queue: string): boolean {
    if (!this.queues.has(queue)) this.ask(queue);
    return this.queues.get(queue) === "answers";
  }

  /** Each question has its own lane: a classic queue on the silent broker holds it up, and a missing one closes it. */
  private ask(queue: string): void {
    const { hub, link, queues } = this;
    const lane = link.openLane(0xffff, { wake: () => link.owner.wake() });
    const askedAtMs = hub.host.clockMs();
    queues.set(queue, lane ? "asked" : "answers");
    lane?.call(passiveDeclare(queue), ({ reply, refusal }) => {
      const tookMs = hub.host.clockMs() - askedAtMs;
      if (refusal || (reply?.name === "queue.declare-ok" && isSureCount(reply, tookMs)))
        queues.set(queue, "answers");
      else queues.delete(queue);
      lane.close({ wake: () => link.owner.wake() });
    });
  }
}
