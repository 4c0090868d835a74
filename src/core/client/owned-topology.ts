import type { Method } from "../../amqp/methods.ts";
import { passiveDeclare, passiveExchange } from "../../amqp/passive.ts";
import { type CloseReason, reason } from "../../amqp/refusal.ts";
import { decodeTable, findField } from "../../amqp/tables.ts";
import { askAside } from "../channel/ask.ts";
import type { AcceptedChange } from "../host.ts";
import type { Call, Task } from "../upstream/call.ts";
import type { Client } from "./client.ts";
import type { Consumer } from "../consume/consumer.ts";
import { exchangeRoute, queueRoute } from "../layout.ts";
import type { Target } from "../publish/publisher.ts";
import type { Lane } from "../upstream/lane.ts";
import { CACHE_ENTRIES, CHECK_WAIT_MS, CHECKED_DECLARES, REMEMBERED_DECLARES } from "../limits.ts";
import type { Link } from "../upstream/link.ts";

type Binding = Method<"queue.bind" | "exchange.bind">;

interface Declared<Declare> {
  readonly method: Declare;
  /** Those that lead to it. */
  readonly bindings: Map<string, Binding>;
}

export interface OwnQueue {
  readonly method: Method<"queue.declare">;
  readonly bindings: readonly Method<"queue.bind">[];
}

function sourceOf(
  binding: Method<"queue.bind" | "queue.unbind" | "exchange.bind" | "exchange.unbind">,
): string {
  return "source" in binding ? binding.source : binding.exchange;
}

/** The topology that a client declared and that a broker forgets with the link or with a restart. */
export class OwnedTopology {
  /** It has declared something that would not survive a restart of every broker. */
  hasTransient = false;
  /** Its links hold, or held, exclusive queues, and so cannot serve another client. */
  everExclusive = false;
  private readonly client: Client;
  private readonly exclusive = new Map<string, Declared<Method<"queue.declare">>>();
  private readonly shared = new Map<string, Declared<Method<"queue.declare">>>();
  private readonly exchanges = new Map<string, Declared<Method<"exchange.declare">>>();
  /** A passive declare for each queue and exchange that it lately declared, and so takes to exist. */
  private readonly checks = new Map<string, Method>();
  private exclusiveChanges = 0;
  /** No check can show that a binding is still there, once others have declared its ends again. */
  private hasPassingBinding = false;
  /** The routes that it has published by since it was moved to another broker, for as long as the first is away. */
  checkedRoutes: Set<string> | undefined;

  constructor(client: Client) {
    this.client = client;
  }

  get hasExclusive(): boolean {
    return this.exclusive.size > 0;
  }

  /** Whether a broker deletes one of its queues, messages and all, when its link breaks. */
  get diesWithLink(): boolean {
    const { hub, vhost, consumedQueues } = this.client;
    const isAutoDelete = (queue: string): boolean | undefined =>
      this.shared.get(queue)?.method.autoDelete ?? hub.catalog.queue(vhost, queue)?.autoDelete;
    return this.hasExclusive || consumedQueues.some(isAutoDelete);
  }

  /** What the client loses with its link, with that link's broker of a cluster, or with all of the node. */
  lostWith(failure: "link" | "broker" | "node"): string | undefined {
    if (this.diesWithLink) return "deleted this connection's exclusive and auto-delete queues there";
    if ([...this.client.channels].some(({ consumers }) => consumers.all.some(({ noAck }) => noAck)))
      return "may have lost messages on their way to a no_ack consumer";
    if (failure === "node" && this.hasPassingBinding) return "may have cost it a binding: bind again";
    const isForgotten = failure === "node" ? this.hasTransient : failure === "broker" && this.shared.size > 0;
    return isForgotten ? "may mean a restart: declare non-durable topology again" : undefined;
  }

  private consumedShared(): Declared<Method<"queue.declare">>[] {
    return [...this.shared.values()].filter(({ method }) => this.client.consumes(method.queue));
  }

  private queue(name: string): Declared<Method<"queue.declare">> | undefined {
    return this.exclusive.get(name) ?? this.shared.get(name);
  }

