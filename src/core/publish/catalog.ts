import type { Method } from "../../amqp/methods.ts";
import { findField, isTrue, stringOf } from "../../amqp/tables.ts";
import { toText } from "../../amqp/text.ts";
import { queueKey } from "../../support/queue-key.ts";
import { isAtLeast, vhostOf } from "../../translation/dialect.ts";
import { meansClassic } from "../../translation/queues.ts";
import type { Topology } from "../fleet-view.ts";
import { isOutsidersQueue, type QueueName, queueRoute } from "../layout.ts";
import { CACHE_ENTRIES } from "../limits.ts";
import type { Node, Nodes } from "../upstream/node.ts";
import { indexInSlices, type QueueFacts, type Vhost, vhostIn } from "./routing.ts";
import { Uses } from "./uses.ts";

/** RabbitMQ reserves `amq.gen-`, and each node would pick another name. */
export const GENERATED_PREFIX = "warren.gen-";

/** Reads AMQP arguments as the management API would give them. */
function argumentsIn(table: Buffer): (key: string) => unknown {
  return (key) => {
    const field = findField(table, key);
    return field && (field.type === "t" ? isTrue(field) : toText(stringOf(field)));
  };
}

type QueueKind = "stream" | "temporary" | "limited" | "outsider";

const KINDS: Record<QueueKind, (queue: QueueFacts | undefined, name: string) => boolean> = {
  stream: (queue) => queue?.type === "stream",
  temporary: (queue) => queue?.isTemporary === true,
  limited: (queue) => queue?.hasLengthLimit === true,
  outsider: (_, name) => isOutsidersQueue(name),
};

export type Declaration = Method<"queue.declare" | "queue.bind" | "exchange.declare" | "exchange.bind">;

/**
 * The home's topology as last read, plus what this proxy's clients have declared since. Removals wait
 * for the next read: an entry too many only keeps a publish on the home.
 */
export class Catalog {
  /** Rises when an answer may have changed. */
  version = 0;
  /** Some vhost has a queue that only an outsider on one node reads. */
  hasOutsidersQueues = false;
  readonly uses: Uses = new Uses((vhost, name) => {
    return name.startsWith(GENERATED_PREFIX) || this.queue(vhost, name)?.autoDelete === true;
  });
  private vhosts = new Map<string, Vhost>();
  private read: Topology | undefined;
  private indexing:
    { readonly slices: Generator<void, Map<string, Vhost>>; readonly readAtMs: number } | undefined;
  private fresh = new Map<string, { vhost: string; method: Declaration; atMs: number }>();
  private consumedOutside = new Set<string>();
  private readonly answers = new Map<string, boolean>();
  private readonly fleet: Pick<Nodes, "nodes" | "home">;

  constructor(fleet: Pick<Nodes, "nodes" | "home">) {
    this.fleet = fleet;
  }

  /** `readAtMs` is when the read began: declares since then may be missing from it. */
  replace(topology: Topology, readAtMs: number): void {
    if (topology === this.read && (this.indexing || this.fresh.size === 0)) return;
    const isFirst = this.read === undefined;
    this.read = topology;
    this.indexing = { slices: indexInSlices(topology), readAtMs };
    // Until the first there is nothing to go by.
    do this.tick();
    while (isFirst && this.indexing);
  }

  /** A large topology is indexed a slice at a time, while the last one still answers. */
  tick(): void {
    const slice = this.indexing?.slices.next();
    if (!slice?.done) return;
    const { readAtMs } = this.indexing!;
    this.indexing = undefined;
    this.vhosts = slice.value;
    this.hasOutsidersQueues = [...this.vhosts.values()].some((vhost) => vhost.hasOutsidersQueues);
    for (const [key, { vhost, method, atMs }] of this.fresh) {
      if (atMs < readAtMs) this.fresh.delete(key);
      else this.apply(this.vhost(vhost), method);
    }
    this.changed();
  }

  /** The queues that outsiders consume, each on its own node only. */
  setConsumedOutside(queues: readonly QueueName[]): void {
    if (queues.length + this.consumedOutside.size === 0) return;
    this.consumedOutside = new Set(queues.map(queueKey));
    this.changed();
  }

