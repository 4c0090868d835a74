/** How a proxy gets its first record: from the nodes, or by founding the fleet. */

import { UserError } from "../../support/errors.ts";
import type { Item, Snapshot } from "../definitions/definitions.ts";
import { claim, diskId, exchangeAll, identify } from "./keeper.ts";
import { ManagementError } from "../rabbit/management.ts";
import type { Contact, Member } from "./member.ts";
import { unrelated } from "../definitions/plan.ts";
import { chooseStart, fleetsOf, type Witness } from "./quorum.ts";
import { NOTHING } from "../definitions/reader.ts";
import { areTwins, foundRecord, has, setMark, type FleetRecord } from "./record.ts";
import type { Roster } from "./roster.ts";

const RETRY_MS = 1000;
/** Founding waits this long for nodes that may have contents and be booting. */
const GRACE_MS = 10_000;

/** What the node holds that the home does not know of. */
export function strangeTo(roster: Roster, home: Snapshot, node: Snapshot): Item[] {
  const configs = roster.members.map(({ config }) => config);
  return unrelated(home, node, {
    users: ["guest", ...configs.map(({ username }) => username)],
    vhosts: ["/", ...configs.map(({ vhost }) => vhost)],
  });
}

export function witnesses(roster: Roster): Witness[] {
  return roster.members.map(({ name, defaultTag, contact }) => ({
    name,
    tag: defaultTag,
    found: contact?.found,
  }));
}

/** Starts from a record that the nodes carry. */
export function resume(roster: Roster, record: FleetRecord): void {
  for (const contact of roster.contacts()) identify(roster, contact, record);
  roster.begin(record);
}

/** Starts a new fleet. The others are enrolled at once, which shows a proxy that founds it too its twin. */
export async function found(roster: Roster, home: Contact, others: readonly Contact[]): Promise<void> {
  const nodes = await Promise.all(
    [home, ...others].map(async (contact) => ({
      contact,
      id: contact.found?.kind === "none" ? await diskId(contact) : roster.host.randomId(),
      tag: contact.member.defaultTag,
    })),
  );
  const record = foundRecord(roster.host.randomId(), roster.clock.wallMs(), nodes[0]!.id, nodes);
  await claim(
    home,
    nodes[0]!.id,
    () => record,
    () => {
      for (const { contact, id } of nodes) {
        const taken = roster.contacts().some((other) => other.id === id);
        if (!taken) contact.id = contact.member.lastId = id;
      }
      roster.begin(record);
    },
  );
  roster.journal.note("info", home.name, `founded the fleet on node ${home.name}`);
}

/**
 * The record of another fleet, if every node has been read and none is left in this proxy's own. That happens when all
 * were wiped and a proxy that started since has founded the fleet anew.
 */
function replacementOf(roster: Roster, own: FleetRecord): FleetRecord | undefined {
  const hasLeft = ({ contact }: Member): boolean => !!contact?.found && !contact.trouble && !contact.id;
  if (!roster.members.every(hasLeft)) return undefined;
  const all = witnesses(roster);
  if (fleetsOf(all).some(({ record }) => record.fleet === own.fleet || areTwins(record, own)))
    return undefined;
  const start = chooseStart(all);
  return start.kind === "resume" ? start.record : undefined;
}

/** Joins the fleet that has taken this one's place, as a restart would. */
function joinReplacement(roster: Roster, own: FleetRecord): void {
  const record = replacementOf(roster, own);
  if (!record) return;
  roster.shared.clear();
  roster.lease.reset();
  for (const member of roster.members) member.lastId = member.base = undefined;
  for (const contact of roster.contacts()) {
    contact.informed = contact.replayed = false;
    contact.store.reset();
  }
  roster.journal.note("warn", undefined, "every node has left this proxy's fleet, so it joins their new one");
  resume(roster, record);
}

/** The loop that gets a record. */
export class Starter {
  readonly #roster: Roster;
  #waitingSince: number | undefined;
  #foundingAt = 0;

  constructor(roster: Roster) {
    this.#roster = roster;
  }

