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
/** A policy that has any of these does not apply to a quorum queue at all. */
const CLASSIC_ONLY = [...MIRRORING, "queue-mode", "queue-master-locator"];
/** Where and how a classic queue is stored. No client can tell. */
const STORAGE = [...CLASSIC_ONLY, "queue-version"];
/** A policy cannot be empty, and must stay, since it hides those of lower priority. This changes nothing. */
const PLACEHOLDER = { "queue-version": 2 };

const TARGETS: Readonly<Record<string, readonly string[]>> = {
  exchange: ["all", "exchanges"],
  classic: ["all", "queues", "classic_queues"],
  quorum: ["all", "queues", "quorum_queues"],
  stream: ["all", "queues", "streams"],
};

const patterns = new WeakMap<Policy, RegExp>();

function matches(policy: Policy, name: string): boolean {
  if (!patterns.has(policy)) {
    try {
      patterns.set(policy, new RegExp(policy.pattern));
    } catch {
      // RabbitMQ's patterns are PCRE. One that JavaScript cannot read is taken to match, which changes least.
      patterns.set(policy, /^/);
    }
  }
  return patterns.get(policy)!.test(name);
}

/**
 * What the governing policy of each list sets, an earlier list first. `type` is a queue's type, or
 * "exchange".
 */
export function settingsOf(lists: readonly (readonly Policy[])[], type: string, name: string): Arguments {
  const targets = Object.hasOwn(TARGETS, type) ? TARGETS[type]! : ["all", "queues"];
  const isReplicated = type === "quorum" || type === "stream";
  let settings: Arguments = {};
  for (const policies of lists) {
    let best: Policy | undefined;
    for (const policy of policies) {
      if (!targets.includes(policy["apply-to"]) || (best && best.priority >= policy.priority)) continue;
      if (isReplicated && CLASSIC_ONLY.some((key) => key in policy.definition)) continue;
      if (matches(policy, name)) best = policy;
    }
    settings = { ...best?.definition, ...settings };
  }
  return settings;
}

/** A setting that the queue has from a policy, and would not have as a quorum queue. */
export function lostAsQuorum(lists: readonly (readonly Policy[])[], name: string): string | undefined {
  const [classic, quorum] = [settingsOf(lists, "classic", name), settingsOf(lists, "quorum", name)];
  if (classic["overflow"] === "reject-publish-dlx") return "overflow: reject-publish-dlx";
  return Object.keys(classic).find((key) => !STORAGE.includes(key) && !(key in quorum));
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

/** The home's definition for a node. `own` is what the node has under that name, whose mirroring stays. */
export function translatePolicy(
  definition: Arguments,
  own: Arguments,
  node: Broker,
  home: Broker,
): Arguments {
  const keys = unsharedKeys(node, home);
  const kept = Object.entries(own).filter(([key]) => keys.includes(key));
  const translated = { ...Object.fromEntries(kept), ...without(definition, keys) };
  return Object.keys(translated).length > 0 ? translated : PLACEHOLDER;
}
