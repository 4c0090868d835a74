/** What moving needs of the fleet. Nodes are known by the ids that the core knows them by. */

import type { QueueName } from "../../core/layout.ts";
import type { FleetEvent } from "../journal.ts";
import type { QueueDepth } from "../rabbit/depths.ts";
import type { Carrier, Load } from "./carry.ts";
import type { Groups } from "./groups.ts";
import type { Wanted } from "./wanted.ts";

export interface Clock {
  nowMs(): number;
  sleep(ms: number): Promise<void>;
}

export interface Site extends Clock {
  /** Undefined while there is no home. */
  wanted(): Wanted | undefined;
  /** It has been down for a while. */
  isAbsent(node: string): boolean;
  nameOf(node: string): string;
  /** Every vhost has an entry. They come from a read of the home that is at most this old. */
  groups(ageMs: number): Promise<Groups>;
  /** The queues that are asked for, by `keyOf`, with what is ready at this moment. */
  count(node: string, asked: (queue: QueueName) => boolean): Promise<Map<string, QueueDepth>>;
  /** Those of the queues that have no consumer on the node. */
  unconsumed(node: string, vhost: string, queues: readonly string[]): Promise<string[]>;
  carrier(load: Load): Carrier;
  note(level: FleetEvent["level"], node: string | undefined, message: string, details?: string[]): void;
}

export function keyOf({ vhost, name }: QueueName): string {
  return `${vhost.length} ${vhost}${name}`;
}

/** Whether a queue has, or may have, messages that it has not handed out. */
export function hasBacklog(depth: QueueDepth | undefined): boolean {
  return depth !== undefined && depth.type !== "stream" && (depth.ready > 0 || !depth.counted);
}

export function describeQueue({ vhost, name }: QueueName): string {
  return `queue ${JSON.stringify(name)} in vhost ${JSON.stringify(vhost)}`;
}
