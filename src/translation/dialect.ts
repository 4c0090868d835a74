/** What a node makes of a definition: all that translation needs to know of it. Names are text. */

export type Arguments = Readonly<Record<string, unknown>>;

/** What holds for a whole node. */
export interface Broker {
  /** Empty if it is not known. */
  readonly version: string;
  /** The deprecated features that it does not permit, by RabbitMQ's names, and `operator_policy_changes`. */
  readonly denied: readonly string[];
  /** The default queue type of a vhost that names none. */
  readonly defaultType: string;
}

export interface Policy {
  readonly name?: string;
  readonly pattern: string;
  readonly "apply-to": string;
  readonly priority: number;
  readonly definition: Arguments;
}

/** The form in which a node holds a queue. A declare in any other form would be refused as inequivalent. */
export interface Held {
  readonly type: string;
  /** What it would be on the broker that its clients were written for. */
  readonly declaredType: string;
  readonly isTranslated: boolean;
  readonly isMadeDurable: boolean;
  /** Warren 0.2 lifted its delivery limit by an argument, which it can never lose. */
  readonly hasLimitArgument: boolean;
  readonly leftOut: readonly string[];
}

export interface VhostDialect {
  readonly defaultType: string;
  /** It holds a classic queue as a quorum queue, so its clients date from when the default was classic. */
  readonly hasConverted: boolean;
  /** The users' policies, and the operator's. */
  readonly policies: readonly (readonly Policy[])[];
  readonly queues: ReadonlyMap<string, Held>;
}

export interface Dialect {
  readonly broker: Broker;
  readonly vhosts: ReadonlyMap<string, VhostDialect>;
}

/** A node that has not been read is taken to accept everything as it is. */
export const UNKNOWN: Dialect = {
  broker: { version: "", denied: [], defaultType: "classic" },
  vhosts: new Map(),
};

export function vhostOf({ broker, vhosts }: Dialect, name: string): VhostDialect {
  const { defaultType } = broker;
  return vhosts.get(name) ?? { defaultType, hasConverted: false, policies: [], queues: new Map() };
}

/** The node with that queue in another form, or without it. */
export function withHeld(dialect: Dialect, vhost: string, name: string, held?: Held): Dialect {
  const known = vhostOf(dialect, vhost);
  const queues = new Map(known.queues);
  if (held) queues.set(name, held);
  else queues.delete(name);
  return { ...dialect, vhosts: new Map(dialect.vhosts).set(vhost, { ...known, queues }) };
}

export function isAtLeast({ version }: Broker, major: number, minor = 0): boolean {
  const [hasMajor = 0, hasMinor = 0] = version.split(".", 2).map((part) => parseInt(part, 10));
  return hasMajor > major || (hasMajor === major && hasMinor >= minor);
}

/** The feature that a broker names as it closes a connection over a declare. */
export function deniedIn(replyText: string): string | undefined {
  return /Feature `(transient_nonexcl_queues|queue_master_locator)` is deprecated/.exec(replyText)?.[1];
}

/** Whether one definition can take different forms on the two. */
export function translates(node: Dialect, home: Dialect): boolean {
  const habits = ({ broker }: Dialect): string =>
    [isAtLeast(broker, 4), isAtLeast(broker, 4, 3), ...broker.denied.toSorted()].join();
  const differs = (name: string): boolean =>
    vhostOf(node, name).defaultType !== vhostOf(home, name).defaultType;
  return habits(node) !== habits(home) || [...home.vhosts.keys()].some(differs);
}
