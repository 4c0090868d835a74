/** Peak resident memory under `limits.processBytes`, for mixes of sizes that flood a fleet with an alarm. Linux only. */

import { readFileSync } from "node:fs";
import { setTimeout as sleep } from "node:timers/promises";
import { EMPTY } from "../../src/amqp/methods.ts";
import { KiB, MiB } from "../../src/support/units.ts";
import { type Rabbit, reservePort, startNodes, startWarren, until } from "../../test/support/index.ts";
import { Random } from "../../test/support/random.ts";
import { Connection, publishFrames } from "./connection.ts";
import { printTable } from "./report.ts";
import { makeCertificate } from "./rig.ts";

const MARGIN_MiB = 200;
/** The flood is over once the proxy has taken nothing for this long (longer for large messages), or after the longest time. */
const STALL_MS = 2000;
const LONGEST_MS = 20_000;
const MIXED = [10, 10, 10, 100, KiB, KiB, 30 * KiB, 60 * KiB, 200 * KiB, MiB, 4 * MiB];

interface Mix {
  name: string;
  capMiB: number;
  clients: number;
  sizes: number[];
  tls?: boolean;
  /** Each client also consumes a backlog without acks, and reads nothing. */
  deaf?: boolean;
}

const MIXES: Mix[] = [
  { name: "10 B", capMiB: 64, clients: 10, sizes: [10] },
  { name: "10 B to 4 MiB", capMiB: 64, clients: 30, sizes: MIXED },
  { name: "10 B to 4 MiB, TLS", capMiB: 256, clients: 60, sizes: MIXED, tls: true },
  { name: "200 KiB, TLS", capMiB: 64, clients: 300, sizes: [200 * KiB], tls: true },
  { name: "1 KiB and 24 MiB, TLS", capMiB: 64, clients: 12, sizes: [KiB, 24 * MiB], tls: true },
  { name: "100 MiB, TLS", capMiB: 512, clients: 8, sizes: [100 * MiB], tls: true },
  {
    name: "10 B to 4 MiB, TLS, unread deliveries",
    capMiB: 64,
    clients: 60,
    sizes: MIXED,
    tls: true,
    deaf: true,
  },
];

/** Ordered, so that what is meant for the node under the alarm cannot be steered away. */
const SPREAD = [{ routingKey: "key.*", by: "routing-key" }];
const KEYS = 12;

const peakMiB = (pid: number) =>
  Math.round(Number(/^VmHWM:\s*(\d+)/m.exec(readFileSync(`/proc/${pid}/status`, "utf8"))![1]) / KiB);

/** Small messages go in runs, so that the generator is not the slow side. */
function batchesOf(sizes: number[]) {
  const keys = Math.max(...sizes) > 8 * MiB ? 6 : KEYS;
  return sizes.flatMap((size) =>
    Array.from({ length: keys }, (_, key) => {
      const frames = publishFrames(1, `key.${key}`, size, false);
      return sizes.length > 1
        ? frames
        : Buffer.concat(Array(Math.ceil((16 * KiB) / frames.length)).fill(frames));
    }),
  );
}

async function fillBacklog(node: Rabbit, queue: string, sizes: number[]) {
  const connection = await Connection.open(node);
  await connection.openChannel(1, true);
  const round = Buffer.concat(sizes.map((size) => publishFrames(1, queue, size, false)));
  const rounds = Math.ceil((600 * MiB) / round.length);
  for (let count = 0; count < rounds; count++) connection.write(round);
  await new Promise<void>((resolve) => {
    connection.onConfirm = (_, tag) => tag === rounds * sizes.length && resolve();
  });
  await connection.close();
}

