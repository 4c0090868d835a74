/** This process's clients, and how busy each is. */

import type { Client } from "../../core/client/client.ts";
import type { Hub } from "../../core/hub.ts";
import { matcher, MAX_ROWS } from "../listing.ts";
import type { ClientQuery, ClientReport, ClientSort, Report } from "./report.ts";

const RATE_WINDOW_MS = 2000;

interface Reading {
  readonly published: number;
  readonly delivered: number;
  readonly publishRate: number;
  readonly deliveryRate: number;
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
  #readAtMs = performance.now();

  constructor(hub: Hub, signal: AbortSignal) {
    this.#hub = hub;
    const timer = setInterval(() => this.#read(), RATE_WINDOW_MS);
    signal.addEventListener("abort", () => clearInterval(timer));
  }

  list({ filter, sort }: ClientQuery): Report["clients"] {
    const matches = matcher(filter);
    const clients = openClients(this.#hub).filter(
      (client) => !filter || matches(Object.values(client.describe())),
    );
    return {
      total: clients.length,
      rows: topClients(
        clients.map((client) => this.#rowOf(client)),
        sort,
      ),
    };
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
    };
  }

  #read(): void {
    const nowMs = performance.now();
    const rate = (from: number | undefined, to: number): number =>
      Math.round(((to - (from ?? 0)) * 1000) / (nowMs - this.#readAtMs));
    for (const client of this.#hub.clients) {
      const { published, delivered } = client;
      const last = this.#readings.get(client);
      const publishRate = rate(last?.published, published);
      this.#readings.set(client, {
        published,
        delivered,
        publishRate,
        deliveryRate: rate(last?.delivered, delivered),
      });
    }
    this.#readAtMs = nowMs;
  }
}
