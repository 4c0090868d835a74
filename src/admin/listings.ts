/** The lists of clients and queues. Each answer is one page, however many there are. */

import type { Client } from "../core/client/client.ts";
import type { Hub } from "../core/hub.ts";
import { queueKey } from "../fleet/sync/definitions.ts";
import type { Depths } from "../fleet/rabbit/depths.ts";

const MAX_ROWS = 100;

export interface Listing<Row> {
  /** How many match the filter. */
  readonly total: number;
  readonly rows: readonly Row[];
}

export interface ClientRow extends ReturnType<Client["describe"]> {
  readonly ageMs: number;
  readonly channels: number;
  readonly consumers: number;
  readonly unconfirmed: number;
  readonly unacked: number;
}

export interface QueueRow {
  readonly vhost: string;
  readonly name: string;
  readonly type: string;
  readonly messages: number;
  /** In the order of the listing's `nodes`. Null where the queue is absent, or did not answer. */
  readonly depths: ({ readonly ready: number; readonly unacked: number } | null)[];
}

export interface QueueListing extends Listing<QueueRow> {
  /** When each was last counted. A node that is down keeps its last count. */
  readonly nodes: readonly { readonly name: string; readonly countedAt: string | undefined }[];
}

export function openClients(hub: Hub): Client[] {
  return [...hub.clients].filter((client) => client.isRunning);
}

/** Oldest first. */
export function listClients(hub: Hub, filter: string): Listing<ClientRow> {
  const matches = matcher(filter);
  const clients = openClients(hub).filter((client) => !filter || matches(Object.values(client.describe())));
  const rows = clients.slice(0, MAX_ROWS).map((client) => {
    const channels = [...client.channels];
    return {
      ...client.describe(),
      ageMs: Math.round(hub.nowMs - client.openedAtMs),
      channels: channels.length,
      consumers: channels.reduce((sum, { consumers }) => sum + consumers.byTag.size, 0),
      unconfirmed: channels.reduce((sum, { publisher }) => sum + publisher.pending, 0),
      unacked: channels.reduce((sum, { deliveries }) => sum + deliveries.unacked.size, 0),
    };
  });
  return { total: clients.length, rows };
}

type Counts = readonly { readonly node: string; readonly depths: Depths | undefined }[];

/** Merges the nodes' counts only when one is new, since that holds up traffic in a fleet of many queues. */
export class QueueLister {
  private counts: Counts = [];
  private rows: readonly QueueRow[] = [];

  /** Fullest first. */
  list(counts: Counts, filter: string): QueueListing {
    const isKnown =
      counts.length === this.counts.length &&
      counts.every(({ depths }, index) => depths === this.counts[index]!.depths);
    if (!isKnown) this.rows = merge(counts);
    this.counts = counts;
    const matches = matcher(filter);
    const rows = filter ? this.rows.filter(({ vhost, name }) => matches([vhost, name])) : this.rows;
    return {
      total: rows.length,
      rows: rows.slice(0, MAX_ROWS),
      nodes: counts.map(({ node, depths }) => ({ name: node, countedAt: depths?.time })),
    };
  }
}

function merge(counts: Counts): QueueRow[] {
  const rows = new Map<string, QueueRow & { messages: number }>();
  counts.forEach(({ depths }, index) => {
    for (const { vhost, name, type, ready, unacked, counted } of depths?.queues ?? []) {
      const key = queueKey(vhost, name);
      const row = rows.get(key) ?? { vhost, name, type, messages: 0, depths: counts.map(() => null) };
      rows.set(key, row);
      row.messages += ready + unacked;
      if (counted) row.depths[index] = { ready, unacked };
    }
  });
  return [...rows.values()].sort((a, b) => b.messages - a.messages || (a.name < b.name ? -1 : 1));
}

function matcher(filter: string): (texts: readonly string[]) => boolean {
  const wanted = filter.toLowerCase();
  return (texts) => texts.some((text) => text.toLowerCase().includes(wanted));
}
