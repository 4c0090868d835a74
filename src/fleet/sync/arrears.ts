/**
 * What a node lacks of the things that a write names, though the write did not change them. Its first try may have
 * reached only the home, and a policy may lean on one that was made there directly.
 */

import type { Kind, Snapshot } from "../definitions/definitions.ts";
import { actionFor, compare, type Difference, isTopology } from "../definitions/plan.ts";
import { NOTHING } from "../definitions/reader.ts";
import type { Member } from "../record/member.ts";
import type { Roster } from "../record/roster.ts";
import { ABSENT, type DefinitionChange, digestOf, isPolicy } from "../state/missed.ts";
import { isNamed, type Write } from "./write.ts";

/** A node as it is known before the home is read, so that nothing here is newer than that read. */
export interface Known {
  readonly login: string;
  readonly held: Snapshot | undefined;
  readonly owed: readonly DefinitionChange[];
}

export function knownOf(roster: Roster, member: Member): Known {
  const id = roster.idOf(member);
  const changes = id
    ? roster
        .fencesOf(id)
        .owed()
        .map(({ entry }) => entry.value!.change)
    : [];
  const owed = changes.filter((change) => change.kind === "definition");
  return { login: member.config.username, held: member.base?.definitions, owed };
}

/** Where the node differs from the home. One that was never read is taken to lack the policies. */
export function lacked({ login, held }: Known, write: Write): Difference[] {
  const node = held ?? NOTHING;
  return write.kinds
    .flatMap((kind) => compare(kind, write.is, node))
    .filter((difference) => {
      const { kind, key } = difference;
      if (!concerns(write, kind, key) || !(held || isPolicy({ of: kind, key }))) return false;
      const action = actionFor(difference, write.is, node, { login, diverged: false });
      return action === "copy" || action === "remove";
    });
}

/** To take the place of what the node owes in a form that the home no longer has. */
export function outdated({ owed }: Known, write: Write): DefinitionChange[] {
  return owed.flatMap((change) => {
    const { of: kind, key } = change;
    if (!write.kinds.includes(kind) || !concerns(write, kind, key)) return [];
    const item = write.is[kind].get(key);
    const digest = item && digestOf(item);
    return digest === change.digest ? [] : { ...change, digest, over: [change.digest ?? ABSENT] };
  });
}

function concerns(write: Write, kind: Kind, key: string): boolean {
  const { names, is, isScoped } = write;
  if (isTopology(kind)) return isScoped && is[kind].has(key);
  // One policy may hide another, so all of the vhost's go together.
  if (isPolicy({ of: kind, key }) && names.length > 1)
    return (JSON.parse(key) as string[])[0] === names.at(-2);
  return isNamed(write, kind, key);
}
