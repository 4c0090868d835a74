/** What the core needs to suppress duplicates: its peers' word, and where one stamp can enter a queue twice. */

import { fromText, toText } from "../amqp/text.ts";
import type { AcceptedChange } from "../core/host.ts";
import type { Answer, Copies, Question, Scope } from "../core/stamps/copies.ts";
import type { Fleet } from "../fleet/fleet.ts";
import type { Clock } from "../fleet/host.ts";
import { type Management, ManagementError } from "../fleet/rabbit/management.ts";
import { type Parameter, relayedVhosts } from "../fleet/rabbit/relays.ts";
import { messageOf } from "../support/errors.ts";
import type { Log } from "../support/log.ts";

const COPIES_TOPIC = "copy facts";
const RELAYS_TOPIC = "relays";
const DELETES_TOPIC = "deleted queue";
const PARAMETERS_EVERY_MS = 2000;
const EXCHANGES_EVERY_MS = 30_000;
/** For a node to list its relays once it has come, or has failed to. */
const LISTING_MS = 5000;
const TELL_PEERS_MS = 2000;
/** What a relay has published outlasts it. */
const RELAY_LINGER_MS = 60 * 60_000;
/** Each of these routes a publish once, as it comes. */
const KNOWN_TYPES = /^(direct|fanout|topic|headers|x-(consistent-hash|modulus-hash|random|local-random))$/;

/** The reading of one node's relays. A node that returns has a new one, and keeps its last word meanwhile. */
interface Listing {
  readonly management: Management;
  byParameters: string[];
  byExchanges: string[];
  exchangesDueMs: number;
  isReading: boolean;
  /** Undefined once it has answered. Until this time its answer is waited for. */
  awaitedUntilMs: number | undefined;
  hasWarned?: boolean;
}

/** A relay publishes a message again with the stamp that it found: a shovel, federation, an unknown exchange or an outsider. */
export class Duplicates {
  private readonly copies: Copies;
  private readonly fleet: Fleet;
  private readonly clock: Clock;
  private readonly log: Log;
  private readonly listings = new Map<string, Listing>();
  private readonly relayedUntilMs = new Map<string, number>();
  private cancelReading: (() => void) | undefined;

  constructor(copies: Copies, fleet: Fleet, clock: Clock, log: Log) {
    this.copies = copies;
    this.fleet = fleet;
    this.clock = clock;
    this.log = log;
    const { peers } = fleet;
    copies.scopeIn = (vhost) => this.scopeIn(toText(vhost));
    copies.witnesses = {
      self: peers.self,
      present: () => peers.present(),
      ask(question, withinMs, done) {
        void peers
          .ask<Answer>(COPIES_TOPIC, question, withinMs)
          .then(({ answers, silent }) => done([...answers.values()], silent.length === 0));
      },
    };
    peers.answer<Question>(COPIES_TOPIC, (question) => copies.answer(question));
    peers.answer<[string, string]>(DELETES_TOPIC, (names) => copies.queueDeleted(...names));
    peers.answer<[string, number][]>(RELAYS_TOPIC, (relays) => {
      for (const [vhost, forMs] of relays) this.noteRelay(vhost, forMs);
    });
    peers.onChange(() => void this.tellRelays());
  }

  /** The one place that decides where suppression is off. */
  private scopeIn(vhost: string): Scope {
    const nowMs = this.clock.nowMs();
    if ((this.relayedUntilMs.get(vhost) ?? -Infinity) > nowMs) return "nothing";
    const unlisted = this.currentListings().flatMap(({ awaitedUntilMs }) => awaitedUntilMs ?? []);
    if (unlisted.length === 0) return "everything";
    return unlisted.every((untilMs) => untilMs > nowMs) ? "undecided" : "own replays";
  }

  start(): void {
    this.cancelReading = this.clock.after(PARAMETERS_EVERY_MS, () => {
      this.start();
      if (this.copies.isOn) this.readAll();
    });
  }

  stop(): void {
    this.cancelReading?.();
  }

  /** A client's change of topology. */
  changed({ vhost, method }: AcceptedChange): void {
    if (method.name === "queue.delete") this.queueDeleted(vhost, method.queue);
    if (method.name === "exchange.declare" && !KNOWN_TYPES.test(method.type))
      void this.found([toText(vhost)]);
  }

  /** A write that `managementListen` has made, by its path below /api. Resolves once every proxy goes by it. */
  async written(method: string, segments: readonly string[], body: Buffer | undefined): Promise<void> {
    const [kind, first = "", second = ""] = segments;
    if (method === "DELETE" && kind === "queues" && segments.length === 3)
      this.queueDeleted(fromText(first), fromText(second));
    if (method === "DELETE" || !this.copies.isOn) return;
    if (kind === "exchanges" || kind === "definitions")
      for (const listing of this.listings.values()) listing.exchangesDueMs = 0;
    // A shovel that only moves a queue's messages may have gone before any list shows it.
    if (kind === "parameters") {
      const { value } = JSON.parse(body?.toString() ?? "{}") as Pick<Parameter, "value">;
      await this.found(relayedVhosts([{ vhost: second, component: first, value }]));
    } else if (kind === "definitions") {
      await Promise.all(this.currentListings().map((listing) => this.read(listing)));
    }
  }

