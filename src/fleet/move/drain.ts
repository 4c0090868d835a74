/** The loop that counts a node's messages, and sees a drain through. */

import { UserError } from "../../support/errors.ts";
import { queueKey } from "../definitions/definitions.ts";
import { isoTime } from "../host.ts";
import {
  mayHoldMessages,
  readContents,
  totalMessages,
  TOTALS_LAG_MS,
  type QueueDepth,
} from "../rabbit/depths.ts";
import { POLL_MS } from "../record/keeper.ts";
import type { Contact } from "../record/member.ts";
import { moveQueue } from "./carry.ts";
import type { Roster } from "../record/roster.ts";

const DRAINING_EVERY_MS = 500;
const IDLE_EVERY_MS = 10_000;
/** Counting wakes every queue, so it may take up only one part in this many of a broker's time. */
const IDLE_COST_SHARE = 50;
const MAX_QUEUES_SHOWN = 20;

/** Counts the node's queues now, and keeps the result for when it is down. */
export async function countQueues(contact: Contact, exact = false): Promise<readonly QueueDepth[]> {
  const { management, endpoint } = contact;
  const queues = await readContents(management, endpoint, exact);
  contact.member.depths = { time: isoTime(contact.host.clock), queues };
  return queues;
}

export class Drainer {
  readonly #roster: Roster;
  readonly #contact: Contact;
  #countAt = 0;
  #drain: { since: number; moved: number; wasEmpty: boolean } | undefined;

  constructor(roster: Roster, contact: Contact) {
    this.#roster = roster;
    this.#contact = contact;
  }

  get #draining(): boolean {
    const contact = this.#contact;
    return (
      !contact.signal.aborted && contact !== this.#roster.home && this.#roster.has(contact.member, "draining")
    );
  }

  async turn(): Promise<number> {
    const contact = this.#contact;
    if (!this.#draining) contact.progress = this.#drain = undefined;
    if (this.#roster.lone || !contact.id) return POLL_MS;
    // Another proxy may have undrained it.
    contact.member.moving &&= this.#roster.has(contact.member, "draining");
    const began = this.#roster.clock.nowMs();
    const busy = this.#draining && !contact.progress?.drained;
    if (!busy && began < this.#countAt) return POLL_MS;
    try {
      if (this.#draining) await this.#advance();
      else await countQueues(contact);
    } catch (error) {
      if (!(error instanceof UserError)) throw error;
      const last = contact.progress ?? { messages: 0, moved: 0, queues: [] };
      if (this.#draining) contact.progress = { ...last, drained: false, problem: error.message };
    }
    const costMs = this.#roster.clock.nowMs() - began;
    this.#countAt =
      this.#roster.clock.nowMs() + Math.max(IDLE_EVERY_MS, IDLE_COST_SHARE * (busy ? 0 : costMs));
    this.#roster.decide();
    return Math.max(DRAINING_EVERY_MS, Math.min(costMs, IDLE_EVERY_MS));
  }

  async #advance(): Promise<void> {
    const contact = this.#contact;
    const drain = (this.#drain ??= { since: this.#roster.clock.nowMs(), moved: 0, wasEmpty: false });
    // Other proxies stop publishing when they next read the record, and the totals show that only later.
    const trusted = this.#roster.clock.nowMs() - drain.since > 2 * POLL_MS + TOTALS_LAG_MS;
    const unconfirmed = this.#roster.traffic.unconfirmed(contact.name);
    const last = trusted && drain.wasEmpty;
    const counted = await countQueues(contact, last && !contact.progress?.drained);
    const holding = counted.filter(mayHoldMessages).sort((a, b) => b.ready + b.unacked - a.ready - a.unacked);
    // One count is no snapshot: a message that is dead-lettered meanwhile can be in neither queue's figure.
    drain.wasEmpty = holding.length === 0 && unconfirmed === 0;

    const notes = new Map(
      contact.progress?.queues.map((queue) => [queueKey(queue.vhost, queue.name), queue.note]),
    );
    const show = (): void => {
      contact.progress = {
        drained: last && drain.wasEmpty,
        messages: totalMessages(holding),
        moved: drain.moved,
        queues: holding.slice(0, MAX_QUEUES_SHOWN).map((queue) => ({
          ...queue,
          note: queue.obstacle?.note ?? notes.get(queueKey(queue.vhost, queue.name)),
        })),
      };
    };
    show();
    for (const queue of holding) {
      const { home } = this.#roster;
      const wanted = (): boolean => this.#draining && contact.member.moving && this.#roster.home === home;
      const key = queueKey(queue.vhost, queue.name);
      const { unmovable } = contact.member;
      if (!home || home.alarm || !wanted() || queue.ready === 0 || unmovable.has(key)) continue;
      const obstacle = await moveQueue({
        queue,
        from: contact.endpoint,
        to: home.endpoint,
        fromTag: this.#roster.tagOf(contact.member),
        signals: [contact.signal, home.signal],
        wanted,
        moved: (count) => {
          drain.moved += count;
          show();
        },
      });
      notes.set(key, obstacle?.note);
      if (obstacle?.final) unmovable.add(key);
      show();
    }
  }
}
