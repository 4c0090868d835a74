/** Says which node has each vhost's streams. Unlike the home, that never changes because a node fails. */

import type { StreamsView, Topology } from "../core/fleet-view.ts";
import { UserError } from "../support/errors.ts";
import type { Row, Table } from "./peers/shared.ts";
import { mayHoldMessages, readContents } from "./rabbit/depths.ts";
import { path } from "./rabbit/management.ts";
import { save } from "./record/keeper.ts";
import type { Member } from "./record/member.ts";
import { has } from "./state/record.ts";
import type { Roster } from "./record/roster.ts";

const TOPIC = "stream";
const SHARE_TIMEOUT_MS = 2500;
/** A read of the home that began this long after a vhost was placed has seen the stream, if it is still there. */
const FORGET_AFTER_MS = 10_000;

interface News {
  readonly rows: readonly Row[];
  readonly declared?: { readonly vhost: string; readonly method: string };
}

export interface Discard {
  readonly discarded: boolean;
  /** The node's streams that hold messages, as last counted. */
  readonly streams: readonly { readonly vhost: string; readonly name: string; readonly messages: number }[];
}

export class Streams {
  readonly #roster: Roster;
  /** By vhost, the id that the core knows the node by. */
  readonly #table: Table<string>;
  /** The ids of the nodes that have been in this proxy's config. */
  readonly #known = new Set<string>();
  /** When each vhost's entry was first seen as it is. */
  readonly #seen = new WeakMap<object, number>();
  #unplaced: string[] = [];
  #lastView = "[]";

  constructor(roster: Roster) {
    this.#roster = roster;
    this.#table = roster.shared.table("streams");
    roster.shared.onChange(() => this.follow());
    roster.peers.answer<News>(TOPIC, ({ rows, declared }) => {
      roster.shared.merge(rows);
      if (declared) roster.traffic.streams.declared(declared.vhost, Buffer.from(declared.method, "base64"));
      this.follow();
      return true;
    });
  }

  /** Cheap and without I/O, so that it can follow every change of the fleet. */
  follow(): void {
    const roster = this.#roster;
    for (const member of roster.members) this.#known.add(roster.tagOf(member));
    for (const [vhost, { value: node }] of this.#table.live) {
      if (this.#isLeftEmpty(node!)) this.#move(vhost, node);
    }
    // A fleet that has just grown has no record yet, and one that has just started no home.
    if (roster.record && roster.home) {
      for (const vhost of this.#unplaced.splice(0)) if (!this.#table.live.has(vhost)) void this.#place(vhost);
    }
    const view: StreamsView = [...this.#table.live].map(([vhost, { value: node }]) => ({
      vhost,
      node: node!,
      synced: this.#memberOf(node!)?.contact?.stage === "admitted",
    }));
    const text = JSON.stringify(view);
    if (text === this.#lastView) return;
    this.#lastView = text;
    roster.traffic.streams.set(view);
  }

  /** Places the streams that no client of a proxy declared, and forgets the vhosts that have none left. */
  homeRead({ queues }: Topology, ageMs: number): void {
    const vhosts = new Set(queues.flatMap(({ type, vhost }) => (type === "stream" ? [vhost] : [])));
    this.#unplaced = [...vhosts].filter((vhost) => !this.#table.live.has(vhost));
    this.follow();
    const readAt = this.#roster.clock.nowMs() - ageMs;
    for (const [vhost, entry] of this.#table.live) {
      if (!this.#seen.has(entry)) this.#seen.set(entry, this.#roster.clock.nowMs());
      if (!vhosts.has(vhost) && readAt - this.#seen.get(entry)! > FORGET_AFTER_MS) this.#table.remove(vhost);
    }
  }

  /** Resolves once the other proxies know where the vhost's streams are, and of this declare. */
  async share(vhost: string, method: Buffer): Promise<void> {
    if (!this.#table.live.has(vhost)) await this.#place(vhost);
    await this.#tell({ vhost, method: method.toString("base64") });
  }

  /** Begins the node's streams again, empty, on the nodes that their vhosts publish to. */
  async discard(member: Member, confirmed: boolean): Promise<Discard> {
    const roster = this.#roster;
    const { name, contact } = member;
    if (roster.lone || (contact && (contact === roster.home || !roster.has(member, "draining")))) {
      throw new UserError(`node ${name} is in use: run \`warren drain ${name}\` first`);
    }
    const count = async (): Promise<Discard["streams"]> =>
      (contact
        ? await readContents(contact.management, contact.endpoint, false)
        : (member.depths?.queues ?? [])
      )
        .filter((queue) => queue.type === "stream" && mayHoldMessages(queue))
        .map((queue) => ({ vhost: queue.vhost, name: queue.name, messages: queue.ready }));
    if (!confirmed) return { discarded: false, streams: await count() };

    const tag = roster.tagOf(member);
    for (const [vhost, { value }] of this.#table.live) {
      if (value === tag && !this.#move(vhost, tag))
        throw new UserError(`vhost ${JSON.stringify(vhost)} has not left node ${name} yet: try again`);
    }
    await save(roster);
    await this.#tell();
    const streams = await count();
    for (const stream of streams)
      await contact?.management.call("DELETE", path`/queues/${stream.vhost}/${stream.name}`);
    contact?.comparisons.want();
    roster.journal.note("warn", name, `the streams of node ${name} were discarded`);
    return { discarded: true, streams };
  }

  /** A first choice has the lowest stamp until the nodes have been read, so it cannot beat one that they hold. */
  async #place(vhost: string): Promise<void> {
    const node = this.#roster.traffic.streams.defaultNode(vhost);
    if (node === undefined) return;
    this.#table.set(vhost, node, (this.#table.all.get(vhost)?.stamp ?? 0) + 1);
    // If no node takes it now, the record's own loop writes it later.
    const saved = await save(this.#roster).then(
      () => true,
      () => false,
    );
    if (!saved || this.#table.get(vhost) !== node) return;
    this.#table.set(vhost, node);
    this.#note(vhost, node);
  }

  #move(vhost: string, from: string | undefined): boolean {
    const node = this.#roster.traffic.streams.defaultNode(vhost);
    if (node === undefined || node === from) return false;
    this.#roster.peers.announce(TOPIC, { rows: [this.#table.set(vhost, node)] });
    this.#note(vhost, node);
    return true;
  }

  #note(vhost: string, node: string): void {
    const name = this.#memberOf(node)?.name;
    this.#roster.journal.note("info", name, `node ${name} has the streams of vhost ${JSON.stringify(vhost)}`);
  }

  async #tell(declared?: News["declared"]): Promise<void> {
    const entries = [...this.#table.live].filter(([vhost]) => !declared || vhost === declared.vhost);
    const rows = entries.map(([vhost, entry]): Row => [this.#table.name, vhost, entry]);
    this.follow();
    await this.#roster.peers.ask(TOPIC, { rows, declared }, SHARE_TIMEOUT_MS);
  }

  /** Whether the node has been removed or drained, which it can be only with empty streams. */
  #isLeftEmpty(node: string): boolean {
    const { record } = this.#roster;
    const member = this.#memberOf(node);
    if (member) return member.contact?.progress?.drained === true;
    // Otherwise this proxy's config may just be older than the others'.
    return (
      this.#known.has(node) ||
      !!record?.nodes.some(({ id, tag }) => tag === node && has(record, id, "draining"))
    );
  }

  #memberOf(node: string): Member | undefined {
    return this.#roster.members.find((member) => this.#roster.tagOf(member) === node);
  }
}