async function run(nodes: Rabbit[], alarmed: Rabbit, mix: Mix, { cert, key, ca }: Record<string, string>) {
  const tlsPort = await reservePort();
  const warren = await startWarren({
    nodes,
    spread: SPREAD,
    health: { downAfter: "20s" },
    limits: { processBytes: `${mix.capMiB}M` },
    tls: { listen: tlsPort, cert, key },
  });
  const connections: Connection[] = [];
  while (connections.length < mix.clients) {
    connections.push(await Connection.open(mix.tls ? { port: tlsPort, ca } : warren));
    await connections.at(-1)!.openChannel(1, true);
  }
  const queue = "unread";
  if (mix.deaf) {
    await connections[0].declare(1, queue);
    await fillBacklog(
      nodes.find((node) => node !== alarmed)!,
      queue,
      mix.sizes,
    );
  }
  await alarmed.ctl("set_vm_memory_high_watermark", "0");
  await warren.untilState(alarmed.name, "blocked");

  const [batches, random] = [batchesOf(mix.sizes), new Random(1)];
  const stallMs = STALL_MS + (100 * Math.max(...mix.sizes)) / MiB;
  const beganMs = performance.now();
  let tookAtMs = beganMs;
  for (const connection of connections) {
    const { socket } = connection;
    connection.expectClose();
    if (mix.deaf) {
      const flags = { noLocal: false, noAck: true, exclusive: false, nowait: true };
      socket.pause();
      connection.send(1, {
        name: "basic.consume",
        ticket: 0,
        queue,
        consumerTag: "",
        ...flags,
        arguments: EMPTY,
      });
    }
    const flood = (error?: Error | null) => {
      tookAtMs = performance.now();
      if (!error && socket.writable)
        socket.write(random.pick(batches), (failure) => setImmediate(flood, failure));
    };
    flood();
  }
  while (performance.now() - tookAtMs < stallMs && performance.now() - beganMs < LONGEST_MS) await sleep(100);
  const metric = async () =>
    Number(/^warren_held_bytes\S* (\d+)/m.exec(await (await warren.get("/metrics")).text())![1]);
  const [heldBytes, blockedMiB] = [await metric(), peakMiB(warren.pid)];
  const closed = warren.logs.filter(({ msg }) => msg === "client closed").length;

  for (const connection of connections) connection.abandon();
  await alarmed.ctl("set_vm_memory_high_watermark", "0.4");
  await until(async () => (await metric()) === 0, { timeoutMs: 120_000 });
  const peak = peakMiB(warren.pid);
  await warren.stop();
  if (mix.deaf) for (const node of nodes) await node.api("DELETE", `/queues/%2F/${queue}`);
  const broken = warren.logs.filter(({ level }) => level === "error");
  if (broken.length > 0) throw new Error(JSON.stringify(broken[0]));
  return { heldMiB: Math.round(heldBytes / MiB), blockedMiB, peak, closed };
}

export async function memoryMixes() {
  const nodes = await startNodes(3, { extraConfig: `max_message_size = ${128 * MiB}` });
  const certificate = await makeCertificate();
  const rows: (string | number)[][] = [
    ["Messages", "Clients", "Alarm on", "Cap", "Held", "Peak in the alarm", "Peak", "Closed", "Within"],
  ];
  for (const [index, mix] of MIXES.entries()) {
    if (process.env.MIX && !process.env.MIX.includes(String(index))) continue;
    const alarmed = nodes[index % 2 === 0 && !mix.deaf ? 0 : 1];
    const { heldMiB, blockedMiB, peak, closed } = await run(nodes, alarmed, mix, certificate);
    const isWithin = peak <= mix.capMiB + MARGIN_MiB;
    if (!isWithin) process.exitCode = 1;
    const where = alarmed === nodes[0] ? "the home" : "another node";
    rows.push([
      mix.name,
      mix.clients,
      where,
      mix.capMiB,
      heldMiB,
      blockedMiB,
      peak,
      closed,
      isWithin ? "yes" : "NO",
    ]);
    if (process.env.MIX) console.log(rows.at(-1)!.join(" | "));
  }
  printTable(`Resident memory in MiB, which must stay within the cap plus ${MARGIN_MiB}`, rows);
}
