/** This process's clients, and how busy each is. */

import { toText } from "../../amqp/text.ts";
import type { Client } from "../../core/client/client.ts";
import type { Hub } from "../../core/hub.ts";
import { matcher, MAX_ROWS } from "../listing.ts";
import type { ClientQuery, ClientReport, ClientSort, Report } from "./report.ts";

const RATE_WINDOW_MS = 2000;
/** Kinds of clients that have left, in one window. */
const MAX_DEPARTED = 1000;
const NOTHING_OPEN = { ageMs: 0, channels: 0, consumers: 0, unconfirmed: 0, unacked: 0 };

interface Reading {
  readonly published: number;
  readonly delivered: number;
  readonly publishRate: number;
  readonly deliveryRate: number;
  readonly publishesTo: ClientReport["publishesTo"];
}

/** What the clients of one name, login and host did in this window before they left. */
interface Departed {
  readonly who: ReturnType<Client["describe"]>;
  connections: number;
  published: number;
  delivered: number;
  publishesTo: ClientReport["publishesTo"];
}

export function openClients(hub: Hub): Client[] {
  return [...hub.clients].filter((client) => client.isRunning);
}

/** Highest first, and then oldest. */
export function topClients<Row extends ClientReport>(rows: Row[], sort: ClientSort): Row[] {
  return rows.sort((a, b) => b[sort] - a[sort] || b.ageMs - a.ageMs).slice(0, MAX_ROWS);
}

export class ClientMeter {
  readonly #hub: Hub;
  readonly #readings = new WeakMap<Client, Reading>();
  readonly #departing = new Map<string, Departed>();
  /** Of the last whole window. */
  #departed: readonly ClientReport[] = [];
  #readAtMs = performance.now();

  constructor(hub: Hub, signal: AbortSignal) {
    this.#hub = hub;
    hub.onDeparted = (client) => this.#depart(client);
    const timer = setInterval(() => this.#read(), RATE_WINDOW_MS);
    signal.addEventListener("abort", () => clearInterval(timer));
  }

  list({ filter, sort }: ClientQuery): Report["clients"] {
    const matches = matcher(filter);
    const rows = [...openClients(this.#hub).map((client) => this.#rowOf(client)), ...this.#departed].filter(
      ({ address, user = "", vhost = "", name = "", publishesTo = {} }) =>
        matches([address, user, vhost, name, ...Object.values<string>(publishesTo)]),
    );
    return { total: rows.length, rows: topClients(rows, sort) };
  }

  #rowOf(client: Client): ClientReport {
    const channels = [...client.channels];
    const { publishRate = 0, deliveryRate = 0 } = this.#readings.get(client) ?? {};
    return {
      ...client.describe(),
      ageMs: Math.round(this.#hub.nowMs - client.openedAtMs),
      channels: channels.length,
      consumers: channels.reduce((sum, { consumers }) => sum + consumers.byTag.size, 0),
      unconfirmed: channels.reduce((sum, { publisher }) => sum + publisher.pending, 0),
      unacked: channels.reduce((sum, { deliveries }) => sum + deliveries.unacked.size, 0),
      publishRate,
      deliveryRate,
      publishesTo: this.#targetOf(client),
    };
  }

  #targetOf(client: Client): ClientReport["publishesTo"] {
    const { target } = client;
    return target
      ? { exchange: toText(target.exchange), routingKey: toText(target.routingKey) }
      : this.#readings.get(client)?.publishesTo;
  }

  /** One that has outlasted two windows has had a row of its own. */
  #depart(client: Client): void {
    const { published, delivered } = client;
    if (published + delivered === 0 || this.#hub.nowMs - client.openedAtMs > 2 * RATE_WINDOW_MS) return;
    const described = client.describe();
    const who = { ...described, address: described.address.replace(/:\d+$/, "") };
    const key = JSON.stringify(who);
    const sum = this.#departing.get(key) ?? {
      who,
      connections: 0,
      published: 0,
      delivered: 0,
      publishesTo: undefined,
    };
    if (this.#departing.size < MAX_DEPARTED) this.#departing.set(key, sum);
    sum.connections++;
    sum.published += published;
    sum.delivered += delivered;
    sum.publishesTo ??= this.#targetOf(client);
  }

  #read(): void {
    const nowMs = performance.now();
    const rate = (count: number): number => Math.ceil((count * 1000) / (nowMs - this.#readAtMs));
    for (const client of this.#hub.clients) {
      const { published, delivered } = client;
      const last = this.#readings.get(client);
      this.#readings.set(client, {
        published,
        delivered,
        publishRate: rate(published - (last?.published ?? 0)),
        deliveryRate: rate(delivered - (last?.delivered ?? 0)),
        publishesTo: this.#targetOf(client),
      });
      client.target = undefined;
    }
    this.#departed = Array.from(this.#departing.values(), (sum) => ({
      ...sum.who,
      ...NOTHING_OPEN,
      publishRate: rate(sum.published),
      deliveryRate: rate(sum.delivered),
      publishesTo: sum.publishesTo,
      connectionRate: rate(sum.connections),
    }));
    this.#departing.clear();
    this.#readAtMs = nowMs;
  }
}
