/** The list of clients. */

import type { Client } from "../core/client/client.ts";
import type { Hub } from "../core/hub.ts";
import { type Listing, matcher, MAX_ROWS } from "./listing.ts";

export interface ClientRow extends ReturnType<Client["describe"]> {
  readonly ageMs: number;
  readonly channels: number;
  readonly consumers: number;
  readonly unconfirmed: number;
  readonly unacked: number;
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
