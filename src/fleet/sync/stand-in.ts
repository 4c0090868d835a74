/** When every node that answers is fenced, one that has caught up from its missed changes becomes the home. */

import { isAccess, plan } from "../definitions/plan.ts";
import type { Contact } from "../record/member.ts";
import { moveHome, setMark } from "../record/record.ts";
import type { Roster } from "../record/roster.ts";

/** Does nothing unless this node is the one. */
export async function standIn(roster: Roster, contact: Contact): Promise<void> {
  if (candidate(roster) !== contact) return;
  const id = contact.id!;
  const wasHome = id === roster.record!.home.node;
  const fences = roster.fencesOf(id);
  const definitions = await contact.reader.snapshot();
  const rules = { login: contact.member.config.username, diverged: false };
  // An edit made directly on the home is in no list, and the node must not let in a user who was deleted so.
  const letsInMore = (): boolean =>
    plan(roster.homeDefinitions!, definitions, rules).some(
      ({ kind, node, action }) => isAccess(kind) && node && action !== "keep",
    );
  if (!wasHome && letsInMore()) return;
  const { othersServe } = await roster.fencing.settle();
  if (othersServe || candidate(roster) !== contact || fences.owedCount > 0) return;

  const { node: last, epoch } = roster.record!.home;
  const lastHome = roster.members.find((member) => roster.idOf(member) === last);
  if (!wasHome && lastHome) {
    // All that the last home has beyond this node is carried forward when it returns.
    lastHome.base = { definitions, epoch };
    roster.deposed.set(last, { epoch, by: roster.peers.self });
  }
  fences.lift();
  roster.deposed.remove(id);
  roster.journal.note(
    "warn",
    contact.name,
    `every node that answers was fenced, and node ${contact.name} has caught up`,
  );
  roster.keep(moveHome(setMark(setMark(roster.record!, id, "stale", false), id, "diverged", false), id));
  roster.election.accept();
  roster.decide();
}

/** The last home, or else a node that was compared with it, and so was there to be told of every change since. */
function candidate(roster: Roster): Contact | undefined {
  const { record, election } = roster;
  if (!record || roster.source || !election.isOpen || election.successors().length > 0) return undefined;
  const wasHome = ({ id }: Contact): boolean => id === record.home.node;
  const wasFollowing = ({ member, comparedAt, drift }: Contact): boolean =>
    comparedAt !== undefined &&
    roster.homeDefinitions !== undefined &&
    !drift.some(({ effect }) => effect === "differs") &&
    !member.leaving &&
    !member.isNew &&
    !roster.has(member, "draining") &&
    !roster.has(member, "diverged");
  return roster
    .contacts()
    .filter(
      (each) => each.id && each.informed && !each.trouble && !each.restored && each.member.probe.responsive,
    )
    .filter((each) => roster.fencesOf(each.id!).overflow.live.size === 0 && !roster.fencing.whyHeld(each.id!))
    .filter((each) => wasHome(each) || wasFollowing(each))
    .sort((a, b) => Number(wasHome(b)) - Number(wasHome(a)) || (a.name < b.name ? -1 : 1))[0];
}
