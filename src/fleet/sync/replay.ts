/** The loop that replays on a node the changes that it missed. It needs no home, and runs before any comparison. */

import { toText } from "../../amqp/text.ts";
import { UserError } from "../../support/errors.ts";
import { translateMethod } from "../../translation/methods.ts";
import { KINDS } from "../definitions/definitions.ts";
import { dialectOf } from "../definitions/dialects.ts";
import { NOTHING } from "../definitions/reader.ts";
import { type AmqpError, type ByteChannel } from "../rabbit/byte-channel.ts";
import type { Fences, Owed } from "../state/fences.ts";
import type { Contact } from "../record/member.ts";
import { inReplayOrder, isPolicy, methodOf, startsShovel, type TopologyMethod } from "../state/missed.ts";
import { hasJoined } from "../state/record.ts";
import type { Roster } from "../record/roster.ts";
import { attach } from "./attach.ts";
import { LockTaken, NoSuchVhost, withLock } from "./lock.ts";
import { replayDefinition, replayPolicies } from "./replay-definition.ts";
import { replayDeletions } from "./replay-deletions.ts";
import { Sync } from "./sync.ts";

const IDLE_MS = 60_000;
const SOON_MS = 100;
const RETRY_MS = 1000;
/** What has been applied is recorded on the node after this many. */
const BATCH = 100;

/** Resolves to whether the change is done with. */
type Apply = (owed: Owed, channel: ByteChannel) => Promise<boolean>;

export class Replayer {
  readonly #roster: Roster;
  readonly #contact: Contact;
  readonly #sync: Sync;

  constructor(roster: Roster, contact: Contact) {
    this.#roster = roster;
    this.#contact = contact;
    this.#sync = new Sync(contact);
  }

  async turn(): Promise<number> {
    const [roster, contact] = [this.#roster, this.#contact];
    if (!contact.id || !contact.informed || contact.trouble) return RETRY_MS;
    const fences = roster.fencesOf(contact.id);
    try {
      if (fences.owedCount > 0) await this.#replay(fences);
    } catch (error) {
      if (!(error instanceof UserError)) throw error;
      roster.report({ kind: "replayed", contact, trouble: error.message });
      return error instanceof LockTaken ? 2 * SOON_MS : RETRY_MS;
    }
    roster.report({ kind: "replayed", contact });
    // Its messages need not wait for a comparison with a home that cannot be read.
    const { home, record } = roster;
    const isSafe = hasJoined(record!, contact.id) && !contact.restored;
    if (contact.stage === "detached" && home?.trouble && isSafe) await attach(roster, contact);
    return fences.owedCount > 0 ? SOON_MS : contact.stage === "detached" ? RETRY_MS : IDLE_MS;
  }

  async #replay(fences: Fences): Promise<void> {
    const [roster, contact] = [this.#roster, this.#contact];
    const owed = inReplayOrder(fences.owed());
    if (contact.reader.last === NOTHING) await contact.reader.snapshot();

    const methods = new Map<string, Owed[]>();
    const deletions: Owed[] = [];
    const policies: Owed[] = [];
    const shovels: Owed[] = [];
    const definitions: [rank: number, owed: Owed][] = [];
    for (const each of owed) {
      const { change } = each.entry.value!;
      if (change.kind === "deletion") deletions.push(each);
      else if (change.kind === "definition" && isPolicy(change)) policies.push(each);
      else if (change.kind === "definition" && startsShovel(change)) shovels.push(each);
      else if (change.kind === "definition") definitions.push([KINDS.indexOf(change.of), each]);
      else
        methods
          .set(change.vhost, methods.get(change.vhost) ?? [])
          .get(change.vhost)!
          .push(each);
    }
    const { vhost: ownVhost } = contact.member.config;
    await this.#inVhost(ownVhost, deletions, async (list) => {
      if (await replayDeletions(roster, contact, this.#sync, list)) await this.#record(list);
    });
    // What was declared since must not be unbound with them.
    if (deletions.some((each) => this.#isOwed(each))) return;
    const ordered = definitions.sort(([a], [b]) => a - b).map(([, each]) => each);
    const define: Apply = (each) => replayDefinition(roster, contact, each);
    await this.#oneByOne(ownVhost, ordered, define);
    for (const [vhost, list] of methods)
      await this.#oneByOne(toText(vhost), list, (each, channel) => this.#method(each, channel));
    // A policy may dead-letter, and a shovel send, to what was declared before it.
    await this.#inVhost(ownVhost, policies, async (list) => {
      const due = list.filter((each) => !this.#isOutdated(each));
      if (await replayPolicies(roster, contact, due)) await this.#record(list);
    });
    await this.#oneByOne(ownVhost, shovels, define);
    const done = owed.filter((each) => !this.#isOwed(each)).length;
    if (done > 0 && !contact.replayed)
      roster.journal.note("info", contact.name, `node ${contact.name} caught up on ${done} missed changes`);
  }

  /** `work` gets those that are still owed once this proxy has the lock. */
  async #inVhost(
    vhost: string,
    list: readonly Owed[],
    work: (list: readonly Owed[], channel: ByteChannel) => Promise<void>,
  ): Promise<void> {
    if (list.length === 0) return;
    try {
      await withLock(this.#contact, vhost, async (channel) => {
        // Whoever had the lock before has recorded there what it applied.
        const rows = await this.#contact.store.read(this.#roster.record!.fleet);
        this.#roster.report({ kind: "rows stored", rows });
        await work(
          list.filter((each) => this.#isOwed(each)),
          channel,
        );
      });
    } catch (error) {
      if (!(error instanceof NoSuchVhost)) throw error;
      // Comparing copies the vhost, if the home has it.
      await this.#record(list);
    }
  }

  #oneByOne(vhost: string, all: readonly Owed[], apply: Apply): Promise<void> {
    return this.#inVhost(vhost, all, async (list, channel) => {
      const done: Owed[] = [];
      try {
        for (const each of list) {
          if (this.#isOwed(each) && (this.#isOutdated(each) || (await apply(each, channel)))) done.push(each);
          if (done.length === BATCH) await this.#record(done.splice(0));
        }
      } finally {
        await this.#record(done);
      }
    });
  }