  private queueDeleted(vhost: string, queue: string): void {
    this.copies.queueDeleted(vhost, queue);
    this.fleet.peers.announce(DELETES_TOPIC, [vhost, queue]);
  }

  private noteRelay(vhost: string, forMs: number): void {
    this.relayedUntilMs.set(vhost, Math.max(this.relayedUntilMs.get(vhost) ?? 0, this.clock.nowMs() + forMs));
  }

  /** The peers are told of a vhost that is new to this proxy, or of which they may soon forget. */
  private async found(vhosts: readonly string[]): Promise<void> {
    const soonMs = this.clock.nowMs() + RELAY_LINGER_MS - EXCHANGES_EVERY_MS;
    const news = vhosts.filter((vhost) => (this.relayedUntilMs.get(vhost) ?? -Infinity) < soonMs);
    for (const vhost of news) this.noteRelay(vhost, RELAY_LINGER_MS);
    if (news.length > 0) await this.tellRelays();
  }

  private async tellRelays(): Promise<void> {
    const nowMs = this.clock.nowMs();
    for (const [vhost, untilMs] of this.relayedUntilMs)
      if (untilMs < nowMs) this.relayedUntilMs.delete(vhost);
    const relays = [...this.relayedUntilMs].map(([vhost, untilMs]) => [vhost, untilMs - nowMs]);
    if (relays.length > 0) await this.fleet.peers.ask(RELAYS_TOPIC, relays, TELL_PEERS_MS);
  }

  /** Of the nodes that are here. Each is asked, since sync does not copy every relay. */
  private currentListings(): Listing[] {
    return this.fleet.apis().flatMap(({ node, management }) => {
      const last = this.listings.get(node);
      if (!management || last?.management === management) return management ? [last!] : [];
      const listing: Listing = {
        management,
        byParameters: last?.byParameters ?? [],
        byExchanges: last?.byExchanges ?? [],
        exchangesDueMs: 0,
        isReading: false,
        awaitedUntilMs: this.clock.nowMs() + LISTING_MS,
      };
      this.listings.set(node, listing);
      void this.read(listing);
      return [listing];
    });
  }

  private readAll(): void {
    const nodes = this.fleet.apis().map(({ node }) => node);
    for (const [node, { byParameters, byExchanges }] of this.listings) {
      if (nodes.includes(node)) void this.found([...byParameters, ...byExchanges]);
      else this.listings.delete(node);
    }
    // No other protocol has the property that a stamp is in.
    const publishers = this.fleet
      .outsiders()
      .filter((each) => each.publishes && each.protocol === "AMQP 0-9-1");
    void this.found(publishers.map(({ vhost }) => vhost));
    for (const listing of this.currentListings()) if (!listing.isReading) void this.read(listing);
  }

  private async read(listing: Listing): Promise<void> {
    const { management } = listing;
    if (!management.exists) return void (listing.awaitedUntilMs = 0);
    const options = { timeoutMs: LISTING_MS };
    listing.isReading = true;
    try {
      listing.byParameters = relayedVhosts(await management.list<Parameter>("/parameters", options));
      await this.found(listing.byParameters);
      if (this.clock.nowMs() >= listing.exchangesDueMs) await this.readExchanges(listing);
      listing.awaitedUntilMs = undefined;
      listing.hasWarned = false;
    } catch (error) {
      const nowMs = this.clock.nowMs();
      if (error instanceof ManagementError && error.status === 401) listing.awaitedUntilMs = 0;
      listing.awaitedUntilMs ??= nowMs + LISTING_MS;
      if (listing.awaitedUntilMs > nowMs || listing.hasWarned) return;
      listing.hasWarned = true;
      this.log.warn(
        { reason: messageOf(error) },
        "shovels cannot be listed, so most duplicates are delivered",
      );
    } finally {
      listing.isReading = false;
    }
  }

  private async readExchanges(listing: Listing): Promise<void> {
    const { management } = listing;
    // Only an administrator may read this. Any other login's lists leave vhosts out, and do not say so.
    await management.list("/topic-permissions?columns=vhost");
    const exchanges = await management.list<{ vhost: string; type: string }>(
      "/exchanges?disable_stats=true&columns=vhost,type",
    );
    listing.byExchanges = exchanges.flatMap(({ vhost, type }) => (KNOWN_TYPES.test(type) ? [] : [vhost]));
    listing.exchangesDueMs = this.clock.nowMs() + EXCHANGES_EVERY_MS;
    await this.found(listing.byExchanges);
  }
}