  /** Notes a change that the home has accepted from this client. */
  accepted(method: Method): void {
    if (this.lifeOf(method) === "exclusive" && !("passive" in method && method.passive))
      this.exclusiveChanges++;
    if (this.client.hub.isLone) this.noteBelief(method);
    switch (method.name) {
      case "queue.declare":
        if (method.passive || (method.durable && !method.exclusive && !method.autoDelete)) return;
        this.everExclusive ||= method.exclusive;
        return this.remember(method.exclusive ? this.exclusive : this.shared, method.queue, method);
      case "exchange.declare":
        if (!method.durable || method.autoDelete) this.remember(this.exchanges, method.exchange, method);
        return;
      case "queue.delete":
        this.exclusive.delete(method.queue);
        this.shared.delete(method.queue);
        return;
      case "queue.bind":
      case "queue.unbind":
      case "exchange.bind":
      case "exchange.unbind": {
        const source = sourceOf(method);
        // The order of the arguments makes no other binding.
        const fields = Array.from(decodeTable(method.arguments), ([name, { type, value }]) =>
          JSON.stringify([name, type, value.toString("latin1")]),
        );
        const key = JSON.stringify([source, method.routingKey, fields.sort()]);
        const target = "queue" in method ? this.queue(method.queue) : this.exchanges.get(method.destination);
        if (method.name !== "queue.bind" && method.name !== "exchange.bind")
          return void target?.bindings.delete(key);
        target?.bindings.set(key, method);
        this.hasPassingBinding ||= !this.client.hub.catalog.lasts(this.client.vhost, method);
        return;
      }
      default:
    }
  }

  private noteBelief(method: Method): void {
    const { checks } = this;
    if (method.name === "queue.declare") checks.set(`q${method.queue}`, passiveDeclare(method.queue));
    else if (method.name === "exchange.declare")
      checks.set(`x${method.exchange}`, passiveExchange(method.exchange));
    else if (method.name === "queue.delete") checks.delete(`q${method.queue}`);
    else if (method.name === "exchange.delete") checks.delete(`x${method.exchange}`);
    if (checks.size > CHECKED_DECLARES) checks.delete(checks.keys().next().value!);
  }

  /** What lasts may have gone too: it expired, its broker is away, or that came back with an empty disk. */
  private *checkBeliefs(link: Link): Task<undefined> {
    const { hub } = this.client;
    const { isCluster } = link.node.brokers;
    if (isCluster) this.checkedRoutes = new Set();
    const lane = this.check(link, [...this.checks.values()], "declare again what has gone");
    const untilMs = isCluster ? hub.nowMs + CHECK_WAIT_MS : Infinity;
    while (lane?.state === "open" && hub.nowMs < untilMs) yield;
  }