  get #missed(): Fences["missed"] {
    return this.#roster.fencesOf(this.#contact.id ?? "").missed;
  }

  #isOwed({ key, entry }: Owed): boolean {
    return this.#missed.live.get(key)?.stamp === entry.stamp;
  }

  /** Deleted since; or changed again, which another node missed and this one did not. */
  #isOutdated(owed: Owed): boolean {
    const roster = this.#roster;
    if (roster.fencesOf(this.#contact.id!).isVoid(owed)) return true;
    const { key, entry } = owed;
    if (entry.value!.change.kind === "definition") return false;
    const later = key.replace(/^\["exchange\.delete"/, '["exchange.declare"');
    const stampIn = (table: Fences["missed"]): number => table.all.get(later)?.stamp ?? 0;
    const own = Math.max(entry.stamp, stampIn(this.#missed));
    return roster.targets().some((id) => stampIn(roster.fencesOf(id).missed) > own);
  }

  async #method({ entry }: Owed, channel: ByteChannel): Promise<boolean> {
    const { change } = entry.value!;
    if (change.kind !== "method") return true;
    const { reader } = this.#contact;
    const [node, home] = [dialectOf(reader.last), dialectOf(this.#roster.homeDefinitions ?? reader.last)];
    const method = translateMethod(methodOf(change), change.vhost, node, home) as TopologyMethod;
    // Comparing finds what a refusal leaves undone. A method that closes the connection would do so every time.
    await channel.attempt(method, `${method.name}-ok`).catch((error: AmqpError) => {
      if ((error.replyCode ?? 0) < 500) throw error;
    });
    return true;
  }

  /** On the node first: whoever takes the lock next must find it there, once anyone may have admitted the node. */
  async #record(done: readonly Owed[]): Promise<void> {
    const [roster, contact] = [this.#roster, this.#contact];
    const rows = done.map(({ key, entry }) => this.#missed.removal(key, entry.stamp));
    await contact.store.write(roster.record!.fleet, rows);
    roster.report({ kind: "rows stored", rows });
  }
}
