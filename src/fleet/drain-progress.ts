import type { QueueDepth } from "./rabbit/depths.ts";

export interface DrainProgress {
  /** The node is empty, and no proxy publishes to it. */
  readonly drained: boolean;
  readonly messages: number;
  /** Carried to the home by this proxy. */
  readonly moved: number;
  /** The fullest queues. A note says why one was not moved. */
  readonly queues: readonly (QueueDepth & { readonly note?: string | undefined })[];
  readonly problem?: string;
}
