/** A write through `managementListen`: made on the home, and then on every other node, or written down for it. */

import { fromText, toText } from "../../amqp/text.ts";
import type { QueueName } from "../../core/layout.ts";
import { messageOf, UserError } from "../../support/errors.ts";
import { type Items, type Kind, KINDS, SHAPES, type Snapshot } from "../definitions/definitions.ts";
import { bindingOf, declareOf, exchangeDelete, queueDelete } from "../definitions/methods.ts";
import { compare, type Difference, isAccess, isLasting, isTopology, itemOf } from "../definitions/plan.ts";
import { ChannelClosed } from "../rabbit/byte-channel.ts";
import { countOverAmqp } from "../rabbit/depths.ts";
import { type Management, path } from "../rabbit/management.ts";
import { exchange } from "../record/keeper.ts";
import type { Contact } from "../record/member.ts";
import { type Change, digestOf, methodChange, methodOf } from "../record/missed.ts";
import type { Roster } from "../record/roster.ts";
import { within } from "../wakeup.ts";
import type { Changes } from "./changes.ts";
import { flush } from "./flush.ts";
import { withLock } from "./lock.ts";

/** For a node to take a purge or a delete, after which it is written down for it. */
const REMOVAL_MS = 5000;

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

interface Purges {
  /** Undefined if one purge of every node is enough, and otherwise when to purge again. */
  again(queue: QueueName): Promise<unknown> | undefined;
}

export async function beginEdit(
  roster: Roster,
  changes: Changes,
  purges: Purges,
  source: () => Contact,
  request: Request,
): Promise<Edit> {
  // A write to a node that another proxy has just moved the home from would be undone.
  if (!roster.lone) await exchange(roster, source());
  const home = source();
  const { management } = home;
  if (roster.lone) return { management, finish: async () => {} };
  const [first = ""] = request.segments;
  const kinds = Object.hasOwn(KINDS_AT, first) ? KINDS_AT[first]! : [];
  const read = async (): Promise<Partial<Record<Kind, Items>>> =>
    Object.fromEntries(
      await Promise.all(kinds.map(async (kind) => [kind, await home.reader.reread(kind, SHAPES[kind].list)])),
    );
  const before = await read();

  const tell = async (made: readonly Change[], takers: readonly Contact[]): Promise<void> => {
    const stands = (await changes.made(made, home.member, [home, ...takers])) ?? roster.source === home;
    if (!stands) throw new UserError("the home moved during this write, which may be lost: repeat it");
  };
  const finish = async (accepted: boolean): Promise<void> => {
    const removal = accepted ? removalIn(request) : undefined;
    if (removal) await tell([removal], await removeEverywhere(roster, purges, home, removal));
    const after = await read().catch((error: unknown) => {
      throw new UserError(`this write may be on the home alone, so repeat it: ${messageOf(error)}`);
    });
    const [was, is] = [before, after].map((lists) => ({ ...home.reader.last, ...lists })) as [
      Snapshot,
      Snapshot,
    ];
    const differences = kinds.flatMap((kind) => compare(kind, is, was));
    const revoked = differences.filter(
      ({ kind, node }) => isAccess(kind) && node && (kind !== "vhosts" || removal),
    );
    const { unsynced, homeTrouble } = await flush(roster, home, revoked.length > 0);
    const takers = roster.contacts().filter(({ member }) => !unsynced.includes(member));
    // With no difference there is nothing that a node could have missed.
    const made = differences.flatMap((difference) => changeOf(difference, is, request));
    if (differences.length > 0 || roster.source !== home) await tell(made, takers);
    if (homeTrouble) throw new UserError(`this write may be on the home alone, so repeat it: ${homeTrouble}`);
    if (revoked.length > 0) await roster.fencing.writeVersions();
    checkMajority(roster, home, revoked);
  };
  return { management, finish, refusal: await whyNotEmpty(roster, home, request) };
}

/** The home checks its own copy of the queue. */
async function whyNotEmpty(
  roster: Roster,
  home: Contact,
  { method, segments, ifEmpty }: Request,
): Promise<string | undefined> {
  const [kind, vhost, name] = segments;
  if (method !== "DELETE" || kind !== "queues" || segments.length !== 3 || !ifEmpty) return undefined;
  for (const member of roster.members) {
    if (member.contact === home || member.isNew || !roster.idOf(member) || roster.isDrained(member)) continue;
    const queue = `queue '${name}' in vhost '${vhost}'`;
    if (!member.contact)
      return `${queue} may not be empty: node ${member.name} is away, and may hold its messages`;
    // A count that fails must not tell a stranger anything. The node keeps the condition when it deletes.
    const counts = await countOverAmqp(member.contact.endpoint, vhost!, [name!]).catch(() => undefined);
    if (counts?.get(name!)?.ready) return `${queue} not empty`;
  }
  return undefined;
}

