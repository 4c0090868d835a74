/** What stands between a node and its taking publishes. */

import { abridge } from "../../support/text.ts";
import { type Item, labelOf, type Snapshot } from "../definitions/definitions.ts";
import { unrelated } from "../definitions/plan.ts";
import type { ContactState } from "./node.ts";
import { areTwins, entryOf } from "./record.ts";
import type { FleetState } from "./state.ts";

/** How a node stood when its comparison with the home began. */
export interface Began {
  readonly repairs: number;
  readonly staleCount: number | undefined;
  readonly revision: number;
  readonly wasFenced: boolean;
}

/** What the node holds that the home does not know of. */
export function strangeTo({ members }: FleetState, home: Snapshot, node: Snapshot): Item[] {
  return unrelated(home, node, {
    users: ["guest", ...members.map(({ config }) => config.username)],
    vhosts: ["/", ...members.map(({ config }) => config.vhost)],
  });
}

/** Why a node is not taken as one of this fleet, by its record or by what is `strange` on it. Undefined if it can be enrolled. */
export function whyStranger(
  state: FleetState,
  { found, name, id }: ContactState,
  strange: readonly Item[] = [],
): string | undefined {
  if (id !== undefined) return undefined;
  if (found?.kind !== "record" || !state.record || areTwins(found.record, state.record)) {
    if (strange.length === 0) return undefined;
    const contents = abridge(strange.map(labelOf), 2).join(", ");
    return `it has contents of its own (${contents}): \`warren adopt ${name}\` lists what joining would remove`;
  }
  const other = state.contacts().find((each) => each.id === found.node);
  if (other)
    return `it has the id of node ${other.name}: it is that node, or a copy that needs \`warren adopt ${name}\``;
  if (found.record.fleet === state.record.fleet) return "reading its record";
  return `it belongs to another fleet: \`warren adopt ${name}\` makes it like the home, and \`warren promote ${name}\` makes it the home`;
}

/** Why no comparison can lift its fences yet. */
export function whyFenced(state: FleetState, { id, replayTrouble }: ContactState): string | undefined {
  const isOwing = state.fencesOf(id!).owedCount > 0;
  return state.whyHeld(id!) ?? (isOwing ? (replayTrouble ?? "catching up on what it missed") : undefined);
}

export function beginComparison(state: FleetState, contact: ContactState): Began {
  return {
    repairs: contact.repairs,
    staleCount: entryOf(state.record!, contact.id!)?.stale.count,
    revision: state.fencesOf(contact.id!).revision,
    wasFenced: whyFenced(state, contact) !== undefined,
  };
}

/** The node may have missed something that the comparison did not see. */
export function isOutdated(state: FleetState, contact: ContactState, began: Began): boolean {
  if (began.wasFenced || !contact.id) return true;
  const { staleCount, revision } = beginComparison(state, contact);
  return staleCount !== began.staleCount || revision !== began.revision;
}

/** A change that a client or `managementListen` has made. */
export interface Made {
  /** By `keyOfChange`. */
  readonly keys: readonly string[];
  /** The node that took it first. */
  readonly first: ContactState["member"] | undefined;
  readonly takers: readonly ContactState[];
  /** It is of a queue, an exchange or a binding. */
  readonly isRouting: boolean;
}

/** The ids of the nodes that may lack it. */
export function missing(state: FleetState, { keys, first, takers, isRouting }: Made): string[] {
  // A home that has been replaced took it first, and may since have been compared with one that did not have it yet.
  // But sync changes routing only behind a fence, of which a proxy with a lease has heard.
  const sure = takers.filter(
    ({ member, id, isUnfencedSinceHome }) =>
      member !== first ||
      id === state.record!.home.node ||
      (isRouting && isUnfencedSinceHome && state.hasLease()),
  );
  const took = (id: string): boolean =>
    sure.some((contact) => contact.id === id) && !keys.some((key) => state.fencesOf(id).wouldUndo(key));
  return state.targets().filter((id) => !took(id));
}
