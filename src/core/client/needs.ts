/** What a client needs of the proxy. */

import type { Method } from "../../amqp/methods.ts";
import type { CloseReason } from "../../amqp/refusal.ts";
import type { ChannelHub } from "../channel/needs.ts";
import type { LinksHub } from "../upstream/links.ts";
import type { Client } from "./client.ts";

export interface ClientHub extends ChannelHub, LinksHub {
  readonly clients: Set<Client>;
  readonly outageMs: number;
  readonly fleetId: string | undefined;
  readonly drains: { roundIn(vhost: string): object | undefined };
  onDeparted(client: Client): void;
  outageReason(): CloseReason;
  accepted(client: Client, method: Method): void;
  guard(client: Client, work: () => void): void;
  reportBroken(error: unknown, fields: object): void;
}
