import { readdirSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { connect } from "amqplib";
import type { Rabbit } from "../../src/dev/rabbit.ts";
import { until } from "./until.ts";

export const QUORUM = { arguments: { "x-queue-type": "quorum" } };

/** One quorum queue for each broker, which that broker leads. */
export async function declareQuorumQueues(brokers: Rabbit[], prefix = "jobs", vhost = ""): Promise<string[]> {
  const queues = brokers.map(({ name }) => `${prefix}.${name}`);
  for (const [index, { url }] of brokers.entries()) {
    const connection = await connect(`${url}/${vhost}`);
    await (await connection.createChannel()).assertQueue(queues[index], QUORUM);
    await connection.close();
  }
  await untilWhole(brokers, queues);
  return queues;
}

/** Until every broker sees a running, voting copy of each queue on every broker, so that one can be spared. */
export async function untilWhole(brokers: Rabbit[], queues: string[]) {
  const isWhole = async (broker: Rabbit) => {
    const rows = await broker.api<any[]>("GET", "/queues?disable_stats=true&columns=name,online");
    // It answers 503 while the loss of this broker would cost some queue, or its own metadata, the majority.
    const critical = await broker.api("GET", "/health/checks/node-is-quorum-critical").then(
      () => [],
      ({ message }) => JSON.parse(message.slice(message.indexOf("{"))).queues as any[],
    );
    if (critical.some(({ type, name }) => type === "process" || queues.includes(name))) return false;
    return queues.every((queue) => rows.find(({ name }) => name === queue)?.online.length === brokers.length);
  };
  for (const broker of brokers) {
    await until(() => isWhole(broker), { what: `${broker.name} sees every copy`, intervalMs: 250 });
  }
}

/** RabbitMQ writes down a new quorum queue's name a moment late. Killed before that, it has the queue with no leader. */
export async function untilQuorumQueuesStored({ dir, erlangName }: Rabbit) {
  const folder = join(dir, "data", erlangName, "quorum", erlangName);
  await until(() => {
    const names = readFileSync(join(folder, "names.dets"));
    const entries = readdirSync(folder, { withFileTypes: true });
    return entries.every((entry) => !entry.isDirectory() || names.includes(entry.name));
  });
}
