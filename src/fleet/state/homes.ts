/** Which nodes could be the home. */

import { isAccess, plan, restricts, type Step } from "../definitions/plan.ts";
import type { Snapshot } from "../definitions/definitions.ts";
import { digestOf, writtenKey } from "./missed.ts";
import type { ContactState, MemberState } from "./node.ts";
import { type FleetRecord, has, reconcile } from "./record.ts";
import type { FleetState } from "./state.ts";

const PROMOTE = "`warren promote NODE` serves from NODE as it is";

export function isFit(state: FleetState, { id, informed }: ContactState): boolean {
  return id !== undefined && informed && !state.isBehind(id);
}

/** The recorded home has had its chance to answer. */
export function isHomeMovable({ term, clock, registry }: FleetState): boolean {
  const { movableAt = Infinity } = term ?? {};
  return clock.nowMs() >= movableAt || (movableAt === Infinity && registry.isAlone);
}

/** Best first: those that are up, by name. One that is drained is fenced, since it may be switched off at any time. */
export function candidates<Member extends MemberState>(
  state: FleetState<Member>,
): NonNullable<Member["contact"]>[] {
  const rank = ({ stage, alarm }: ContactState): number =>
    stage === "admitted" ? (alarm ? 1 : 0) : stage === "detached" ? 3 : 2;
  return state
    .contacts()
    .filter((each) => each !== state.source && isFit(state, each))
    .filter(({ member }) => member.probe.responsive && !member.leaving)
    .sort((a, b) => rank(a) - rank(b) || (a.name < b.name ? -1 : 1));
}

/** The candidates that are not being drained. */
export function successors<Member extends MemberState>(
  state: FleetState<Member>,
): NonNullable<Member["contact"]>[] {
  return candidates(state).filter(({ member }) => !state.has(member, "draining"));
}

/**
 * When every node that answers is fenced, the one that may stand in once it has caught up from its missed changes: the
 * last home, or else a node that was compared with it, and so was there to be told of every change since.
 */
export function standIn(state: FleetState): ContactState | undefined {
  const { record } = state;
  if (!record || state.source || !isHomeMovable(state) || successors(state).length > 0) return undefined;
  const wasHome = ({ id }: ContactState): boolean => id === record.home.node;
  const wasFollowing = ({ member, comparedAt, drift }: ContactState): boolean =>
    comparedAt !== undefined &&
    state.homeDefinitions !== undefined &&
    !drift.some(({ effect }) => effect === "differs") &&
    !member.leaving &&
    !member.isNew &&
    !state.has(member, "draining") &&
    !state.has(member, "diverged");
  return state
    .contacts()
    .filter(
      (each) => each.id && each.informed && !each.trouble && !each.restored && each.member.probe.responsive,
    )
    .filter((each) => state.fencesOf(each.id!).overflow.live.size === 0 && !state.whyHeld(each.id!))
    .filter((each) => wasHome(each) || wasFollowing(each))
    .sort((a, b) => Number(wasHome(b)) - Number(wasHome(a)) || (a.name < b.name ? -1 : 1))[0];
}

/** An edit made directly on the home is in no list, and a stand-in must not let in a user who was deleted so. */
export function letsInMore(state: FleetState, { id, member }: ContactState, definitions: Snapshot): boolean {
  if (id === state.record!.home.node) return false;
  // What another proxy has written since this one last read the home is no such edit.
  const isNewer = ({ kind, key, node }: Step): boolean =>
    (state.written.all.get(writtenKey(kind, key, digestOf(node)))?.stamp ?? 0) > state.homeReadAtMs;
  return plan(state.homeDefinitions!, definitions, { login: member.config.username, diverged: false })
    .filter(({ kind, node, action }) => isAccess(kind) && (node || restricts(kind)) && action !== "keep")
    .some((step) => !isNewer(step));
}

/** What keeps the nodes from serving, and what to do. */
export function whyNoHome(state: FleetState): string {
  if (state.source) return `node ${state.source.name} is about to serve`;
  const down = state.members.flatMap(({ name, contact, probe }) => {
    const why = contact ? contact.trouble : probe.reason;
    return why ? [`node ${name}: ${why}`] : [];
  });
  if (state.lone || state.contacts().length === 0) return down.join("; ");
  return [...(state.record ? whyNoneIsChosen(state) : [state.startReason]), ...down].join("; ");
}

function whyNoneIsChosen(state: FleetState): string[] {
  if (state.term?.movableAt === Infinity && !isHomeMovable(state))
    return ["another proxy keeps the home on a node that this one cannot reach", PROMOTE];
  const unfit = state.contacts().flatMap((contact) => {
    const { name, member, id } = contact;
    if (contact.trouble) return [];
    if (id === undefined) return [`node ${name} is new to the fleet`];
    if (!isFit(state, contact)) return [`node ${name} is stale`];
    return state.has(member, "draining") ? [`node ${name} is drained, until \`warren undrain ${name}\``] : [];
  });
  const last = state.members.find(
    (member) => !member.contact && state.idOf(member) === state.record!.home.node,
  );
  return [...(last ? [`start node ${last.name}, the last home`] : []), ...unfit, PROMOTE];
}

/**
 * After a whole fleet has restarted, the node that went down last may come back last, with the highest epoch. It knows
 * more, and its record would take the home from the one that this proxy started with.
 */
export function challengesHome(state: FleetState, node: ContactState, theirs: FleetRecord): boolean {
  const { source, record, blind } = state;
  if (!source?.id || !blind?.definitions || record?.fleet !== theirs.fleet) return false;
  const joined = reconcile(record, theirs);
  return has(joined, source.id, "diverged") || (node.id === undefined && joined.home.node !== source.id);
}
