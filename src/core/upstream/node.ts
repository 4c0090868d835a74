import type { NodeMode } from "../fleet-view.ts";
import { Habits } from "./habits.ts";
import { Brokers } from "./brokers.ts";

/** One node as the core sees it: the fleet's word on it, and this proxy's traffic to it. */
export class Node {
  readonly name: string;
  id = "";
  /** The id, hashed, for rendezvous hashing. */
  seed = 0;
  mode: NodeMode = "down";
  /** It has never joined. Whatever it refuses keeps it out, and costs no client its connection. */
  isNew = false;
  isSlow = false;
  isDrained = false;
  /** It has the non-durable topology of this proxy's clients: it has been up, and has missed none of that since. */
  hasTransients = false;
  /** Unbinds and deletes that were sent to it, and that no client waits for. */
  lateRemovals = 0;
  readonly habits: Habits = new Habits();
  /** The fleet's generation of it. */
  generation = -1;
  /** How often the only node has been away, and so may have restarted. */
  absences = 0;
  /** While the only node is away, broken links take turns to try it. Undefined once it has greeted one. */
  nextTryAtMs: number | undefined;
  readonly brokers = new Brokers();
  /** Publishes sent and not yet settled. */
  unconfirmed = 0;
  published = 0;
  delivered = 0;
  /** Rises whenever this proxy may have changed a queue's depth there, other than by `basic.get`. */
  changes = 0;
  links = 0;
  /** Logins under way, and who waits for a turn. */
  logins = 0;
  readonly awaitingLogin = new Set<{ wake(): void }>();

  constructor(name: string) {
    this.name = name;
  }

  get lacksGlobalQos(): boolean {
    return this.habits.lacksGlobalQos;
  }

  /** Whether an answer to a client waits for it. */
  get isAwaited(): boolean {
    return !this.isSlow && !this.isDrained;
  }

  get takesPublishes(): boolean {
    return this.mode === "up" || this.mode === "blocked";
  }
}

/** The nodes, as the fleet last described them. */
export interface Nodes {
  readonly nodes: readonly Node[];
  readonly home: Node | undefined;
  /** There is one node, which is the home whatever the fleet says: only a client's own link can show otherwise. */
  readonly isLone: boolean;
  /** The fleet knows of no node that can serve. */
  readonly isOut: boolean;
  /** Nodes that are not down. */
  readonly reachableCount: number;
  /** A node does not match the home. It takes no publishes from this moment until the fleet says so. */
  disagree(node: Node, why: string): void;
}
