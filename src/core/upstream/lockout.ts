import { type CloseReason, reason } from "../../amqp/refusal.ts";
import type { Context } from "../context.ts";
import { ATTACH_RETRY_MS, CACHE_ENTRIES, LOCKOUT_MS, LOCKOUT_RETRY_MS } from "../limits.ts";
import type { Node, Nodes } from "./node.ts";

export interface LockedOutClient {
  readonly vhost: string;
  readonly consumedQueues: readonly string[];
  readonly owned: { readonly hasExclusive: boolean };
}

/**
 * A node refuses the login of a client that is already connected: its password has changed, it is at its
 * connection limit, or the node has yet to hear of it. The node serves the others as before, and this client
 * goes on without it for as long as that loses nothing.
 */
export class Lockout {
  /** The node's own words, in wire form. */
  text = "";
  /** A publish is waiting that no other node can take. */
  isAwaited = false;
  private readonly hub: Context & Pick<Nodes, "home">;
  private readonly client: LockedOutClient;
  private readonly node: Node;
  private readonly sinceMs: number;
  private readonly graceMs: number;
  private readonly polled = new Set<string>();
  private strandedSinceMs: number | undefined;

  constructor(hub: Context & Pick<Nodes, "home">, client: LockedOutClient, node: Node, graceMs: number) {
    this.hub = hub;
    this.client = client;
    this.node = node;
    this.sinceMs = hub.nowMs;
    this.graceMs = graceMs;
  }

  /** Until then, the client's publishes for the node wait for it. */
  get hasLasted(): boolean {
    return this.hub.nowMs - this.sinceMs >= this.graceMs;
  }

  /** Ever less often, since failed logins fill a broker's log and can lock an account. */
  get retryInMs(): number {
    const elapsedMs = this.hub.nowMs - this.sinceMs;
    return this.hasLasted ? Math.min(elapsedMs, LOCKOUT_RETRY_MS) : ATTACH_RETRY_MS;
  }

  /** The client has used `basic.get` on the queue. */
  polls(queue: string): void {
    if (this.polled.size < CACHE_ENTRIES) this.polled.add(queue);
  }

  /** Why the client has to be closed, if it has. */
  verdict(): CloseReason | undefined {
    const need = this.need();
    return need !== undefined && this.hasLasted ? this.closeReason(need) : undefined;
  }

  closeReason(need: string): CloseReason {
    return reason(
      "CONNECTION_FORCED",
      `node ${this.node.name} ${need}, and refuses this login: ${this.text}`,
    );
  }

  private need(): string | undefined {
    const { hub, client, node } = this;
    if (node === hub.home) return "is the home";
    if (client.owned.hasExclusive) return "needs this connection's exclusive queues";
    if (this.isAwaited) return "must take one of this connection's publishes";
    const isStranded = [...client.consumedQueues, ...this.polled].some((queue) =>
      hub.host.hasReady?.(node.name, client.vhost, queue),
    );
    this.strandedSinceMs = isStranded ? (this.strandedSinceMs ?? hub.nowMs) : undefined;
    // Other consumers may be about to take them.
    const hasWaited = hub.nowMs - (this.strandedSinceMs ?? Infinity) >= LOCKOUT_MS;
    return hasWaited ? "holds messages for this connection" : undefined;
  }
}
