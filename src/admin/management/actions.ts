/**
 * Getting and moving messages, and closing connections, on every node. Each node is asked in the caller's name, the home first.
 * One that has not caught up is left out: it may let in a user who was deleted.
 */

import { withoutStamp } from "../../core/stamps/stamp.ts";
import type { NodeApi } from "../../fleet/fleet.ts";
import { type Management, path } from "../../fleet/rabbit/management.ts";
import { type Answer, type Call, type Caller, refusal, withBody } from "./caller.ts";
import { parseObject } from "./rows.ts";
import type { Target } from "./target.ts";

const ANSWER_TIMEOUT_MS = 30_000;
const COUNT_TIMEOUT_MS = 2000;

export interface Action {
  readonly caller: Caller;
  readonly call: Call;
  readonly home: Management;
  readonly others: readonly NodeApi[];
}

interface Got {
  /** How many were ready behind it. */
  readonly message_count: number;
  readonly properties: { readonly cluster_id?: unknown };
}

/** Nothing may throw once the home has answered, since its messages may by then be in this answer alone. */
export async function getMessages(action: Action, { segments }: Target, body: Buffer): Promise<Answer> {
  const { caller, call, home, others } = action;
  const asked = parseObject(body);
  const answer = await caller.ask(home, call);
  if (answer.status !== 200 || !asked) return answer;
  const messages = home.parse<Got[]>(answer.text);
  const wanted = Number(asked["count"]);
  const missing: string[] = [];
  let left = messages.at(-1)?.message_count ?? 0;

  for (const { node, management, current } of others) {
    try {
      if (!management || !current) missing.push(node);
      else if (messages.length < wanted) {
        const rest = Buffer.from(JSON.stringify({ ...asked, count: wanted - messages.length }));
        const { status, text } = await caller.ask(management, {
          ...call,
          body: rest,
          timeoutMs: ANSWER_TIMEOUT_MS,
        });
        const more = status === 200 ? management.parse<Got[]>(text) : [];
        if (status !== 200 && status !== 404) missing.push(node);
        for (const message of more) messages.push(message);
        left += more.at(-1)?.message_count ?? 0;
      } else if (messages.length > 0) left += await readyOn(management, segments[2]!, segments[3]!);
    } catch {
      missing.push(node);
    }
  }
  const counted = messages.map((message, at) => ({
    ...message,
    properties: unstamped(message.properties),
    message_count: left + messages.length - 1 - at,
  }));
  return withBody(answer, counted, missing);
}

function unstamped(properties: Got["properties"]): Got["properties"] {
  const { cluster_id: id } = properties;
  return typeof id === "string" ? { ...properties, cluster_id: withoutStamp(id) } : properties;
}

/** Closing any one of a client's links closes the client, and so its other links. */
export async function closeConnections(
  { caller, call, home, others }: Action,
  isByUser: boolean,
): Promise<Answer> {
  const answer = await caller.ask(home, call);
  // A name stands for one connection. Two nodes may each have one of that name, and then the home's was meant.
  if (answer.status !== (isByUser ? 204 : 404)) return answer;
  const failed: string[] = [];
  for (const { node, management, current } of others) {
    if (!management || !current) continue;
    const other = await caller
      .ask(management, { ...call, timeoutMs: ANSWER_TIMEOUT_MS })
      .catch(() => undefined);
    if (!isByUser && other && other.status !== 404 && other.status < 500) return other;
    if (other?.status !== answer.status) failed.push(node);
  }
  if (failed.length === 0) return answer;
  return refusal(
    503,
    "service_unavailable",
    `Warren: could not close connections on node ${failed.join(", ")}`,
  );
}

/** The UI's "Move messages" is a shovel within one broker, which ends when it has moved what its queue held. */
export async function moveMessages({ caller, call, others }: Action): Promise<void> {
  const failed: string[] = [];
  for (const { node, management, current } of others) {
    const answer =
      management && current
        ? await caller.ask(management, { ...call, timeoutMs: ANSWER_TIMEOUT_MS }).catch(() => undefined)
        : undefined;
    if (!answer || answer.status >= 300) failed.push(node);
  }
  if (failed.length > 0) throw new Error(`the messages on node ${failed.join(", ")} were not moved`);
}

/** From a list, since RabbitMQ 3 gives one queue's count only as a statistic, seconds old. */
async function readyOn(management: Management, vhost: string, queue: string): Promise<number> {
  const page = await management.get<{ items: { name: string; messages_ready?: number }[] }>(
    path`/queues/${vhost}?page=1&page_size=500&name=${queue}&disable_stats=true&enable_queue_totals=true`,
    { timeoutMs: COUNT_TIMEOUT_MS },
  );
  return page?.items.find(({ name }) => name === queue)?.messages_ready ?? 0;
}
