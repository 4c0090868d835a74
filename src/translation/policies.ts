/** Which policy governs what, and the form that a policy takes on another node. */

import { type Arguments, type Broker, isAtLeast, type Policy } from "./dialect.ts";

const MIRRORING = [
  "ha-mode",
  "ha-params",
  "ha-sync-mode",
  "ha-sync-batch-size",
  "ha-promote-on-shutdown",
  "ha-promote-on-failure",
];
const CLASSIC_ONLY = [...MIRRORING, "queue-mode", "queue-master-locator"];
/** Where and how a classic queue is stored. No client can tell. */
const STORAGE = [...CLASSIC_ONLY, "queue-version"];
const QUORUM_ONLY = ["delivery-limit", "dead-letter-strategy", "target-group-size"];
const IN_MEMORY = ["max-in-memory-length", "max-in-memory-bytes"];
const STREAM_ONLY = ["max-age", "stream-max-segment-size-bytes", "initial-cluster-size"];
const NOT_FOR_STREAMS = [
  "expires",
  "message-ttl",
  "dead-letter-exchange",
  "dead-letter-routing-key",
  "max-length",
  "overflow",
];
/** A policy that has any of these keys does not apply to that type of queue at all. */
const FOREIGN: Readonly<Record<string, readonly string[]>> = {
  classic: [...QUORUM_ONLY, ...IN_MEMORY, ...STREAM_ONLY],
  quorum: [...CLASSIC_ONLY, ...STREAM_ONLY],
  stream: [...CLASSIC_ONLY, ...QUORUM_ONLY, ...IN_MEMORY, ...NOT_FOR_STREAMS],
};
/** A policy cannot be empty, and must stay, since it hides those of lower priority. This changes nothing. */
const PLACEHOLDER = { "queue-version": 2 };

const TARGETS: Readonly<Record<string, readonly string[]>> = {
  exchange: ["all", "exchanges"],
  classic: ["all", "queues", "classic_queues"],
  quorum: ["all", "queues", "quorum_queues"],
  stream: ["all", "queues", "streams"],
};

/** What `allBut` makes. */
const ALL_BUT = /^\^\(\?!\(\?:.*\)\$\)$/s;

/** JavaScript would read these as something else. */
const PCRE_ONLY = /\[:\w+:\]|\\[QGHKRXhpP]/;
const ANCHORS: Readonly<Record<string, string>> = { "\\A": "^", "\\z": "$", "\\Z": "$" };

const patterns = new WeakMap<Policy, RegExp>();

/** RabbitMQ's patterns are PCRE. Undefined for one that has no like in JavaScript. */
export function readPattern(pattern: string): RegExp | undefined {
  const source = pattern.replaceAll("(?i)", "").replace(/\\./gs, (escape) => ANCHORS[escape] ?? escape);
  try {
    return PCRE_ONLY.test(source) ? undefined : new RegExp(source, pattern.includes("(?i)") ? "i" : "");
  } catch {
    return undefined;
  }
}

/** A pattern that cannot be read is taken to match, which changes least. */
export function matches(policy: Policy, name: string): boolean {
  if (!patterns.has(policy)) patterns.set(policy, readPattern(policy.pattern) ?? /^/);
  return patterns.get(policy)!.test(name);
}

/** `type` is a queue's type, or "exchange". */
export function appliesTo({ "apply-to": target, definition }: Policy, type: string): boolean {
  if (!(Object.hasOwn(TARGETS, type) ? TARGETS[type]! : ["all", "queues"]).includes(target)) return false;
  return !Object.hasOwn(FOREIGN, type) || !FOREIGN[type]!.some((key) => key in definition);
}

/** What the users' policies and the operator's would set. For a queue that exists, ask its broker instead. */
export function settingsOf(lists: readonly (readonly Policy[])[], type: string, name: string): Arguments {
  return lists.reduce<Arguments>((settings, policies) => {
    let best: Policy | undefined;
    for (const policy of policies) {
      if ((!best || policy.priority > best.priority) && appliesTo(policy, type) && matches(policy, name))
        best = policy;
    }
    return best ? underOperator(settings, best.definition) : settings;
  }, {});
}

