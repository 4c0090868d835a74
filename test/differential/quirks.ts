/** Gets RabbitMQ past three habits of its own, from connections that are no part of any program. */

import { EMPTY } from "../../src/amqp/methods.ts";
import { passiveDeclare } from "../../src/amqp/passive.ts";
import { ADMIN } from "../../src/dev/rabbit.ts";
import { Session } from "./session.ts";

/** An exclusive queue that is there for longer belongs to the other client. */
const DYING_MS = 300;

async function aside(port: number, work: (session: Session) => Promise<unknown>) {
  const session = new Session(port, 131072);
  await session.logIn(ADMIN.username, ADMIN.password, "/");
  await work(session).finally(() => session.end());
}

async function inspect(session: Session, queue: string) {
  if (!session.channels.has(1)) await session.call(1, { name: "channel.open", outOfBand: "" });
  return (await session.call(1, passiveDeclare(queue)))!.method;
}

/**
 * A channel answers while its queues still have its publishes and acks in their mailboxes, and even a count overtakes
 * those. But a count waits for the one that is being worked on, so a queue is asked until it gives the same answer twice.
 */
export function untilQueuesRest(port: number, queues: string[]) {
  return aside(port, async (session) => {
    for (const queue of queues) {
      for (let last = -1; ;) {
        const answer = await inspect(session, queue);
        if (answer.name !== "queue.declare-ok" || answer.messageCount === last) break;
        last = answer.messageCount;
      }
    }
  });
}

/** RabbitMQ 4 answers a connection's close a moment before its exclusive queues have gone. */
export function untilGone(port: number, queue: string) {
  return aside(port, async (session) => {
    for (const endMs = Date.now() + DYING_MS; Date.now() < endMs;) {
      const answer = await inspect(session, queue);
      if (answer.name !== "channel.close" || answer.replyCode !== 405) return;
    }
  });
}

/** On 3.10, a cancelled single active consumer's successor gets nothing until something else happens to the queue. */
export function wakeSuccessor(port: number, queue: string) {
  return aside(port, async (session) => {
    const answer = await inspect(session, queue);
    if (answer.name !== "queue.declare-ok" || answer.consumerCount === 0) return;
    const flags = { noLocal: false, noAck: false, exclusive: false, nowait: false };
    const consumerTag = "standing by";
    await session.call(1, {
      name: "basic.consume",
      ticket: 0,
      queue,
      consumerTag,
      ...flags,
      arguments: EMPTY,
    });
    await session.call(1, { name: "basic.cancel", consumerTag, nowait: false });
  });
}