  /** The broker that it was moved off has stopped. What has merely gone is no loss of that broker's. */
  checkAway(link: Link): void {
    this.checkedRoutes = new Set();
    this.check(link, [...this.checks.values()], "declare again what is away", /- no (queue|exchange) '/);
  }

  /** A cluster drops what is published to a classic queue whose broker is away, and may even confirm it. */
  checkRoute(link: Link, { exchange, routingKey }: Target): void {
    const { hub, vhost } = this.client;
    const routes = this.checkedRoutes!;
    const route = exchange === "" ? queueRoute(routingKey) : exchangeRoute(exchange);
    if (routes.size >= CACHE_ENTRIES || !link.node.brokers.mayLackOne(hub.nowMs))
      this.checkedRoutes = undefined;
    if (!this.checkedRoutes || routes.has(route)) return;
    routes.add(route);
    const queues = hub.catalog.lastingClassic(vhost, exchange, routingKey).slice(0, CHECKED_DECLARES);
    // One that does not exist is no loss of this failure's.
    this.check(link, queues.map(passiveDeclare), "a queue that it publishes to is away", /- no queue '/);
  }

  /** Closes the client if one of these finds nothing, unless the broker's words are `excused`. */
  private check(link: Link, checks: readonly Method[], why: string, excused?: RegExp): Lane | undefined {
    const { client } = this;
    const wake = (): void => client.wake();
    const lane = checks.length > 0 ? link.openLane(0xffff, { wake }) : undefined;
    let awaited = checks.length;
    for (const check of checks) {
      lane?.call(check, ({ refusal }) => {
        if (refusal?.replyCode === 404 && !excused?.test(refusal.replyText))
          client.dismiss(reason("CONNECTION_FORCED", `${why}: ${refusal.replyText}`));
        if (--awaited === 0) lane.close({ wake });
      });
    }
    return lane;
  }

  private remember<Declare>(all: Map<string, Declared<Declare>>, name: string, method: Declare): void {
    this.hasTransient = true;
    all.set(name, { method, bindings: all.get(name)?.bindings ?? new Map() });
    if (all.size > REMEMBERED_DECLARES && (all as unknown) !== this.exclusive)
      all.delete(all.keys().next().value!);
  }

  /** Any client's delete takes this one's bindings with it. */
  exchangeDeleted(exchange: string): void {
    this.exchanges.delete(exchange);
    for (const all of [this.exclusive, this.shared, this.exchanges]) {
      for (const { bindings } of all.values()) {
        for (const [key, binding] of bindings) if (sourceOf(binding) === exchange) bindings.delete(key);
      }
    }
  }

  /** How long what a change concerns will last, as far as this client's own declares tell. Ask before `accepted`. */
  lifeOf(method: Method): AcceptedChange["life"] {
    if (method.name === "queue.declare" && method.exclusive) return "exclusive";
    if ("durable" in method)
      return method.durable && !method.autoDelete && !findField(method.arguments, "x-expires")
        ? "lasting"
        : "temporary";
    if ("queue" in method && this.exclusive.has(method.queue)) return "exclusive";
    const ends = [
      "queue" in method && this.shared.has(method.queue),
      ...["exchange", "source", "destination"].map((end) =>
        this.exchanges.has((method as Record<string, unknown>)[end] as string),
      ),
    ];
    return ends.includes(true) ? "temporary" : "lasting";
  }

  /** A temporary queue, as it declared and bound that. */
  declared(name: string): OwnQueue | undefined {
    const queue = this.queue(name);
    return (
      queue && { method: queue.method, bindings: [...queue.bindings.values()] as Method<"queue.bind">[] }
    );
  }

  exclusives(): OwnQueue[] {
    return Array.from(this.exclusive.keys(), (name) => this.declared(name)!);
  }

  isExclusive(queue: string): boolean {
    return this.exclusive.has(queue);
  }

  /** Whether a node deletes one of its exclusive queues when these consumers go. Sync cannot bring that back. */
  diesWith(consumers: Iterable<Consumer>): boolean {
    return [...consumers].some(({ queue }) => this.exclusive.get(queue)?.method.autoDelete);
  }

  consumerEnded(queue: string): void {
    if (!this.queue(queue)?.method.autoDelete || this.client.consumes(queue)) return;
    this.exclusive.delete(queue);
    this.shared.delete(queue);
    this.checks.delete(`q${queue}`);
  }

  /** A client does not wait for a slow node, so it may declare more meanwhile. */
  private *toRestore(onHome: boolean): Generator<Declared<Method<"queue.declare">>> {
    for (let done = -1; done !== this.exclusiveChanges;) {
      done = this.exclusiveChanges;
      yield* [...this.exclusive.values(), ...(onHome ? this.consumedShared() : [])];
    }
  }

  /**
   * Declares it on a new link, and returns the node's refusal if there is one. Sync brings shared queues
   * to the other nodes, from the home; only the home itself, on a new broker of its cluster, needs them from here.
   */
  *restore(link: Link, isRebuilt: boolean): Task<CloseReason | undefined> {
    const { hub, links, writable } = this.client;
    // The link of a client that has gone only carries its last publishes.
    if (!writable) return undefined;
    // A client of the only node that would have something to restore has been closed instead.
    if (isRebuilt && hub.isLone) return yield* this.checkBeliefs(link);
    const wake = (): void => this.client.wake();
    const isGoneFromHome = function* (check: Method): Task<boolean> {
      const home = hub.home && hub.home !== link.node ? links.usable(hub.home) : undefined;
      if (!home) return false;
      // The joining node must not wait for a link that is not being read.
      for (const task = askAside(home, check, wake); home.blocked === undefined && !home.wire.paused; yield) {
        const step = task.next();
        if (step.done) return step.value?.refusal?.replyCode === 404;
      }
      return false;
    };
    const send = (method: Method): Task<Call | undefined> => askAside(link, method, wake);
    const restoredExchanges = new Set<string>();

    for (const queue of this.toRestore(link.node === hub.home)) {
      const name = queue.method.queue;
      // It may have expired, or an operator may have deleted it.
      if (yield* isGoneFromHome(passiveDeclare(name))) this.exclusive.delete(name);
      if (!this.queue(name)) continue;
      const refusal = (yield* send(queue.method))?.refusal;
      if (refusal) return refusal;
      const targets: Declared<unknown>[] = [queue];
      for (const { bindings } of targets) {
        for (const [key, binding] of bindings) {
          const source = sourceOf(binding);
          const exchange = link.node === hub.home ? this.exchanges.get(source) : undefined;
          if (exchange && !restoredExchanges.has(source)) {
            restoredExchanges.add(source);
            targets.push(exchange);
            yield* send(exchange.method);
          }
          const refused = bindings.has(key) ? (yield* send(binding))?.refusal : undefined;
          if (!refused || !this.queue(name)) continue;
          if (!(yield* isGoneFromHome(passiveExchange(source)))) return refused;
          bindings.delete(key);
        }
      }
    }
    return undefined;
  }
}
