/** The loop that replays on a node the changes that it missed. It needs no home, and runs before any comparison. */

import { toText } from "../../amqp/text.ts";
import { UserError } from "../../support/errors.ts";
import { translateMethod } from "../../translation/methods.ts";
import { KINDS, SHAPES } from "../definitions/definitions.ts";
import { dialectOf } from "../definitions/dialects.ts";
import { queueDelete } from "../definitions/methods.ts";
import { NOTHING } from "../definitions/reader.ts";
import { AmqpError, type ByteChannel, ChannelClosed } from "../rabbit/byte-channel.ts";
import { grantAdvice } from "../rabbit/connect.ts";
import { path } from "../rabbit/management.ts";
import type { Fences, Owed } from "../record/fences.ts";
import { readShared } from "../record/keeper.ts";
import type { Contact } from "../record/member.ts";
import { destroys, inReplayOrder, keyOf, methodOf, type TopologyMethod } from "../record/missed.ts";
import { hasJoined } from "../record/record.ts";
import type { Roster } from "../record/roster.ts";
import { attach } from "./attach.ts";
import { LockTaken, NoSuchVhost, withLock } from "./lock.ts";
import { replayDefinition } from "./replay-definition.ts";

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

  constructor(roster: Roster, contact: Contact) {
    this.#roster = roster;
    this.#contact = contact;
  }

  async turn(): Promise<number> {
    const [roster, contact] = [this.#roster, this.#contact];
    if (!contact.id || !contact.informed || contact.trouble) return RETRY_MS;
    const fences = roster.fencesOf(contact.id);
    try {
      if (fences.owedCount > 0) await this.#replay(fences);
      contact.replayTrouble = undefined;
    } catch (error) {
      if (!(error instanceof UserError)) throw error;
      contact.replayTrouble = `it cannot catch up: ${error.message}`;
      return error instanceof LockTaken ? 2 * SOON_MS : RETRY_MS;
    }
    if (!contact.replayed || contact.stage !== "admitted") contact.syncWakeup.wake();
    contact.replayed = true;
    // Its messages need not wait for a comparison with a home that cannot be read.
    const { home, record } = roster;
    const isSafe = hasJoined(record!, contact.id) && !contact.restored && !fences.lostPurges;
    if (contact.stage === "detached" && home?.trouble && isSafe) await attach(roster, contact);
    return fences.owedCount > 0 ? SOON_MS : contact.stage === "detached" ? RETRY_MS : IDLE_MS;
  }

  async #replay(fences: Fences): Promise<void> {
    const [roster, contact] = [this.#roster, this.#contact];
    const owed = inReplayOrder(fences.owed());
    // A message that a consumer holds escapes a purge, and a peer may know that the node served apart.
    const destructive = owed.filter(({ key }) => destroys(key));
    if (destructive.length > 0)
      await roster.fencing.settle(destructive.map(({ table, key, entry }) => [table.name, key, entry]));
    if (contact.reader.last === NOTHING) await contact.reader.snapshot();

    const methods = new Map<string, Owed[]>();
    const definitions: [rank: number, owed: Owed][] = [];
    for (const each of owed) {
      const { change } = each.entry.value!;
      if (change.kind === "deleted vhost") await this.#deleteVhost(each, toText(change.vhost));
      else if (change.kind === "definition") definitions.push([KINDS.indexOf(change.of), each]);
      else
        methods
          .set(change.vhost, methods.get(change.vhost) ?? [])
          .get(change.vhost)!
          .push(each);
    }
    const ordered = definitions.sort(([a], [b]) => a - b).map(([, each]) => each);
    await this.#inVhost(contact.member.config.vhost, ordered, (each) =>
      replayDefinition(roster, contact, each),
    );
    for (const [vhost, list] of methods)
      await this.#inVhost(toText(vhost), list, (each, channel) => this.#method(each, channel));
    const done = owed.filter(({ table, key }) => !table.live.has(key)).length;
    if (done > 0 && !contact.replayed)
      roster.journal.note("info", contact.name, `node ${contact.name} caught up on ${done} missed changes`);
  }

  async #inVhost(vhost: string, list: readonly Owed[], apply: Apply): Promise<void> {
    const [roster, contact] = [this.#roster, this.#contact];
    if (list.length === 0) return;
    try {
      await withLock(contact, vhost, async (channel) => {
        // Whoever had the lock before has recorded there what it applied.
        await readShared(roster, contact);
        let done: Owed[] = [];
        try {
          for (const each of list) {
            if (each.table.live.get(each.key)?.stamp !== each.entry.stamp) continue;
            if (this.#isOutdated(each) || (await apply(each, channel))) done.push(each);
            if (done.length < BATCH) continue;
            await this.#record(done);
            done = [];
          }
        } finally {
          await this.#record(done);
        }
      });
    } catch (error) {
      if (!(error instanceof NoSuchVhost)) throw error;
      // There is nothing to purge, and comparing copies the rest.
      await this.#record(list);
    }
  }

  /** Deleted since; or changed again, which another node missed and this one did not. */
  #isOutdated(owed: Owed): boolean {
    const roster = this.#roster;
    if (roster.fencesOf(this.#contact.id!).isVoid(owed)) return true;
    const { key, entry } = owed;
    if (destroys(key) || entry.value!.change.kind === "definition") return false;
    const later = key.replace(/^\["exchange\.delete"/, '["exchange.declare"');
    const stampIn = (table: Owed["table"]): number => table.all.get(later)?.stamp ?? 0;
    const own = Math.max(entry.stamp, stampIn(owed.table));
    return roster.fencing.targets().some((id) => stampIn(roster.fencesOf(id).missed) > own);
  }

  async #method({ key, entry }: Owed, channel: ByteChannel): Promise<boolean> {
    const { change } = entry.value!;
    if (change.kind !== "method") return true;
    const { reader, member } = this.#contact;
    const [node, home] = [dialectOf(reader.last), dialectOf(this.#roster.homeDefinitions ?? reader.last)];
    const method = translateMethod(methodOf(change), change.vhost, node, home) as TopologyMethod;
    // Translation drops the condition where the queue takes none, and nothing here can check it instead.
    if (method.name === "queue.delete" && (methodOf(change) as typeof method).ifEmpty && !method.ifEmpty)
      return true;
    const answer = await channel.attempt(method, `${method.name}-ok`).catch((error: AmqpError) => {
      // A method that closes the connection would do so every time. Comparing finds what it leaves undone.
      if ((error.replyCode ?? 0) >= 500) return undefined;
      throw error;
    });
    if (!(answer instanceof ChannelClosed) || !destroys(key)) return true;
    if (answer.replyCode === 403)
      throw new AmqpError(`${answer.message}: ${grantAdvice(member.config, toText(change.vhost))}`);
    // A queue whose broker is down is also "not found".
    if (answer.replyCode === 404 && !answer.message.includes("no queue")) throw answer;
    return true;
  }

  /** Its queues go over AMQP, since a request to the API could land late, after the vhost has been made again. */
  async #deleteVhost(owed: Owed, vhost: string): Promise<void> {
    const [roster, contact] = [this.#roster, this.#contact];
    await this.#inVhost(vhost, [owed], async (_, channel) => {
      for (const { row } of (await contact.reader.reread("queues", SHAPES.queues.list)).values()) {
        if (row.vhost !== vhost || row["exclusive"] === true) continue;
        await channel.call(queueDelete(row.name), "queue.delete-ok");
      }
      const key = JSON.stringify([vhost]);
      const made = keyOf({ kind: "definition", of: "vhosts", key, digest: undefined, over: [] });
      const { source } = roster;
      const onHome =
        source && (await source.reader.reread("vhosts", SHAPES.vhosts.list).catch(() => undefined));
      if (onHome?.has(key) === false && !roster.fencesOf(contact.id!).missed.live.has(made))
        await contact.management.call("DELETE", path`/vhosts/${vhost}`);
      return true;
    });
  }

  /** On the node first: whoever takes the lock next must find it there, once anyone may have admitted the node. */
  async #record(done: readonly Owed[]): Promise<void> {
    const [roster, contact] = [this.#roster, this.#contact];
    const rows = done.map(({ table, key, entry }) => table.removal(key, entry.stamp));
    await contact.store.write(roster.record!.fleet, rows);
    roster.shared.merge(rows);
  }
}
