/** The loop that watches a node: its record, its shared values and its alarms. */

import { ManagementError } from "../rabbit/management.ts";
import { QUICK } from "./keeper.ts";
import type { Contact } from "./member.ts";
import type { Roster } from "./roster.ts";
import { renewVersion } from "./versions.ts";

/** How soon this proxy obeys another's drain or move of the home. */
export const POLL_MS = 500;
/** A link that publishes hears of an alarm at once, so this only spares the other clients finding out. */
const ALARMS_EVERY_MS = 2000;
const ALARMS_REFUSED_MS = 600_000;

export class Watcher {
  readonly #roster: Roster;
  readonly #contact: Contact;
  #alarmsReadAt = -Infinity;

  constructor(roster: Roster, contact: Contact) {
    this.#roster = roster;
    this.#contact = contact;
  }

  async turn(): Promise<number> {
    const [{ lone, clock }, contact] = [this.#roster, this.#contact];
    const began = clock.nowMs();
    if (lone || (await contact.exchange())) {
      await this.#readAlarms();
      if (contact.id && contact.informed) await this.#tidy();
    }
    return lone || contact.trouble ? POLL_MS : Math.max(1, began + POLL_MS - clock.nowMs());
  }

  async #readAlarms(): Promise<void> {
    const [roster, contact] = [this.#roster, this.#contact];
    if (!contact.alarm && roster.clock.nowMs() - this.#alarmsReadAt < ALARMS_EVERY_MS) return;
    this.#alarmsReadAt = roster.clock.nowMs();
    try {
      await contact.management.call("GET", "/health/checks/alarms", QUICK);
      if (contact.alarm) roster.report({ kind: "alarm read", contact, isOn: false });
    } catch (error) {
      if (!(error instanceof ManagementError)) throw error;
      if (error.status === 503) roster.report({ kind: "alarm read", contact, isOn: true });
      // The only node may have any login, and each refusal costs it a line in its log.
      if (error.status === 401 && roster.lone) this.#alarmsReadAt += ALARMS_REFUSED_MS;
    }
  }

  /** What can wait. It is tried again at the next turn. */
  async #tidy(): Promise<void> {
    try {
      await renewVersion(this.#roster, this.#contact);
      await this.#contact.store.compact(this.#roster.shared);
    } catch (error) {
      if (!(error instanceof ManagementError)) throw error;
    }
  }
}
