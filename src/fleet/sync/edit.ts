/** A write through `managementListen`: made on the home, and then on every other node, or written down for it. */

import { fromText } from "../../amqp/text.ts";
import { messageOf, UserError } from "../../support/errors.ts";
import { isFeed, type Kind, KINDS, SHAPES, type Snapshot } from "../definitions/definitions.ts";
import { bindingOf, declareOf, exchangeDelete } from "../definitions/methods.ts";
import { compare, type Difference, isAccess, isLasting, isTopology, itemOf } from "../definitions/plan.ts";
import type { Management } from "../rabbit/management.ts";
import { writeVersions } from "../record/fencing.ts";
import type { Contact } from "../record/member.ts";
import { type Change, digestOf, methodChange } from "../state/missed.ts";
import type { Roster } from "../record/roster.ts";
import { checkAccess } from "./access.ts";
import { knownOf, lacked, outdated } from "./arrears.ts";
import * as changes from "./changes.ts";
import { copyToOthers, readLists, scopeOf } from "./copy.ts";
import { completeRemoval, holdsReady, prepareRemoval, type Removal } from "./edit-removal.ts";
import { flush } from "./flush.ts";
import { readHome } from "./newcomer.ts";

const ACCESS = ["users", "permissions", "topic_permissions"] as const;
/** What a write can change, by the first segment of its path. */
const KINDS_AT: Readonly<Record<string, readonly Kind[]>> = {
  definitions: KINDS,
  vhosts: ["vhosts", "permissions", "topic_permissions", "parameters", "policies"],
  users: ACCESS,
  "user-limits": ACCESS,
  permissions: ACCESS,
  "topic-permissions": ACCESS,
  "global-parameters": ["global_parameters"],
  parameters: ["parameters"],
  "operator-policies": ["parameters"],
  "vhost-limits": ["parameters"],
  policies: ["policies"],
  exchanges: ["exchanges"],
  queues: ["queues"],
  bindings: ["bindings"],
};

export interface Request {
  readonly method: string;
  /** Of its path below /api, decoded. */
  readonly segments: readonly string[];
  /** It deletes a queue only if that is empty. */
  readonly ifEmpty?: boolean;
}

export interface Edit {
  /** The home's. */
  readonly management: Management;
  /** Why the write must not be made, though the home would take it. */
  readonly refusal?: string | undefined;
  /**
   * Resolves once every other node has the edit, or is fenced. `accepted` is false for a write that failed, and may
   * be half done. Throws a UserError if the caller must not be told that it succeeded.
   */
  finish(accepted: boolean): Promise<void>;
}