/** Of two limits the lower holds, and a negative one is none. Otherwise the operator has the last word. */
export function underOperator(user: Arguments, operator: Arguments): Arguments {
  const isStricter = ([key, value]: [string, unknown]): boolean =>
    Number(value) >= 0 && (Number(operator[key]) < 0 || Number(value) < Number(operator[key]));
  return { ...user, ...operator, ...Object.fromEntries(Object.entries(user).filter(isStricter)) };
}

/** The settings that a client can tell. */
export function noticeable(settings: Arguments): Arguments {
  const isUnlimited = Number(settings["delivery-limit"]) < 0;
  return without(settings, [...STORAGE, "queue-leader-locator", isUnlimited ? "delivery-limit" : ""]);
}

/** A setting that a client could tell apart in the two. */
export function differingKey(a: Arguments, b: Arguments): string | undefined {
  const [ours, theirs] = [noticeable(a), noticeable(b)];
  return Object.keys({ ...ours, ...theirs }).find((key) => ours[key] !== theirs[key]);
}

/** A pattern for every name but these. */
export function allBut(names: readonly string[]): string {
  const escaped = names.toSorted().map((name) => name.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&"));
  return names.length === 0 ? ".*" : `^(?!(?:${escaped.join("|")})$)`;
}

/** A pattern for the names that match both. */
export function both(first: string, second: string): string {
  if (first === ".*") return second;
  return `${ALL_BUT.test(first) ? first : `^(?=.*?(?:${first}))`}.*?(?:${second})`;
}

function obsoleteKeys(broker: Broker): readonly string[] {
  if (isAtLeast(broker, 4)) return STORAGE;
  return broker.denied.includes("classic_queue_mirroring") ? MIRRORING : [];
}

/** The keys that one of two nodes has no use for. Each node keeps its own, and they are never compared. */
export function unsharedKeys(a: Broker, b: Broker): string[] {
  const [ours, theirs] = [obsoleteKeys(a), obsoleteKeys(b)];
  const onlyOneDenies =
    a.denied.includes("queue_master_locator") !== b.denied.includes("queue_master_locator");
  return STORAGE.filter(
    (key) =>
      ours.includes(key) !== theirs.includes(key) ||
      (key === "queue-master-locator" && onlyOneDenies) ||
      (/^queue-(mode|version)$/.test(key) && isAtLeast(a, 4, 3) !== isAtLeast(b, 4, 3)),
  );
}

export function without(definition: Arguments, keys: readonly string[]): Arguments {
  return Object.fromEntries(Object.entries(definition).filter(([key]) => !keys.includes(key)));
}

/**
 * The home's policy for a node. `own` is what the node has under that name, whose mirroring stays. `spared` are the
 * queues that it passes over on the home for its mirroring, and must be kept from by name where it has none.
 */
export function translatePolicy(
  policy: Policy,
  own: Policy | undefined,
  keys: readonly string[],
  spared: readonly string[],
): Pick<Policy, "pattern" | "definition"> {
  const kept = Object.entries(own?.definition ?? {}).filter(([key]) => keys.includes(key));
  const translated = { ...Object.fromEntries(kept), ...without(policy.definition, keys) };
  const definition = Object.keys(translated).length > 0 ? translated : PLACEHOLDER;
  if (!isForClassicOnly(definition)) return { definition, pattern: both(allBut(spared), policy.pattern) };
  const suffix = `.*?(?:${own?.pattern})`;
  const isNarrowed = policy.pattern.endsWith(suffix) && ALL_BUT.test(policy.pattern.slice(0, -suffix.length));
  return { definition, pattern: isNarrowed ? own!.pattern : policy.pattern };
}

export function isForClassicOnly(definition: Arguments): boolean {
  return CLASSIC_ONLY.some((key) => key in definition);
}
