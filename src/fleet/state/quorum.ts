/** Whether a starting proxy knows enough to serve. Pure. */

import { areTwins, has, reconcile, type FleetRecord, type Found } from "./record.ts";

export interface Witness {
  readonly name: string;
  /** Stands in for the id of a node that cannot be asked for it. */
  readonly tag: string;
  /** Undefined if the node could not be read. */
  readonly found: Found | undefined;
}

export type Start =
  | { readonly kind: "resume"; readonly record: FleetRecord }
  /** No node that answers has a record. */
  | { readonly kind: "found" }
  | { readonly kind: "wait"; readonly reason: string };

const OVERRIDE = "`warren promote NODE` serves from NODE as it is";

export function chooseStart(witnesses: readonly Witness[]): Start {
  const fleets = fleetsOf(witnesses);
  const [largest, second] = fleets;
  if (!largest) {
    const blank = witnesses.filter(({ found }) => found?.kind === "none").length;
    if (witnesses.some(({ found }) => found && found.kind !== "none")) {
      return wait("a node has a fleet record that this version of Warren cannot read");
    }
    if (blank * 2 >= witnesses.length) return { kind: "found" };
    return wait(`only ${blank} of ${witnesses.length} nodes answer, and half are needed; ${OVERRIDE}`);
  }
  if (second?.size === largest.size) return wait(`the nodes belong to different fleets; ${OVERRIDE}`);

  const { record } = largest;
  const present: string[] = [];
  let [silent, wiped] = [0, 0];
  for (const { tag, found } of witnesses) {
    const entry = record.nodes.findLast((other) => other.tag === tag);
    if (found?.kind === "record" && found.record.fleet === record.fleet) {
      if (!has(record, found.node, "draining")) present.push(found.node);
    } else if (entry?.draining.set) continue;
    else if (found?.kind !== "none" && found?.kind !== "record") silent++;
    else if (entry) wiped++;
  }
  // A wiped node has forgotten who is stale, so it cannot make up for one that is silent.
  const absent = silent > 0 ? silent + wiped : 0;
  if (present.length < absent || present.length === 0) {
    const total = present.length + absent;
    return wait(
      `only ${present.length} of ${total} undrained nodes answer with their record, and half are needed; ${OVERRIDE}`,
    );
  }
  if (present.every((node) => has(record, node, "stale"))) {
    return wait(`every node that answers is stale, as it was away while others served; ${OVERRIDE}`);
  }
  return { kind: "resume", record };
}

/** Each fleet's merged record, the one on most nodes first. */
export function fleetsOf(witnesses: readonly Witness[]): { record: FleetRecord; size: number }[] {
  const records = witnesses.flatMap(({ found }) => (found?.kind === "record" ? [found.record] : []));
  const fleets = new Map<string, { record: FleetRecord; size: number }>();
  for (const record of records) {
    if (records.some((other) => other.fleet < record.fleet && areTwins(other, record))) continue;
    const known = fleets.get(record.fleet) ?? { record, size: 0 };
    fleets.set(record.fleet, { record: reconcile(known.record, record), size: known.size + 1 });
  }
  return [...fleets.values()].sort((a, b) => b.size - a.size);
}

function wait(reason: string): Start {
  return { kind: "wait", reason };
}
