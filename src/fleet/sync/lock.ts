/** One proxy at a time works on a vhost of a node, and what it sends cannot land after its turn has ended. */

import { passiveDeclare } from "../../amqp/passive.ts";
import type { Endpoint } from "../host.ts";
import { LOCK_QUEUE } from "../own.ts";
import { CLASSIC } from "../../amqp/tables.ts";
import { AmqpError, type ByteChannel, LoginRefused, withChannel } from "../rabbit/byte-channel.ts";
import { grantAdvice } from "../rabbit/connect.ts";
import { type Management, path } from "../rabbit/management.ts";

const HEARTBEAT_S = 3;
const TIMEOUT_MS = 15_000;

export interface Lockable {
  readonly endpoint: Endpoint;
  readonly management: Management;
  readonly signal: AbortSignal;
}

export class LockTaken extends AmqpError {}

export class NoSuchVhost extends AmqpError {}

/** The lock is an exclusive queue, so it ends with the connection that the work is done on. */
export function withLock<T>(
  node: Lockable,
  vhost: string,
  work: (channel: ByteChannel) => Promise<T>,
): Promise<T> {
  return inVhost(node, vhost, async (channel) => {
    const declare = { ...passiveDeclare(LOCK_QUEUE), passive: false, exclusive: true, arguments: CLASSIC };
    await channel.call(declare, "queue.declare-ok").catch((error: AmqpError) => {
      if (error.replyCode === 403)
        throw new AmqpError(`${error.message}: ${grantAdvice(node.endpoint.node, vhost)}`);
      throw error.replyCode === 405 ? new LockTaken("another proxy is working on it") : error;
    });
    return work(channel);
  });
}

export async function inVhost<T>(
  node: Lockable,
  vhost: string,
  work: (channel: ByteChannel) => Promise<T>,
): Promise<T> {
  const { management, endpoint, signal } = node;
  const options = { vhost, purpose: "sync", heartbeatS: HEARTBEAT_S, timeoutMs: TIMEOUT_MS, signal };
  try {
    return await withChannel(endpoint, options, work);
  } catch (error) {
    if (!(error instanceof LoginRefused) || error.replyCode !== 530) throw error;
    const permission = path`/permissions/${vhost}/${endpoint.node.username}`;
    if (!(await management.get(path`/vhosts/${vhost}`))) throw new NoSuchVhost(error.message);
    if (await management.get(permission)) throw error;
    // A vhost that someone else made gives this login no permission, and the node must not stay out for that.
    await management.call("PUT", permission, { body: { configure: ".*", write: ".*", read: ".*" } });
    return withChannel(endpoint, options, work);
  }
}
