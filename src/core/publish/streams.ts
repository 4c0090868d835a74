import { type Method, encodeMethod } from "../../amqp/methods.ts";
import { type CloseReason, reason } from "../../amqp/refusal.ts";
import { fromText, shortStringAt } from "../../amqp/text.ts";
import type { Context } from "../context.ts";
import type { StreamsView } from "../fleet-view.ts";
import { CACHE_ENTRIES } from "../limits.ts";
import type { Task } from "../upstream/call.ts";
import type { Node, Nodes } from "../upstream/node.ts";
import type { Catalog } from "./catalog.ts";
import type { Destinations } from "./destinations.ts";
import { EXCHANGE_OFFSET } from "./placement.ts";

interface StreamsHub extends Context, Nodes {
  readonly catalog: Catalog;
  readonly destinations: Destinations;
}

/**
 * Keeps each vhost's streams on one node, since every node numbers a stream's messages for itself. One node
 * for all of them lets a publish reach several. Names are in wire form.
 */
export class Streams {
  private readonly hub: StreamsHub;
  private placed = new Map<string, StreamsView[number]>();
  private readonly awaySinceMs = new Map<string, number>();
  /** Declares that the other proxies have heard since the topology was last read. */
  private readonly shared = new Set<string>();

  constructor(hub: StreamsHub) {
    this.hub = hub;
  }

  set(view: StreamsView): void {
    this.placed = new Map(view.map((entry) => [fromText(entry.vhost), entry]));
  }

  topologyRead(): void {
    this.shared.clear();
  }

  tick(): void {
    for (const vhost of this.awaySinceMs.keys()) {
      if (!this.placed.has(vhost) || this.takerOf(vhost)) this.awaySinceMs.delete(vhost);
    }
  }

  /** Where a vhost's first stream goes. */
  defaultNode(vhost: string): Node | undefined {
    return this.hub.destinations.nodeFor(vhost, "", "destination");
  }

  /** The node that has the vhost's streams, whatever its state. */
  nodeOf(vhost: string): Node | undefined {
    const { nodes } = this.hub;
    const entry = this.placed.get(vhost);
    if (nodes.length === 1) return nodes[0];
    return entry ? nodes.find(({ id }) => id === entry.node) : this.defaultNode(vhost);
  }

  /** The same, while it can take publishes. A drain does not stop them: they have nowhere else to go. */
  takerOf(vhost: string): Node | undefined {
    const node = this.nodeOf(vhost);
    const isKept = node?.mode === "draining" && this.placed.get(vhost)?.synced === true;
    return node?.takesPublishes || isKept ? node : undefined;
  }

  /** Whether the publish could reach a stream. */
  claims(vhost: string, bytes: Buffer, start: number): boolean {
    const { catalog } = this.hub;
    if (!catalog.hasStreams(vhost)) return false;
    const exchange = shortStringAt(bytes, start + EXCHANGE_OFFSET);
    const routingKey = exchange === "" ? shortStringAt(bytes, start + EXCHANGE_OFFSET + 1) : "";
    return catalog.reachesAny("stream", vhost, exchange, routingKey);
  }

  /** For a publish that finds no taker: why it is to wait no longer, once that is so. */
  refusal(vhost: string): CloseReason | undefined {
    const { nowMs, settings } = this.hub;
    const sinceMs = this.awaySinceMs.get(vhost) ?? nowMs;
    this.awaySinceMs.set(vhost, sinceMs);
    if (nowMs - sinceMs < settings.holdForMs) return undefined;
    const node = this.nodeOf(vhost);
    const where = node ? `node ${node.name}, which is not up` : "a node that is not in this proxy's config";
    return reason("CONNECTION_FORCED", `a publish could reach a stream, and this vhost's are on ${where}`);
  }

  /** Waits until every proxy knows of a new way into a stream. One that did not would publish to another copy. */
  *share(vhost: string, method: Method, wake: () => void): Task {
    const { catalog, host, nodes } = this.hub;
    if (nodes.length === 1 || !catalog.hasStreams(vhost) || !this.leadsToStream(vhost, method)) return;
    const bytes = encodeMethod(0, method);
    const key = `${vhost.length} ${vhost}${bytes.toString("latin1")}`;
    let done = this.shared.has(key);
    if (!done) {
      host.shareStream(vhost, bytes, () => {
        done = true;
        if (this.shared.size < CACHE_ENTRIES) this.shared.add(key);
        wake();
      });
    }
    for (; ; yield) if (done) return;
  }

  private leadsToStream(vhost: string, method: Method): boolean {
    const reaches = (exchange: string, key = ""): boolean =>
      this.hub.catalog.reachesAny("stream", vhost, exchange, key);
    if (method.name === "queue.bind") return reaches("", method.queue);
    if (method.name === "exchange.bind") return reaches(method.destination);
    if (method.name === "queue.declare") return !method.passive && reaches("", method.queue);
    return method.name === "exchange.declare" && reaches(method.exchange);
  }
}
