import { shellWord } from "./rabbit/connect.ts";
import type { QueueDepth } from "./rabbit/depths.ts";

export interface WaitingQueue extends QueueDepth {
  /** Why its messages are still there. */
  readonly note?: string | undefined;
  /** What an operator can do about it. */
  readonly remedy?: string | undefined;
}

export interface DrainProgress {
  /** It is empty, and no proxy publishes to it. */
  readonly drained: boolean;
  /** Its publishes go to other nodes. */
  readonly handedOver: boolean;
  readonly messages: number;
  /** Carried to other nodes. */
  readonly moved: number;
  /** Left the node in a carry and reached no other. `problem` says more. */
  readonly missing?: number | undefined;
  /** The fullest queues. */
  readonly queues: readonly WaitingQueue[];
  readonly problem?: string;
}

export interface VhostDrain extends DrainProgress {
  readonly vhost: string;
  /** The node that took its publishes over, unless they were not here. */
  readonly to: string | undefined;
  /** It has been undrained, and its publishes are not back yet. `moved` then counts what has come back. */
  readonly returning: boolean;
  /** This proxy has not yet counted the vhost on the node, so `messages` says nothing. */
  readonly isUncounted?: true;
}

/** As advice quotes it. Without a vhost, it is for the whole node. */
export function drainCommand(node: string, vhost: string | undefined, option: string): string {
  return `\`warren drain ${node}${vhost === undefined ? "" : ` --vhost ${shellWord(vhost)}`} ${option}\``;
}
