import { fromText, toText } from "../../amqp/text.ts";
import type { Context } from "../context.ts";
import { type Gate, type Layout, type Place, type RouteLoad, queueRoute } from "../layout.ts";
import { CACHE_ENTRIES, REPAIR_WAIT_MS } from "../limits.ts";
import type { Node, Nodes } from "../upstream/node.ts";
import { hashOf, type Placement, scoreOf } from "./placement.ts";

interface VhostTable {
  readonly place: Place;
  readonly routes: ReadonlyMap<string, Place>;
  readonly gates: ReadonlyMap<string | undefined, Gate>;
}

/** A layout, indexed by names in wire form. */
class Table {
  readonly layout: Layout;
  readonly vhosts = new Map<string, VhostTable>();

  constructor(layout: Layout) {
    this.layout = layout;
    for (const { name, place = layout.rest, groups, gates } of layout.vhosts) {
      this.vhosts.set(fromText(name), {
        place,
        routes: new Map(
          groups.flatMap((group) => group.routes.map((route) => [fromText(route), group.place])),
        ),
        gates: new Map(gates.map((gate) => [gate.queue && fromText(gate.queue), gate])),
      });
    }
  }

  placeOf(vhost: string, route: string): Place {
    const table = this.vhosts.get(vhost);
    return table ? (table.routes.get(route) ?? table.place) : this.layout.rest;
  }
}

/** Follows the fleet's layout: which node takes a publish, and where a queue is shut. Names are in wire form. */
export class Destinations {
  private readonly hub: Context & Nodes;
  private table = new Table({ rest: {}, vhosts: [], drains: [] });
  private hold: { readonly next: Table; readonly untilMs: number } | undefined;
  private drained = new Map<string, Set<string | undefined>>();
  private readonly servedAtMs = new WeakMap<Node, number>();
  private readonly seeds = new WeakMap<object, number[]>();
  private load: Map<string, Map<string, { publishes: number }>> | undefined;
  private loadEntries = 0;

  constructor(hub: Context & Nodes) {
    this.hub = hub;
  }

  set(layout: Layout, hold?: { readonly next: Layout; readonly forMs: number }): void {
    if (layout !== this.table.layout) this.table = new Table(layout);
    this.hold = hold && { next: new Table(hold.next), untilMs: this.hub.nowMs + hold.forMs };
    this.drained = new Map();
    for (const { node, vhost } of layout.drains)
      this.drained.set(node, (this.drained.get(node) ?? new Set<string>()).add(vhost && fromText(vhost)));
  }

  tick(): void {
    const { nodes, nowMs } = this.hub;
    if (this.hold && nowMs >= this.hold.untilMs) this.hold = undefined;
    for (const node of nodes) {
      if (node.takesPublishes) this.servedAtMs.set(node, nowMs);
      else if (node.mode !== "joining") this.servedAtMs.delete(node);
    }
  }

  /** Whether a publish's route can make a difference. If not, it need not be read. */
  minds(vhost: string): boolean {
    return this.load !== undefined || this.hold !== undefined || !!this.table.vhosts.get(vhost)?.routes.size;
  }

  /** Undefined while the publish has to wait. */
  nodeFor(vhost: string, route: string, placement: Exclude<Placement, "any">): Node | undefined {
    const node = this.choose(this.table.placeOf(vhost, route), placement);
    if (this.hold && node !== this.choose(this.hold.next.placeOf(vhost, route), placement)) return undefined;
    return node === this.hub.home || node?.takesPublishes ? node : undefined;
  }

  takesSpread(vhost: string, node: Node): boolean {
    const vhosts = this.drained.get(node.id);
    return !vhosts || !(vhosts.has(undefined) || vhosts.has(vhost));
  }

  private choose({ node, keys }: Place, placement: Exclude<Placement, "any">): Node | undefined {
    if (placement === "destination") return this.available(node) ?? this.hub.home;
    let best: Node | undefined;
    let bestScore = -Infinity;
    if (keys) {
      let seeds = this.seeds.get(keys);
      if (!seeds) this.seeds.set(keys, (seeds = keys.map(([id]) => hashOf(id))));
      for (let index = 0; index < keys.length; index++) {
        const score = scoreOf(placement, seeds[index]!);
        const taker = score > bestScore && this.available(keys[index]![1]);
        if (taker) [best, bestScore] = [taker, score];
      }
      if (best) return best;
    }
    for (const each of this.hub.nodes) {
      const score = scoreOf(placement, each.seed);
      if (score > bestScore && this.isAvailable(each)) [best, bestScore] = [each, score];
    }
    return best;
  }

  private available(id: string | undefined): Node | undefined {
    const node = id === undefined ? undefined : this.byId(id);
    return node && this.isAvailable(node) ? node : undefined;
  }

  /** Through a brief repair a node keeps its publishes, which wait: sent elsewhere, they would overtake others. */
  private isAvailable(node: Node): boolean {
    if (node.takesPublishes) return true;
    return (
      node.mode === "joining" && this.hub.nowMs - (this.servedAtMs.get(node) ?? -Infinity) < REPAIR_WAIT_MS
    );
  }

  private byId(id: string): Node | undefined {
    for (const node of this.hub.nodes) if (node.id === id) return node;
    return undefined;
  }

  private gateOf(vhost: string, queue: string): Gate | undefined {
    const table = this.table.vhosts.get(vhost);
    if (!table || table.gates.size === 0) return undefined;
    return (
      table.gates.get(queue) ?? (table.routes.has(queueRoute(queue)) ? undefined : table.gates.get(undefined))
    );
  }

  /** The node that a queue in a handover is read from. Once that is down, the queue is open everywhere. */
  firstNode(vhost: string, queue: string): Node | undefined {
    const gate = this.gateOf(vhost, queue);
    const first = gate && this.byId(gate.first);
    return first?.mode === "down" ? undefined : first;
  }

  /** Whether the queue's messages on this node must wait for older ones on another. */
  isShut(vhost: string, queue: string, node: Node): boolean {
    return this.gateOf(vhost, queue)?.shut === node.id && this.firstNode(vhost, queue) !== undefined;
  }

  /** Whether a consumer that would keep a seat on a shut node, and hold back what it got, must take none on this one. */
  isVacated(vhost: string, queue: string, node: Node): boolean {
    return this.gateOf(vhost, queue)?.isVacated === true && this.isShut(vhost, queue, node);
  }

  count(vhost: string, route: string): void {
    if (!this.load) return;
    const known = this.load.get(vhost)?.get(route);
    if (known) known.publishes++;
    else if (this.loadEntries++ < CACHE_ENTRIES)
      this.load.set(vhost, (this.load.get(vhost) ?? new Map()).set(route, { publishes: 1 }));
  }

  takeLoad(): RouteLoad[] {
    const load = [...(this.load ?? [])].flatMap(([vhost, routes]) =>
      Array.from(routes, ([route, { publishes }]) => ({
        vhost: toText(vhost),
        route: toText(route),
        publishes,
      })),
    );
    this.load = new Map();
    this.loadEntries = 0;
    return load;
  }
}
