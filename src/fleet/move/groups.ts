/** Finds the connected parts of each vhost's routing. Pure. */

import type { PolicyDefinition, Topology } from "../../core/fleet-view.ts";
import { exchangeRoute, queueRoute } from "../../core/layout.ts";
import type { Arguments } from "../../translation/dialect.ts";
import { settingsOf } from "../../translation/policies.ts";

/** How many rows are worked on before traffic gets the event loop back. */
const SLICE_ROWS = 500;
/** Of a quorum queue on RabbitMQ 4. */
const DEFAULT_DELIVERY_LIMIT = 20;

export interface GroupQueue {
  readonly name: string;
  readonly stream: boolean;
  /** It has a length limit or priorities, which two nodes would each apply for themselves. */
  readonly limited: boolean;
  /** It has a length limit, at which it drops its first messages. */
  readonly dropsHead: boolean;
  /** It surely has room for this many messages. */
  readonly room: number;
  /** How long a message can wait in it. */
  readonly ttlMs: number;
  readonly deadLetters: boolean;
  /** How often a message can be requeued. */
  readonly deliveryLimit: number;
  readonly autoDelete: boolean;
  readonly expires: boolean;
}

/** Exchanges and queues that bindings, alternate exchanges and dead-lettering join. The default exchange joins nothing. */
export interface Group {
  readonly vhost: string;
  readonly routes: readonly string[];
  /** Every queue that the routes reach, also those that pass by without joining anything. */
  readonly queues: readonly GroupQueue[];
}

export interface VhostGroups {
  readonly groups: readonly Group[];
  readonly byRoute: ReadonlyMap<string, Group>;
  readonly queues: ReadonlyMap<string, GroupQueue>;
}

export type Groups = ReadonlyMap<string, VhostGroups>;

type QueueRow = Topology["queues"][number];

/** Disjoint sets of one vhost's routes. */
class Routes {
  readonly queues = new Map<string, GroupQueue>();
  /** Queues that join nothing, with the exchanges that they are bound to. */
  readonly passing = new Map<string, Set<string>>();
  readonly parents = new Map<string, string>();

  root(route: string): string {
    let at = route;
    for (let parent = this.parents.get(at); parent !== at; parent = this.parents.get(at)) {
      const above = parent === undefined ? at : this.parents.get(parent)!;
      this.parents.set(at, above);
      at = above;
    }
    return at;
  }

  join(a: string, b: string): void {
    this.parents.set(this.root(b), this.root(a));
  }
}