/** What comparing cannot show. */
function removalIn({ method, segments, ifEmpty }: Request): Change | undefined {
  const [kind, vhost = "", name = "", part] = segments;
  if (method !== "DELETE") return undefined;
  if (kind === "vhosts" && segments.length === 2) return { kind: "deleted vhost", vhost: fromText(vhost) };
  if (kind === "exchanges" && segments.length === 3)
    return methodChange(fromText(vhost), exchangeDelete(name));
  if (kind !== "queues") return undefined;
  if (segments.length === 3) return methodChange(fromText(vhost), queueDelete(name, ifEmpty));
  const purge = { name: "queue.purge", ticket: 0, queue: fromText(name), nowait: false } as const;
  return part === "contents" ? methodChange(fromText(vhost), purge) : undefined;
}

/** Resolves to the other nodes that took it. */
async function removeEverywhere(
  roster: Roster,
  purges: Purges,
  home: Contact,
  removal: Change,
): Promise<Contact[]> {
  const others = roster
    .contacts()
    .filter((each) => each !== home && each.id && each.stage !== "detached" && !each.isSlow);
  let takers = await removeFrom(roster, others, removal);
  if (removal.kind !== "method") return takers;
  const method = methodOf(removal);
  const again =
    method.name === "queue.purge" &&
    purges.again({ vhost: toText(removal.vhost), name: toText(method.queue) });
  if (again) {
    await again;
    takers = await removeFrom(roster, [home, ...takers], removal);
  }
  if ("queue" in method) roster.traffic.purged(removal.vhost, method.queue);
  return takers.filter((each) => each !== home);
}

/** Resolves to those that took it in time. */
async function removeFrom(roster: Roster, contacts: readonly Contact[], removal: Change): Promise<Contact[]> {
  const takers: Contact[] = [];
  const vhost = "vhost" in removal ? toText(removal.vhost) : "";
  const remove = async (contact: Contact): Promise<void> => {
    if (removal.kind !== "method") await contact.management.call("DELETE", path`/vhosts/${vhost}`);
    else {
      const method = methodOf(removal);
      const answer = await withLock(contact, vhost, (channel) =>
        channel.attempt(method, `${method.name}-ok`),
      );
      if (answer instanceof ChannelClosed) return;
    }
    takers.push(contact);
  };
  await within(roster.clock, Promise.allSettled(contacts.map(remove)), REMOVAL_MS);
  return [...takers];
}

/** Clients change topology meanwhile, so only what this write can have done is taken for its own. */
function changeOf(difference: Difference, now: Snapshot, { method, segments }: Request): Change[] {
  const { kind, key, home: made, node: was } = difference;
  const { row } = itemOf(difference);
  if (kind === "vhosts" && !made) return [];
  if (!isTopology(kind))
    return [{ kind: "definition", of: kind, key, digest: made && digestOf(made), over: [digestOf(was)] }];
  if (made)
    return method !== "DELETE" && isLasting(made, now)
      ? [methodChange(fromText(row.vhost), declareOf(made))]
      : [];
  const isThis =
    kind === "bindings" &&
    method === "DELETE" &&
    row.source === segments[3] &&
    row.destination === segments[5];
  return isThis ? [methodChange(fromText(row.vhost), bindingOf(row, "unbind"))] : [];
}

/** A proxy starts on half of the nodes, so more than half must have a removal of access before it is promised. */
function checkMajority(roster: Roster, home: Contact, revoked: readonly Difference[]): void {
  if (revoked.length === 0) return;
  const members = roster.members.filter(
    (member) => !member.isNew && roster.idOf(member) && !roster.has(member, "draining"),
  );
  const hasIt = (contact: Contact | undefined): boolean =>
    contact === home ||
    (contact?.comparedAt !== undefined &&
      revoked.every(({ kind, key, node }) => contact.reader.last[kind].get(key)?.content !== node!.content));
  const lacking = members.filter(({ contact }) => !hasIt(contact)).map(({ name }) => name);
  if (lacking.length * 2 < members.length) return;
  throw new UserError(
    `this removal of access is on only ${members.length - lacking.length} of ${members.length} nodes, and more than half are needed ` +
      `to promise it. It holds on those, and reaches ${lacking.join(" and ")} once they answer`,
  );
}
