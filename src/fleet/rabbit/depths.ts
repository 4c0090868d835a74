/** How many messages a node's queues hold. */

import { fromText } from "../../amqp/text.ts";
import { passiveDeclare } from "../../amqp/passive.ts";
import { messageOf } from "../../support/errors.ts";
import type { Endpoint } from "../host.ts";
import { isOwnQueue } from "../own.ts";
import { ChannelClosed, LoginRefused, withChannel } from "./byte-channel.ts";
import { ManagementError, type Management } from "./management.ts";

/** These totals come from the queues themselves. The usual ones are statistics, seconds old. */
const TOTALS =
  "/queues?disable_stats=true&enable_queue_totals=true" +
  "&columns=vhost,name,type,exclusive,messages_ready,messages_unacknowledged";
const COUNT_TIMEOUT_MS = 30_000;

/** The totals of quorum queues and streams are renewed only every 5 s. */
export const TOTALS_LAG_MS = 6000;

export interface QueueDepth {
  readonly vhost: string;
  readonly name: string;
  readonly type: string;
  readonly exclusive: boolean;
  readonly ready: number;
  readonly unacked: number;
  /** False for a queue that is down or did not answer, which may hold anything. */
  readonly counted: boolean;
}

export interface Depths {
  readonly time: string;
  readonly queues: readonly QueueDepth[];
}

interface Totals {
  vhost: string;
  name: string;
  type: string;
  exclusive?: boolean | null;
  messages_ready?: unknown;
  messages_unacknowledged?: unknown;
}

export async function readDepths(management: Management): Promise<QueueDepth[]> {
  const rows = (await management.list<Totals>(TOTALS)).filter(({ name }) => !isOwnQueue(name));
  return rows.map(
    ({ vhost, name, type, exclusive, messages_ready: ready, messages_unacknowledged: unacked }) => ({
      vhost,
      name,
      type,
      exclusive: exclusive === true,
      ready: typeof ready === "number" ? ready : 0,
      unacked: typeof unacked === "number" ? unacked : 0,
      counted: typeof ready === "number",
    }),
  );
}

/** As `readDepths`, and asks over AMQP about each quorum queue that only seems empty. */
export async function readExactDepths(management: Management, endpoint: Endpoint): Promise<QueueDepth[]> {
  const queues = await readDepths(management);
  const doubtful = queues.filter((queue) => queue.type === "quorum" && !mayHoldMessages(queue));
  const exact = new Map<QueueDepth, QueueDepth>();
  for (const vhost of new Set(doubtful.map((queue) => queue.vhost))) {
    const asked = doubtful.filter((queue) => queue.vhost === vhost);
    const counts = await countOverAmqp(
      endpoint,
      vhost,
      asked.map(({ name }) => name),
    );
    for (const queue of asked) exact.set(queue, { ...queue, ready: counts.get(queue.name)?.ready ?? 0 });
  }
  return queues.map((queue) => exact.get(queue) ?? queue);
}

export function mayHoldMessages({ ready, unacked, counted }: QueueDepth): boolean {
  return ready + unacked > 0 || !counted;
}

export function totalMessages(queues: readonly QueueDepth[]): number {
  return queues.reduce((sum, { ready, unacked }) => sum + ready + unacked, 0);
}

/** Leaves out the queues that are gone. A passive declare renews `x-expires`, so this is never routine. */
export async function countOverAmqp(
  endpoint: Endpoint,
  vhost: string,
  names: readonly string[],
): Promise<Map<string, { ready: number; consumers: number }>> {
  const counts = new Map<string, { ready: number; consumers: number }>();
  try {
    await withChannel(endpoint, { vhost, purpose: "count", timeoutMs: COUNT_TIMEOUT_MS }, async (channel) => {
      for (const name of names) {
        const answer = await channel.attempt(passiveDeclare(fromText(name)), "queue.declare-ok");
        if (!(answer instanceof ChannelClosed))
          counts.set(name, { ready: answer.messageCount, consumers: answer.consumerCount });
        else if (!answer.message.includes("NOT_FOUND - no queue")) throw answer;
      }
    });
  } catch (error) {
    throw new ManagementError(
      error instanceof LoginRefused ? error.message : `cannot count messages over AMQP: ${messageOf(error)}`,
    );
  }
  return counts;
}