  async turn(): Promise<number> {
    const roster = this.#roster;
    if (roster.record) joinReplacement(roster, roster.record);
    if (roster.lone || roster.record) return RETRY_MS;
    if (roster.source) return this.#grow(roster.source);
    if (this.#pending()) return RETRY_MS;
    const start = chooseStart(witnesses(roster));
    if (start.kind === "resume") {
      roster.blind = {};
      resume(roster, start.record);
    } else if (start.kind === "wait") this.#explain(start.reason);
    // Founding reads every node's definitions, so it is not tried at each change.
    else if (this.#roster.clock.nowMs() >= this.#foundingAt) {
      try {
        await this.#tryFounding();
      } catch (error) {
        if (!(error instanceof UserError)) throw error;
        this.#explain(error.message);
      }
      this.#foundingAt = this.#roster.clock.nowMs() + RETRY_MS;
    }
    return RETRY_MS;
  }

  #pending(): boolean {
    return this.#roster.members.some(({ probe, contact }) =>
      contact ? !contact.found && !contact.trouble : probe.alive === undefined,
    );
  }

  /** The node that served alone stays the home, unless another proxy has grown the fleet and moved it. */
  async #grow(incumbent: Contact): Promise<number> {
    const roster = this.#roster;
    const own = incumbent.found;
    if (this.#pending()) return RETRY_MS;
    if (own?.kind === "record") {
      const { record } =
        fleetsOf(witnesses(roster)).find((fleet) => fleet.record.fleet === own.record.fleet) ?? own;
      // If it is stale it has served apart from the recorded home, and may have what that lacks.
      resume(roster, setMark(record, own.node, "diverged", has(record, own.node, "stale")));
    } else if (own?.kind === "none" && this.#roster.clock.nowMs() >= this.#foundingAt) {
      this.#foundingAt = this.#roster.clock.nowMs() + RETRY_MS;
      await found(roster, incumbent, []).catch((error: unknown) => {
        if (!(error instanceof UserError)) throw error;
        this.#explain(error.message);
      });
    }
    return RETRY_MS;
  }

  async #tryFounding(): Promise<void> {
    const roster = this.#roster;
    const first = roster.members.find((member) => member === roster.incumbent?.member);
    if (first && !first.contact?.found) {
      throw new UserError(
        `node ${first.name} served alone and cannot be read: \`warren promote NODE\` starts without it`,
      );
    }
    const contacts = roster.contacts().filter((contact) => contact.found);
    const contents = await Promise.all(contacts.map(({ reader }) => reader.snapshot()));
    const filled = contacts.filter((_, index) => strangeTo(roster, NOTHING, contents[index]!).length > 0);
    this.#mayFound(filled.length === 0, contacts.length);

    const covers = (ours: Snapshot): boolean =>
      contents.every((theirs) => strangeTo(roster, ours, theirs).length === 0);
    const home = contacts[contents.findIndex(covers)];
    if (!home) {
      const names = filled.map(({ name }) => name).join(", ");
      throw new UserError(
        `nodes ${names} have different contents and no record: \`warren promote NODE\` chooses the home`,
      );
    }
    // Another proxy may have founded the fleet, and begun to copy, while the definitions were read.
    const read = await exchangeAll(roster, contacts);
    if (read.includes(false)) throw new ManagementError("a node's record could not be read");
    if (roster.record || contacts.some((contact) => contact.found?.kind !== "none")) return;
    await found(
      roster,
      home,
      contacts.filter((contact) => contact !== home),
    );
  }

  /** The home is chosen by contents, so a node that could not be read may be the better one. */
  #mayFound(areEmpty: boolean, answering: number): void {
    const { members, clock } = this.#roster;
    const unread = members.find(({ contact, probe }) => probe.refused || (contact && !contact.found));
    if (unread && areEmpty)
      throw new UserError(`the other nodes are empty, and node ${unread.name} cannot be read`);
    this.#waitingSince ??= clock.nowMs();
    if (clock.nowMs() - this.#waitingSince >= GRACE_MS) return;
    if (unread?.contact)
      throw new UserError(`node ${unread.name} cannot be read yet, and gets ${GRACE_MS / 1000} s`);
    if (areEmpty && answering * 2 <= members.length)
      throw new UserError(`the nodes that answer are empty, so the others get ${GRACE_MS / 1000} s to start`);
  }

  #explain(reason: string): void {
    const roster = this.#roster;
    if (reason === roster.startReason) return;
    roster.startReason = reason;
    roster.decide();
    roster.journal.note("warn", undefined, `cannot serve yet: ${reason}`);
  }
}
