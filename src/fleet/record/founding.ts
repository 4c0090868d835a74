/** The loop that gets a proxy its first record, as `state/starting.ts` says. */

import { UserError } from "../../support/errors.ts";
import { ManagementError } from "../rabbit/management.ts";
import { type FleetRecord, foundRecord } from "../state/record.ts";
import { chooseFounder, nextStart, replacement } from "../state/starting.ts";
import { claim, diskId, exchangeAll } from "./keeper.ts";
import type { Contact } from "./member.ts";
import type { Roster } from "./roster.ts";

const RETRY_MS = 1000;

/** Starts a new fleet. */
export async function found(roster: Roster, home: Contact, others: readonly Contact[]): Promise<void> {
  const nodes = await Promise.all(
    [home, ...others].map(async (contact) => ({
      contact,
      id: contact.found?.kind === "none" ? await diskId(contact) : roster.host.randomId(),
      tag: contact.member.defaultTag,
    })),
  );
  const { id } = nodes[0]!;
  const made = foundRecord(roster.host.randomId(), roster.clock.wallMs(), id, nodes);
  const written = (record: FleetRecord): void => roster.report({ kind: "founded", record, nodes });
  await claim(roster, home, id, () => made, written);
}

export class Starter {
  readonly #roster: Roster;
  #firstTriedAt: number | undefined;
  #foundingAt = 0;

  constructor(roster: Roster) {
    this.#roster = roster;
  }

  async turn(): Promise<number> {
    const roster = this.#roster;
    const other = replacement(roster);
    if (other) {
      for (const { store } of roster.contacts()) store.reset();
      roster.report({ kind: "replaced", record: other });
    }
    const start = roster.record ? undefined : nextStart(roster);
    if (start?.kind === "resume") roster.report({ kind: "resumed", record: start.record });
    else if (start?.kind === "wait") this.#explain(start.reason);
    // Founding reads every node's definitions, so it is not tried at each change.
    else if (start && roster.clock.nowMs() >= this.#foundingAt) {
      await (roster.source ? found(roster, roster.source, []) : this.#foundOnAll()).catch(
        (error: unknown) => {
          if (!(error instanceof UserError)) throw error;
          this.#explain(error.message);
        },
      );
      this.#foundingAt = roster.clock.nowMs() + RETRY_MS;
    }
    return RETRY_MS;
  }

  async #foundOnAll(): Promise<void> {
    const roster = this.#roster;
    const first = roster.members.find((member) => member === roster.incumbent?.member);
    if (first && !first.contact?.found) {
      throw new UserError(
        `node ${first.name} served alone and cannot be read: \`warren promote NODE\` starts without it`,
      );
    }
    const contacts = roster.contacts().filter((contact) => contact.found);
    const read = await Promise.all(
      contacts.map(async ({ name, reader }) => ({ name, contents: await reader.snapshot() })),
    );
    const nowMs = roster.clock.nowMs();
    const choice = chooseFounder(roster, read, nowMs - (this.#firstTriedAt ??= nowMs));
    if (typeof choice === "string") throw new UserError(choice);
    // Another proxy may have founded the fleet, and begun to copy, while the definitions were read.
    if ((await exchangeAll(contacts)).includes(false))
      throw new ManagementError("a node's record could not be read");
    if (roster.record || contacts.some((contact) => contact.found?.kind !== "none")) return;
    await found(roster, contacts[choice]!, contacts.toSpliced(choice, 1));
  }

  #explain(reason: string): void {
    if (reason !== this.#roster.startReason) this.#roster.report({ kind: "cannot start", reason });
  }
}
