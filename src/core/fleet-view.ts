/** What the core is told about the fleet. The fleet decides; the core only follows. */

export type NodeMode =
  /** No links. Those that exist are dropped, and their publishes replayed elsewhere, unless it is the only node. */
  | "down"
  /** Links, topology and consumers, but no publishes: it may not yet route as the home does. */
  | "joining"
  | "up"
  /** As `up`, but under a resource alarm, so `by: message` traffic avoids it. */
  | "blocked"
  /** As `joining`, for a node that is being emptied or has been. */
  | "draining";

export interface NodeView {
  readonly name: string;
  /** The same on every proxy, letters and digits only. Keys hash on it and reply addresses carry it. */
  readonly id: string;
  readonly mode: NodeMode;
  /** Changes when the whole node may have restarted, so that no link to it is any good. */
  readonly generation: number;
  /** It has never joined, and so holds nothing that a client needs. */
  readonly isNew?: boolean | undefined;
  /** It answers far later than the home, so no client waits for it. */
  readonly isSlow?: boolean | undefined;
  /** It holds no messages and gets none, so no client waits for it. */
  readonly isDrained?: boolean | undefined;
  /** Absent for a single broker. */
  readonly cluster?: ClusterView | undefined;
}

export interface BrokerView {
  readonly address: string;
  /** Changes when it may have restarted. */
  readonly run: number;
  /** It is alive and not cut off from its cluster. */
  readonly isUsable: boolean;
  /** It answered a moment ago. */
  readonly isResponsive: boolean;
  /** An operator is about to stop it. */
  readonly isDrained?: boolean | undefined;
}

export interface ClusterView {
  readonly brokers: readonly BrokerView[];
  /** Some broker is left out that has not said so or closed its sockets, so its peers may not know yet. */
  readonly hasSilent: boolean;
  /** Set when an address may lead to any of several brokers: how long a link may then be silent. */
  readonly silenceMs?: number | undefined;
}

export interface FleetView {
  /** Absent for a lone node, which has no record. */
  readonly id?: string | undefined;
  /** An `up` or `blocked` node. Undefined means an outage, so a move must go straight from one to the next. */
  readonly home: string | undefined;
  /** Why there is no home, for the clients that are closed over it. */
  readonly reason: string;
  readonly nodes: readonly NodeView[];
}

/** The node, by its id, that has each vhost's streams. `synced` if it routes as the home does. */
export type StreamsView = readonly {
  readonly vhost: string;
  readonly node: string;
  readonly synced: boolean;
}[];

type Arguments = Readonly<Record<string, unknown>>;

export interface PolicyDefinition {
  readonly vhost: string;
  readonly pattern: string;
  readonly "apply-to": string;
  readonly priority: number;
  readonly definition: Arguments;
}

/** The home's topology, in the management API's own shape, exclusive queues included. */
export interface Topology {
  readonly queues: readonly {
    vhost: string;
    name: string;
    type?: string;
    durable?: boolean;
    auto_delete?: boolean;
    exclusive?: boolean;
    arguments: Arguments;
  }[];
  readonly exchanges: readonly {
    vhost: string;
    name: string;
    durable?: boolean;
    auto_delete?: boolean;
    arguments: Arguments;
  }[];
  readonly bindings: readonly {
    vhost: string;
    source: string;
    destination: string;
    destination_type: string;
  }[];
  readonly policies: readonly PolicyDefinition[];
  readonly operatorPolicies: readonly PolicyDefinition[];
}

export interface SpreadRule {
  /** Shell globs. One that is absent matches everything. */
  readonly vhost?: string | undefined;
  readonly exchange?: string | undefined;
  readonly routingKey?: string | undefined;
  readonly by: "message" | "routing-key" | "vhost";
}