/** Throws a UserError if the write must not be made now. */
export async function beginEdit(roster: Roster, source: () => Contact, request: Request): Promise<Edit> {
  // A write to a node that another proxy has just moved the home from would be undone.
  if (!roster.lone) await source().exchange();
  const home = source();
  const { management } = home;
  const [first = "", ...names] = request.segments;
  const removal = removalIn(request);
  const scope = scopeOf(request.method, request.segments);
  const atPath = Object.hasOwn(KINDS_AT, first) && !removal?.isPurge ? KINDS_AT[first]! : [];
  const lists = scope ?? atPath.map((kind) => ({ kind, path: SHAPES[kind].list }));
  const kinds = lists.map(({ kind }) => kind);
  // An operator policy's twin would keep its old limits in force.
  const renewTwins = async (): Promise<void> => {
    if (!["operator-policies", "parameters", "definitions"].includes(first)) return;
    await readHome(home).catch((error: unknown) => {
      throw new UserError(`this write may not be in force yet, so repeat it: ${messageOf(error)}`);
    });
  };
  if (roster.lone) return { management, finish: async (accepted) => (accepted ? renewTwins() : undefined) };
  const read = (contact: Contact = home): Promise<Snapshot> => readLists(contact, lists);
  const was = await read();
  const others = removal ? await prepareRemoval(roster, home, removal) : [];

  const tell = async (made: readonly Change[], takers: readonly Contact[]): Promise<void> => {
    const how = { first: home.member, takers: [home, ...takers], isRouting: false };
    const stands = (await changes.made(roster, made, how)) ?? roster.source === home;
    if (!stands) throw new UserError("the home moved during this write, which may be lost: repeat it");
  };
  const finish = async (accepted: boolean): Promise<void> => {
    if (accepted && removal) {
      const takers = await completeRemoval(roster, home, others, removal);
      if (removal.isPurge) return;
      const { vhost, queue } = removal;
      await tell([{ kind: "deletion", vhost: fromText(vhost), queue: queue && fromText(queue) }], takers);
      // Every node has now deleted the queue or is fenced, so the answer need not wait for them to be read again.
      if (queue !== undefined) return roster.contacts().forEach((contact) => contact.comparisons.want());
    }
    const known = new Map(roster.members.map((member) => [member, knownOf(roster, member)]));
    const [is, copied] = await Promise.all([
      read().catch((error: unknown) => {
        throw new UserError(`this write may be on the home alone, so repeat it: ${messageOf(error)}`);
      }),
      accepted && scope ? copyToOthers(roster, home, scope, was) : undefined,
    ]);
    if (accepted) await renewTwins();
    const isAboutAll = first === "definitions" || names[0] === "bulk-delete";
    const named = isAboutAll ? [] : names.slice(0, first === "user-limits" ? 1 : undefined);
    const write = { kinds, names: named, was, is, isScoped: scope !== undefined };
    const concernsAccess = kinds.some(isAccess);
    if (copied) for (const kind of kinds) home.reader.learn(kind, is[kind], was[kind]);
    const { unsynced, homeTrouble } = copied ?? (await flush(roster, home, concernsAccess));
    const compared = roster.contacts().filter(({ member }) => !unsynced.includes(member));
    const behind = homeTrouble ? [] : unsynced.flatMap((member) => known.get(member) ?? []);
    const differences = [
      ...kinds.flatMap((kind) => compare(kind, is, was)),
      ...behind.flatMap((node) => lacked(node, write)),
    ];
    const made = [
      ...differences.flatMap((difference) => changeOf(difference, is, request)),
      ...behind.flatMap((node) => outdated(node, write)),
    ];
    const items = differences.flatMap(({ kind, home: item }) => (item && !isTopology(kind) ? item : []));
    if (items.length > 0) roster.report({ kind: "items made", items });
    if (differences.length > 0 || behind.length > 0 || roster.source !== home) await tell(made, compared);
    if (homeTrouble) throw new UserError(`this write may be on the home alone, so repeat it: ${homeTrouble}`);
    if (!concernsAccess) return;
    // A new user or permission takes no access away.
    const isNew = copied && request.method === "PUT" && was[kinds[0]!].size === 0;
    if (!isNew) await writeVersions(roster);
    // Another proxy may have mended a node since this one's comparison read it.
    const held = new Map(copied?.held);
    const asked = compared.filter((contact) => contact !== home && !held.has(contact));
    await Promise.allSettled(asked.map(async (contact) => held.set(contact, await read(contact))));
    checkAccess(roster, home, write, held);
  };
  const isFull = removal?.ifEmpty && (await holdsReady(others, removal));
  const refusal = isFull ? `queue '${removal.queue}' in vhost '${removal.vhost}' not empty` : undefined;
  return { management, finish, refusal };
}

/** What destroys messages, which comparing never does. */
function removalIn({ method, segments, ifEmpty = false }: Request): Removal | undefined {
  const [kind, vhost = "", queue, part] = segments;
  const isVhost = kind === "vhosts" && segments.length === 2;
  const isPurge = kind === "queues" && segments.length === 4 && part === "contents";
  const isQueue = kind === "queues" && segments.length === 3;
  if (method !== "DELETE" || !(isVhost || isPurge || isQueue)) return undefined;
  return { vhost, queue, isPurge, ifEmpty: ifEmpty && isQueue };
}

/** Clients change topology meanwhile, so only what this write can have done is taken for its own. */
function changeOf(difference: Difference, now: Snapshot, { method, segments }: Request): Change[] {
  const { kind, key, home: made, node: was } = difference;
  const { row } = itemOf(difference);
  if (made ? isFeed(made) : kind === "vhosts") return [];
  if (!isTopology(kind))
    return [{ kind: "definition", of: kind, key, digest: made && digestOf(made), over: [digestOf(was)] }];
  if (made)
    return method !== "DELETE" && isLasting(made, now)
      ? [methodChange(fromText(row.vhost), declareOf(made))]
      : [];
  if (kind === "exchanges" && method === "DELETE" && row.vhost === segments[1] && row.name === segments[2])
    return [methodChange(fromText(row.vhost), exchangeDelete(row.name))];
  const isThis =
    kind === "bindings" &&
    method === "DELETE" &&
    row.source === segments[3] &&
    row.destination === segments[5];
  return isThis ? [methodChange(fromText(row.vhost), bindingOf(row, "unbind"))] : [];
}