  /** Notes what the home has just accepted. */
  declared(vhost: string, method: Declaration, atMs: number): void {
    const key = `${vhost.length} ${vhost}${describe(method)}`;
    if (this.fresh.size >= CACHE_ENTRIES && !this.fresh.has(key)) return;
    const previous = this.fresh.get(key)?.method;
    this.fresh.set(key, { vhost, method, atMs });
    // A queue may have been deleted and made again.
    const isAutoDelete = (each: Declaration): boolean => "autoDelete" in each && each.autoDelete;
    if (previous?.arguments.equals(method.arguments) && isAutoDelete(previous) === isAutoDelete(method))
      return;
    this.apply(this.vhost(vhost), method);
    this.changed();
  }

  private apply(vhost: Vhost, method: Declaration): void {
    if (method.name === "queue.declare") {
      const argument = argumentsIn(method.arguments);
      // Without the argument a queue gets its vhost's default type, which only a read reveals.
      const known = vhost.queues.get(method.queue);
      const type = argument("x-queue-type") === undefined && !known?.isTypeGuessed ? known?.type : undefined;
      vhost.addQueue(method.queue, type, method, argument);
    } else if (method.name === "exchange.declare")
      vhost.addExchange(method.exchange, method.durable && !method.autoDelete, argumentsIn(method.arguments));
    else if (method.name === "queue.bind") vhost.exchange(method.exchange).queues.add(method.queue);
    else vhost.exchange(method.source).exchanges.add(method.destination);
  }

  private vhost(name: string): Vhost {
    return vhostIn(this.vhosts, name);
  }

  changed(): void {
    this.version++;
    this.answers.clear();
  }

  queue(vhost: string, name: string): QueueFacts | undefined {
    return this.vhosts.get(vhost)?.queues.get(name);
  }

  /** Whether both ends of a binding are known to outlast a restart, and any time without clients. */
  lasts(vhost: string, binding: Method<"queue.bind" | "exchange.bind">): boolean {
    const isLasting = (exchange: string): boolean =>
      exchange.startsWith("amq.") || this.vhosts.get(vhost)?.lastingExchanges.has(exchange) === true;
    if (binding.name === "exchange.bind") return isLasting(binding.source) && isLasting(binding.destination);
    const queue = this.queue(vhost, binding.queue);
    return isLasting(binding.exchange) && queue?.isTemporary === false && queue.expiresMs === Infinity;
  }

  hasStreams(vhost: string): boolean {
    return this.vhosts.get(vhost)?.hasStreams === true;
  }

  /** Whether a publish could reach a queue of that kind. */
  reachesAny(kind: QueueKind, vhostName: string, exchange: string, routingKey: string): boolean {
    const key = `${kind}${vhostName.length} ${vhostName}${exchange === "" ? `q${routingKey}` : `x${exchange}`}`;
    return this.remembered(key, () => {
      const vhost = this.vhosts.get(vhostName);
      const names = vhost ? reached(vhost, exchange, routingKey) : [];
      return names.some((name) => KINDS[kind](vhost!.queues.get(name), name));
    });
  }

  /** False only if every queue that a publish could reach is known to be classic. */
  mayReachReplicated(vhostName: string, exchange: string, routingKey: string): boolean {
    const names = reached(this.vhost(vhostName), exchange, routingKey);
    const isClassic = (name: string): boolean => {
      const { type, isTemporary = false, isTypeGuessed } = this.queue(vhostName, name) ?? {};
      return isTemporary || (type === "classic" && !isTypeGuessed && !this.mayBeQuorum(vhostName, name));
    };
    return names.length === 0 || !names.every(isClassic);
  }

  /** The queues that a publish could reach, and that may be durable classic ones. */
  lastingClassic(vhostName: string, exchange: string, routingKey: string): string[] {
    const vhost = this.vhost(vhostName);
    return reached(vhost, exchange, routingKey).filter((name) => {
      const queue = vhost.queues.get(name);
      return queue ? queue.type === "classic" && !queue.isTemporary : !/^(amq|warren)\./.test(name);
    });
  }

  /** Whether a message that went by this route may be in the queue, or get there by dead-lettering. */
  reaches(vhostName: string, route: string, queue: string): boolean {
    const vhost = this.vhosts.get(vhostName);
    if (!vhost || this.indexing) return true;
    const name = route.slice(1);
    const names = route === queueRoute(name) ? reached(vhost, "", name) : reached(vhost, name, "");
    // Such a queue sends each message to the queue that its own routing key names.
    const leadsAnywhere = (each: QueueFacts | undefined): boolean =>
      each?.deadLetterExchange === "" && each.deadLetterKey === undefined;
    return names.some((each) => each === queue || leadsAnywhere(vhost.queues.get(each)));
  }

