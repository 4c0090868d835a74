/** What a channel needs of the proxy and of its client. */

import type { Method } from "../../amqp/methods.ts";
import type { CloseReason } from "../../amqp/refusal.ts";
import type { Consumer } from "../consume/consumer.ts";
import type { ConsumeHub, ConsumingClient } from "../consume/needs.ts";
import type { AcceptedChange } from "../host.ts";
import type { NamedClient } from "../publish/uses.ts";
import type { PublishHub, PublishingClient } from "../publish/publisher.ts";
import type { Channel } from "./channel.ts";
import type { Tallies } from "./tallies.ts";

export interface ChannelHub extends PublishHub, ConsumeHub {
  readonly tallies: Tallies;
}

export interface ChannelClient extends PublishingClient, ConsumingClient, NamedClient {
  readonly links: PublishingClient["links"] & ConsumingClient["links"];
  readonly writable: boolean;
  readonly isYoung: boolean;
  readonly refusesPublishes: boolean;
  readonly linksPaused: boolean;
  readonly pausedBy: object | undefined;
  readonly owned: PublishingClient["owned"] & {
    diesWith(consumers: Iterable<Consumer>): boolean;
    isExclusive(queue: string): boolean;
    lifeOf(method: Method): AcceptedChange["life"];
  };
  hold(sizeBytes: number): void;
  /** The home has accepted a change of topology. */
  accepted(method: Method): void;
  freeNumber(channel: Channel): void;
  channelEnded(channel: Channel): void;
  close(closeReason: CloseReason): void;
}
