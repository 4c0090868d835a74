/** How many messages a node's queues hold. */

import { fromText } from "../../amqp/text.ts";
import type { Method } from "../../amqp/methods.ts";
import { isSureCount, passiveDeclare, QUORUM_COUNT_MS } from "../../amqp/passive.ts";
import { messageOf } from "../../support/errors.ts";
import type { Clock, Endpoint } from "../host.ts";
import { isOwnQueue } from "../own.ts";
import { AmqpError, type ByteChannel, ChannelClosed, LoginRefused, withChannel } from "./byte-channel.ts";
import { ManagementError, Management, path } from "./management.ts";

/** These totals come from the queues themselves. The usual ones are statistics, seconds old. */
const TOTALS =
  "/queues?disable_stats=true&enable_queue_totals=true" +
  "&columns=vhost,name,type,exclusive,messages,messages_ready,messages_unacknowledged,state,leader,members,online";
const EXCHANGES = "/exchanges?disable_stats=true&columns=vhost,name,type,messages_delayed";
const DELAYED = "x-delayed-message";
const COUNT_TIMEOUT_MS = 30_000;
const COUNT_TRIES = 8;
const ROUND_TRIPS = 4;

/** The totals of quorum queues and streams are renewed only every 5 s. */
export const TOTALS_LAG_MS = 6000;

export interface QueueDepth {
  readonly vhost: string;
  readonly name: string;
  readonly type: string;
  readonly exclusive: boolean;
  readonly ready: number;
  readonly unacked: number;
  /** Held where no consumer can take it yet: a dead letter on its way, or a delayed message. */
  readonly hidden?: number;
  /** Why waiting for consumers or moving messages will not empty it, and what to do. */
  readonly obstacle?: { readonly note: string; readonly remedy: string };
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
  messages?: unknown;
  state?: unknown;
  leader?: string | null;
  members?: string[] | null;
  online?: string[] | null;
}

const OBSTACLES = {
  leaderless: { note: "it has no leader, so it cannot be counted", remedy: "start its cluster's brokers" },
  hidden: {
    note: "it holds dead letters that their target has not taken, or retries that are not yet due",
    remedy: "make sure that its dead-letter exchange routes to a queue with room",
  },
  stream: {
    note: "it is a stream, whose messages cannot move and stay on this node",
    remedy: "once nobody needs them, run `warren discard-streams` for this node",
  },
  delayed: { note: "the exchange keeps its messages until they are due", remedy: "wait for them" },
} as const;

const countOf = (value: unknown): number => (typeof value === "number" ? value : 0);

/** Without a leader a quorum queue reads 0, or its last count. RabbitMQ 3.10 still calls it running. */
function hasLeader({ state, leader, members, online }: Totals): boolean {
  if (state !== undefined && state !== "running") return false;
  if (!members || !online) return true;
  return online.length > members.length / 2 && (leader === undefined || online.includes(leader ?? ""));
}

function depthOf(row: Totals): QueueDepth {
  const { vhost, name, type } = row;
  const [ready, unacked] = [countOf(row.messages_ready), countOf(row.messages_unacknowledged)];
  const counted = typeof row.messages_ready === "number";
  const depth = { vhost, name, type, exclusive: row.exclusive === true, ready, unacked, counted };
  if (type !== "quorum") return depth;
  if (!hasLeader(row)) return { ...depth, counted: false, obstacle: OBSTACLES.leaderless };
  const hidden = countOf(row.messages) - ready - unacked;
  return hidden > 0 ? { ...depth, hidden, obstacle: OBSTACLES.hidden } : depth;
}

/** The queues' own totals. Streams have none, and are left uncounted. */
export async function readDepths(management: Management): Promise<QueueDepth[]> {
  return (await management.list<Totals>(TOTALS)).filter(({ name }) => !isOwnQueue(name)).map(depthOf);
}

/**
 * All that a node holds: its queues, its streams, and a row for each exchange that holds delayed messages.
 * `exact` also asks over AMQP about each quorum queue that only seems empty.
 */