/** `joins` is false for a queue that is only passing, and `breathe` lets other work run. `policyOf` is a broker's own word. */
export async function findGroups(
  topology: Topology,
  joins: (row: QueueRow, queue: GroupQueue) => boolean,
  breathe: () => Promise<void>,
  policyOf?: (row: QueueRow) => Arguments | undefined,
): Promise<Groups> {
  const lists = new Map<string, PolicyDefinition[][]>();
  const policiesIn = (vhost: string): PolicyDefinition[][] => {
    const all = [topology.policies, topology.operatorPolicies];
    if (!lists.has(vhost))
      lists.set(
        vhost,
        all.map((list) => list.filter((policy) => policy.vhost === vhost)),
      );
    return lists.get(vhost)!;
  };
  const vhosts = new Map<string, Routes>();
  const routesIn = (vhost: string): Routes =>
    vhosts.get(vhost) ?? vhosts.set(vhost, new Routes()).get(vhost)!;
  let rows = 0;
  const each = async <Row>(all: Iterable<Row>, work: (row: Row) => void): Promise<void> => {
    for (const row of all) {
      if (++rows % SLICE_ROWS === 0) await breathe();
      work(row);
    }
  };

  await each(topology.queues, (row) => {
    const { vhost, name } = row;
    const routes = routesIn(vhost);
    const policy = policyOf?.(row) ?? settingsOf(policiesIn(vhost), row.type ?? "classic", name);
    const setting = (key: string): unknown => row.arguments[`x-${key}`] ?? policy[key];
    const lowest = (key: string): number =>
      Math.min(Number(row.arguments[`x-${key}`] ?? Infinity), Number(policy[key] ?? Infinity));
    const limits = [row.arguments["x-delivery-limit"], policy["delivery-limit"]].flatMap((limit) =>
      limit === undefined ? [] : [Number(limit) < 0 ? Infinity : Number(limit)],
    );
    routes.queues.set(name, {
      name,
      stream: row.type === "stream",
      limited: ["max-length", "max-length-bytes", "max-priority"].some((key) => setting(key) !== undefined),
      dropsHead:
        (setting("max-length") ?? setting("max-length-bytes")) !== undefined &&
        (setting("overflow") ?? "drop-head") === "drop-head",
      room: setting("max-length-bytes") === undefined ? lowest("max-length") : 0,
      ttlMs: lowest("message-ttl"),
      deadLetters: setting("dead-letter-exchange") !== undefined,
      deliveryLimit: limits.length > 0 ? Math.min(...limits) : DEFAULT_DELIVERY_LIMIT,
      autoDelete: row.auto_delete === true,
      expires: setting("expires") !== undefined,
    });
    routes.root(queueRoute(name));
    if (!joins(row, routes.queues.get(name)!)) return void routes.passing.set(name, new Set());
    const [exchange, key] = [setting("dead-letter-exchange"), setting("dead-letter-routing-key")];
    if (exchange === "" && typeof key === "string") routes.join(queueRoute(name), queueRoute(key));
    else if (exchange && typeof exchange === "string") routes.join(queueRoute(name), exchangeRoute(exchange));
  });
  await each(topology.exchanges, ({ vhost, name, arguments: settings }) => {
    const key = "alternate-exchange";
    const alternate = settings[key] ?? settingsOf(policiesIn(vhost), "exchange", name)[key];
    routesIn(vhost).root(exchangeRoute(name));
    if (alternate && typeof alternate === "string")
      routesIn(vhost).join(exchangeRoute(name), exchangeRoute(alternate));
  });
  await each(topology.bindings, ({ vhost, source, destination, destination_type: kind }) => {
    if (source === "") return;
    const routes = routesIn(vhost);
    const passing = kind === "queue" ? routes.passing.get(destination) : undefined;
    if (passing) passing.add(routes.root(exchangeRoute(source)));
    else
      routes.join(
        exchangeRoute(source),
        kind === "queue" ? queueRoute(destination) : exchangeRoute(destination),
      );
  });

  const found = new Map<string, VhostGroups>();
  for (const [vhost, routes] of vhosts) {
    const groups: Group[] = [];
    const byRoute = new Map<string, { vhost: string; routes: string[]; queues: GroupQueue[] }>();
    await each(routes.parents.keys(), (route) => {
      const root = routes.root(route);
      if (!byRoute.has(root)) groups.push(byRoute.set(root, { vhost, routes: [], queues: [] }).get(root)!);
      byRoute.set(route, byRoute.get(root)!).get(route)!.routes.push(route);
    });
    await each(routes.queues.values(), (queue) => {
      const reaching = [queueRoute(queue.name), ...(routes.passing.get(queue.name) ?? [])];
      for (const group of new Set(reaching.map((route) => byRoute.get(route)!))) group.queues.push(queue);
    });
    found.set(vhost, { groups, byRoute, queues: routes.queues });
  }
  return found;
}

/** What people know a group by: its first exchange, or else its first queue. */
export function nameOf({ routes }: Group): string {
  const exchanges = routes.filter((route) => route.startsWith(exchangeRoute("")));
  const first = (exchanges.length > 0 ? exchanges : routes).reduce((a, b) => (a < b ? a : b));
  return `${exchanges.length > 0 ? "exchange" : "queue"} ${JSON.stringify(first.slice(1))}`;
}
