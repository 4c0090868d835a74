/** What moving needs of the fleet. Nodes are known by the ids that the core knows them by. */

import type { QueueName } from "../../core/layout.ts";
import type { Stamper } from "../../core/stamps/stamp.ts";
import type { Clock } from "../host.ts";
import type { FleetEvent } from "../journal.ts";
import type { ByteChannel } from "../rabbit/byte-channel.ts";
import type { QueueDepth } from "../rabbit/depths.ts";
import type { GroupQueue, Groups } from "./groups.ts";
import type { Note } from "./report.ts";
import type { Wanted } from "./wanted.ts";

export interface Site {
  readonly clock: Clock;
  nowMs(): number;
  sleep(ms: number): Promise<void>;
  /** For the messages that this process carries. */
  readonly stamper: Stamper;
  /** Undefined while there is no home. */
  wanted(): Wanted | undefined;
  /** It has been down for a while. */
  isAbsent(node: string): boolean;
  nameOf(node: string): string;
  /** Every vhost has an entry. They come from a read of the home that is at most this old. */
  groups(ageMs: number): Promise<Groups>;
  /** The queues that are asked for, by `queueKey`, with what is ready at this moment. */
  count(node: string, asked: (queue: QueueName) => boolean): Promise<Map<string, QueueDepth>>;
  /** Those of the queues that have no consumer on the node. */
  unconsumed(node: string, vhost: string, queues: readonly string[]): Promise<string[]>;
  /** Those of the queues that are left to expire, since their first message has an `expiration` and is then dead-lettered. */
  delayed(node: string, vhost: string, queues: readonly string[]): Promise<Map<string, Note>>;
  /** Asks over AMQP, and leaves out the queues that are gone. */
  ask(
    node: string,
    vhost: string,
    queues: readonly string[],
  ): Promise<Map<string, { ready: number; consumers: number }>>;
  /** Tells what a move between these nodes would change about a queue, such as its TTL. */
  changes(from: string, to: string): Promise<(queue: QueueName) => Note | undefined>;
  /** Tells which queues must keep their publishes on the node, since an outsider consumes them there. */
  outsiders(node: string): Promise<(queue: QueueName) => Note | undefined>;
  /** As of the last `groups`. */
  queue(name: QueueName): GroupQueue | undefined;
  /** Whether it is written down that the node may hold their messages. If not, that begins. */
  mayHold(node: string, queues: readonly QueueName[]): boolean;
  connect(node: string): ByteChannel;
  note(level: FleetEvent["level"], node: string | undefined, message: string, details?: string[]): void;
}

export function byVhost(queues: readonly QueueName[]): Map<string, string[]> {
  const names = new Map<string, string[]>();
  for (const { vhost, name } of queues) (names.get(vhost) ?? names.set(vhost, []).get(vhost)!).push(name);
  return names;
}

/** Whether a queue has, or may have, messages that it has not handed out. */
export function hasBacklog(depth: QueueDepth | undefined): boolean {
  return depth !== undefined && depth.type !== "stream" && (depth.ready > 0 || !depth.counted);
}

export function describeQueue({ vhost, name }: QueueName): string {
  return `queue ${JSON.stringify(name)} in vhost ${JSON.stringify(vhost)}`;
}