export async function readContents(
  management: Management,
  endpoint: Endpoint,
  exact: boolean,
): Promise<QueueDepth[]> {
  // A message that comes due between the two reads is then counted twice, and not missed.
  const delayed = await readDelayed(management, endpoint);
  const queues = await readDepths(management);
  const doubtful = queues.filter(
    (queue) => queue.type === "stream" || (exact && queue.type === "quorum" && !mayHoldMessages(queue)),
  );
  const recounted = new Map<QueueDepth, QueueDepth>();
  for (const vhost of new Set(doubtful.map((queue) => queue.vhost))) {
    const asked = doubtful.filter((queue) => queue.vhost === vhost);
    const names = asked.map(({ name }) => name);
    const counts = await countOverAmqp(endpoint, vhost, names).catch((error: unknown) => {
      if (exact) throw error;
    });
    for (const queue of counts ? asked : []) {
      const ready = counts?.get(queue.name)?.ready ?? 0;
      const stays = queue.type === "stream" && ready > 0;
      recounted.set(queue, { ...queue, ready, counted: true, ...(stays && { obstacle: OBSTACLES.stream }) });
    }
  }
  return [...queues.map((queue) => recounted.get(queue) ?? queue), ...delayed];
}

/** Each broker of a cluster keeps, and counts, only the delayed messages that it took itself. */
async function readDelayed(management: Management, { host, node }: Endpoint): Promise<QueueDepth[]> {
  const read = async (api: Management): Promise<(Totals & { messages_delayed?: unknown })[]> =>
    (await api.list<Totals>(EXCHANGES)).filter(({ type }) => type === DELAYED);
  const exchanges = await read(management);
  if (exchanges.length === 0) return [];
  const others = node.management
    .filter((url) => url !== management.url)
    .map((url) => new Management(host, { ...node, management: [url] }));
  const lists = [exchanges, ...(await Promise.all(others.map((api) => read(api).catch(() => []))))];
  for (const api of others) api.close();
  return exchanges
    .map(({ vhost, name }): QueueDepth => {
      const counts = lists.map(
        (list) => list.find((row) => row.vhost === vhost && row.name === name)?.messages_delayed,
      );
      return {
        vhost,
        name: `${name} (exchange)`,
        type: DELAYED,
        exclusive: false,
        ready: 0,
        unacked: 0,
        hidden: counts.reduce<number>((sum, count) => sum + countOf(count), 0),
        counted: counts.every((count) => typeof count === "number"),
        obstacle: OBSTACLES.delayed,
      };
    })
    .filter(mayHoldMessages);
}

export function mayHoldMessages(queue: QueueDepth): boolean {
  return totalMessages([queue]) > 0 || !queue.counted;
}

export function totalMessages(queues: readonly QueueDepth[]): number {
  return queues.reduce((sum, { ready, unacked, hidden = 0 }) => sum + ready + unacked + hidden, 0);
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
      const count = counterOn(channel, endpoint.host.clock);
      for (const name of names) {
        const answer = await count(name);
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

/** Two zeros are believed only if they come too soon for the broker to have given up on the queue. */
function counterOn(
  channel: ByteChannel,
  clock: Clock,
): (queue: string) => Promise<Method<"queue.declare-ok"> | ChannelClosed> {
  let roundTripMs = Infinity;
  let roundTrips = 0;
  return async (queue) => {
    for (let tries = 0; tries < COUNT_TRIES; tries++) {
      const askedAtMs = clock.nowMs();
      const answer = await channel.attempt(passiveDeclare(fromText(queue)), "queue.declare-ok");
      const tookMs = clock.nowMs() - askedAtMs;
      if (answer instanceof ChannelClosed || isSureCount(answer, tookMs)) return answer;
      // The node may only be far away.
      for (; roundTrips < ROUND_TRIPS; roundTrips++) {
        const sentAtMs = clock.nowMs();
        await channel.call({ name: "channel.flow", active: true }, "channel.flow-ok");
        roundTripMs = Math.min(roundTripMs, clock.nowMs() - sentAtMs);
      }
      if (tookMs < roundTripMs + QUORUM_COUNT_MS / 2) return answer;
    }
    throw new AmqpError(`queue ${JSON.stringify(queue)} is too slow to answer`);
  };
}

/** Whether the queue's first message has an `expiration`. It is taken, and put back as redelivered. */
export async function firstExpires(management: Management, vhost: string, queue: string): Promise<boolean> {
  const body = { count: 1, ackmode: "reject_requeue_true", encoding: "base64", truncate: 1 };
  const text = await management.call("POST", path`/queues/${vhost}/${queue}/get`, { body });
  const [first] = management.parse<{ properties: object }[]>(text ?? "[]");
  return first !== undefined && "expiration" in first.properties;
}
