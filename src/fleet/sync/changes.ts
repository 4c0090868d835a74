/** Sees to it that every node has a change, or is fenced with the change written down, before a client hears of it. */

import type { AcceptedChange } from "../../core/host.ts";
import type { Row } from "../peers/shared.ts";
import type { Contact, Member } from "../record/member.ts";
import {
  type Change,
  deletesOf,
  keyOf,
  methodChange,
  type TopologyMethod,
  writtenKey,
} from "../record/missed.ts";
import { hasJoined } from "../record/record.ts";
import type { Roster } from "../record/roster.ts";

/** Changes that were made lately, whose repeats call for no new version. */
const REMEMBERED_CHANGES = 10_000;

export class Changes {
  readonly #roster: Roster;
  readonly #made = new Set<string>();

  constructor(roster: Roster) {
    this.#roster = roster;
  }

  /** A client's change. What is temporary needs a fence and no replay, and a purge needs neither. */
  accepted({ vhost, method, life, home, takers }: AcceptedChange): Promise<boolean> | undefined {
    if (method.name === "queue.purge" && life !== "exclusive") return undefined;
    const change = (): Change =>
      method.name === "queue.delete"
        ? { kind: "deletion", vhost, queue: method.queue }
        : methodChange(vhost, method as TopologyMethod);
    return this.made(
      life === "lasting" ? [change()] : [],
      this.#roster.members.find(({ name }) => name === home),
      this.#roster.contacts().filter(({ name }) => takers.includes(name)),
      true,
    );
  }

  /**
   * Returns nothing if the client may be answered at once. Otherwise it resolves to whether the change stands: if not,
   * the home has moved meanwhile.
   */
  made(
    changes: readonly Change[],
    home: Member | undefined,
    takers: readonly Contact[],
    isRouting = false,
  ): Promise<boolean> | undefined {
    const roster = this.#roster;
    const { record, fencing, shared } = roster;
    if (roster.lone || !record) return undefined;
    const keys = changes.map(keyOf);
    this.#count(keys);
    for (const change of changes) roster.holdings.changed(change);
    const [rows, missing] = [[] as Row[], [] as string[]];
    const stamps = changes.map(() => shared.nextStamp());
    for (const [index, change] of changes.entries()) {
      if (change.kind === "definition" && change.digest)
        shared.merge([
          roster.written.removal(writtenKey(change.of, change.key, change.digest), stamps[index]),
        ]);
    }
    // A home that has been replaced took it first, and may since have been compared with one that did not have it yet.
    // But sync changes routing only behind a fence, of which a proxy with a lease has heard.
    const isUntouched = (contact: Contact): boolean =>
      isRouting &&
      contact.isUnfencedSinceHome &&
      roster.clock.nowMs() < roster.lease.untilMs(roster.contacts());
    const sure = takers.filter(
      (contact) => contact.member !== home || contact.id === record.home.node || isUntouched(contact),
    );
    for (const id of fencing.targets()) {
      const fences = roster.fencesOf(id);
      const took = sure.some((contact) => contact.id === id) && !keys.some((key) => fences.wouldUndo(key));
      if (took) {
        for (const key of keys) fences.missed.remove(key);
        continue;
      }
      missing.push(id);
      // One that has never joined holds no messages, and is filled by comparison.
      if (!hasJoined(record, id)) continue;
      changes.forEach((change, index) => {
        const row = fences.add(change, stamps[index]!);
        if (row) rows.push(row);
      });
    }
    if (missing.length === 0) return undefined;
    const isQuick = missing.every((id) => fencing.isObeyed(id));
    if (isQuick && (changes.length === 0 || this.#isStored())) return undefined;

    // The home may have moved while the other nodes were waited for, and more than once.
    const { trail, ...latest } = record.home;
    const { epoch = -Infinity } = [latest, trail.at(-1)].find((term) => term?.node === home?.lastId) ?? {};
    fencing.announce(rows);
    const write = (obeyed: Promise<unknown>): Promise<unknown> => Promise.all([obeyed, fencing.write()]);
    const written = fencing.whileFenced(missing, "it missed a change", write);
    // Under another home, sync may have taken it from the nodes that had it.
    return written.then(
      () =>
        roster.source !== undefined &&
        takers.includes(roster.source) &&
        roster.record!.home.epoch <= epoch + 1,
    );
  }

  #isStored(): boolean {
    const { lease, shared } = this.#roster;
    return this.#roster.contacts().every((contact) => !lease.answers(contact) || contact.store.isAt(shared));
  }

  #count(keys: readonly string[]): void {
    for (const key of keys) {
      const isDeclare = deletesOf(key).length > 0 && !key.startsWith('["binding"');
      if (isDeclare && this.#made.has(key)) continue;
      if (key.includes('.delete"') || this.#made.size >= REMEMBERED_CHANGES) this.#made.clear();
      if (isDeclare) this.#made.add(key);
      this.#roster.changeCount++;
    }
  }
}