  private remembered(key: string, compute: () => boolean): boolean {
    let answer = this.answers.get(key);
    if (answer === undefined) {
      if (this.answers.size >= CACHE_ENTRIES) this.answers.clear();
      this.answers.set(key, (answer = compute()));
    }
    return answer;
  }

  /** Whether the vhost may default to quorum unseen: it is newer than the last read, and a lone node is seldom read. */
  isUnread(vhost: string): boolean {
    const { nodes } = this.fleet;
    const dialect = nodes.length === 1 && nodes[0]!.habits.dialect;
    return dialect && isAtLeast(dialect.broker, 3, 12) && !dialect.vhosts.has(toText(vhost));
  }

  /** Whether any node has the queue as a quorum queue, or would make it one. */
  mayBeQuorum(vhost: string, name: string): boolean {
    if (this.queue(vhost, name)?.type === "quorum") return true;
    return this.fleet.nodes.some((node) => this.mayBeQuorumOn(node, vhost, name));
  }

  /** Whether it is a quorum queue by translation alone, and has no delivery limit. */
  isConverted(vhost: string, name: string): boolean {
    const { nodes, home } = this.fleet;
    const facts = this.queue(vhost, name);
    if (!facts || facts.deliveryLimit < Infinity) return false;
    const types = nodes.flatMap(
      ({ habits }) => vhostOf(habits.dialect, toText(vhost)).queues.get(toText(name))?.declaredType ?? [],
    );
    if (types.length > 0) return types.every((type) => type === "classic");
    return facts.type === "classic" && !!home && meansClassic(home.habits.dialect, toText(vhost));
  }

  private mayBeQuorumOn({ habits }: Node, vhost: string, name: string): boolean {
    const { queues, defaultType } = vhostOf(habits.dialect, toText(vhost));
    const type = queues.get(toText(name))?.type ?? defaultType;
    return type === "quorum" || this.queue(vhost, name)?.type === "quorum";
  }

  /**
   * Whether every queue that the publish could reach is known, and works when spread. A quorum queue on
   * RabbitMQ 4 has priorities without asking for them, which matters to a publish that has one.
   */
  canSpread(vhostName: string, exchange: string, routingKey: string, hasPriority = false): boolean {
    const key = `${Number(hasPriority)}${vhostName.length} ${vhostName}${exchange === "" ? `q${routingKey}` : `x${exchange}`}`;
    return this.remembered(key, () => {
      const vhost = this.vhosts.get(vhostName);
      const ranks = (queue: string): boolean =>
        hasPriority &&
        this.fleet.nodes.some(
          (node) => isAtLeast(node.habits.dialect.broker, 4) && this.mayBeQuorumOn(node, vhostName, queue),
        );
      if (!vhost || (exchange !== "" && !vhost.exchanges.has(exchange))) return false;
      return reached(vhost, exchange, routingKey).every(
        (name) =>
          vhost.queues.get(name)?.needsOneNode === false &&
          !ranks(name) &&
          !this.consumedOutside.has(queueKey({ vhost: toText(vhostName), name: toText(name) })),
      );
    });
  }
}

function describe(method: Declaration): string {
  if (method.name === "queue.declare") return `q${method.queue}`;
  if (method.name === "exchange.declare") return `x${method.exchange}`;
  if (method.name === "queue.bind") return `b${method.exchange.length} ${method.exchange}${method.queue}`;
  return `e${method.source.length} ${method.source}${method.destination}`;
}

/** The queues that a publish could reach, by bindings whatever their keys, alternate exchanges and dead-lettering. */
function reached(vhost: Vhost, exchange: string, routingKey: string): string[] {
  const queues = new Set(exchange === "" ? [routingKey] : []);
  const exchanges = new Set(exchange === "" ? [] : [exchange]);
  for (let seen = 0; seen < queues.size + exchanges.size;) {
    seen = queues.size + exchanges.size;
    for (const name of exchanges) {
      const routes = vhost.exchanges.get(name);
      for (const next of routes?.exchanges ?? []) exchanges.add(next);
      for (const next of routes?.queues ?? []) queues.add(next);
    }
    for (const name of queues) {
      const { deadLetterExchange, deadLetterKey } = vhost.queues.get(name) ?? {};
      if (deadLetterExchange) exchanges.add(deadLetterExchange);
      else if (deadLetterExchange === "" && deadLetterKey !== undefined && vhost.queues.has(deadLetterKey)) {
        queues.add(deadLetterKey);
      }
    }
  }
  return [...queues];
}
