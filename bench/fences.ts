/** What a slow node and a frozen or dead peer cost the clients of a proxy. */

import { connect } from "amqplib";
import { endTest, open } from "../test/fleet/harness.ts";
import { allUp, startBehindRelays } from "../test/fleet/relayed.ts";
import { cleanup, startNodes, until } from "../test/support/index.ts";

const VISITS = 60;
const DEFAULTS = { health: {} };

async function timed(work: () => Promise<unknown>) {
  const beganMs = performance.now();
  await work();
  return performance.now() - beganMs;
}

let visited = 0;

/** The median time to connect, declare a new durable queue, publish with a confirm, and close. */
async function visit(url: string) {
  const times: number[] = [];
  const once = async () => {
    const connection = await connect(url, { noDelay: true });
    const channel = await connection.createConfirmChannel();
    const { queue } = await channel.assertQueue(`visit.${visited++}`);
    channel.sendToQueue(queue, Buffer.from("x"), { persistent: true });
    await channel.waitForConfirms();
    await connection.close();
  };
  while (times.length < VISITS) times.push(await timed(once));
  return times.sort((a, b) => a - b)[VISITS >> 1];
}

async function run() {
  const nodes = await startNodes(3);
  const proxy = await startBehindRelays(nodes, DEFAULTS);
  const show = (what: string, ms: number) =>
    console.log(`${what.padEnd(58)} ${ms.toFixed(1).padStart(7)} ms`);
  show("connect, declare and publish", await visit(proxy.url));
  for (const [name, lateMs] of [
    ["c", 300],
    ["c", 1500],
    ["a", 1500],
  ] as const) {
    proxy.to[name].delay(lateMs);
    const isSlow = async () =>
      (await proxy.nodes()).some((node) => node.name === name && node.reason.includes("slow"));
    const which = name === "a" ? "the home" : "one node";
    show(`${which} ${lateMs} ms late: noticed after`, await timed(() => until(isSlow)));
    show("  connect, declare and publish", await visit(proxy.url));
    proxy.to[name].delay(0);
    await allUp(proxy);
  }

  const { channel } = await open(proxy.url);
  await channel.assertQueue("jobs");
  for (const signal of ["SIGSTOP", "SIGKILL"] as const) {
    const peer = await startBehindRelays(nodes, DEFAULTS);
    await allUp(proxy, peer);
    peer.child.signal(signal);
    const state = signal === "SIGSTOP" ? "frozen" : "dead";
    show(`a ${state} peer: a declare`, await timed(() => channel.assertQueue(`with.${signal}`)));
    show("  a purge", await timed(() => channel.purgeQueue("jobs")));
    proxy.to.c.refuse();
    const publish = () => (channel.sendToQueue("jobs", Buffer.from("x")), channel.waitForConfirms());
    show("  a publish, with a node down too", await timed(publish));
    show("  a purge that the node missed", await timed(() => channel.purgeQueue("jobs")));
    show("  a declare that it missed after that", await timed(() => channel.assertQueue(`missed.${signal}`)));
    await peer.kill();
    proxy.to.c.heal();
    await proxy.untilState("c", "up");
  }
}

await run().finally(() => endTest().then(cleanup));
process.exit(0);
