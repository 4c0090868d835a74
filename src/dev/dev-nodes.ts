/** The nodes of `warren dev`, whose data and ports are kept between runs. */

import { mkdir, readFile, rename, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { z } from "zod";
import { codeOf, messageOf, UserError } from "../support/errors.ts";
import type { Progress } from "./debian-packages.ts";
import { releasePort, tryReservePort } from "./ports.ts";
import { obtainRabbit } from "./rabbit-install.ts";
import { createRabbit, type Rabbit, type RabbitPorts, reserveRabbitPorts, startRabbit } from "./rabbit.ts";

const STATE_FILE = "dev.json";
const STATE_VERSION = 1;

const port = z.int().min(1).max(65535);
const stateSchema = z.object({
  version: z.literal(STATE_VERSION),
  /** The last run, which may still be going. */
  pid: z.int().positive(),
  ports: z.record(z.string(), z.object({ amqp: port, management: port, distribution: port, epmd: port })),
});
type State = z.infer<typeof stateSchema>;

export interface DevNodesOptions {
  readonly dir: string;
  readonly count: number;
  /** The brokers form one cluster. */
  readonly cluster: boolean;
  readonly progress: Progress;
}

export async function startDevNodes({ dir, count, cluster, progress }: DevNodesOptions): Promise<Rabbit[]> {
  const names = Array.from({ length: count }, (_, index) => String.fromCharCode(97 + index));
  const file = join(dir, STATE_FILE);
  const saved = await readState(file);
  const ports: State["ports"] = { ...saved?.ports };
  for (const name of names) {
    const kept = ports[name];
    if (kept && (await reserveAll(kept))) continue;
    // Two brokers on one folder would ruin it.
    if (saved && kept && isRunning(saved.pid)) {
      throw new UserError(
        `warren dev is already running on ${dir} (process ${saved.pid}); stop it, or give another --dir`,
      );
    }
    if (kept) progress(`Another program has taken a port of node ${name}, so it gets new ones`);
    ports[name] = await reserveRabbitPorts();
  }
  await writeState(dir, { version: STATE_VERSION, pid: process.pid, ports });

  await obtainRabbit(progress);
  if (cluster) {
    progress(`Starting a RabbitMQ cluster of ${count} brokers in ${dir}`);
    return startCluster(dir, names, ports);
  }
  progress(`Starting ${count} RabbitMQ ${count === 1 ? "node" : "nodes"} in ${dir}`);
  return Promise.all(names.map((name) => startRabbit({ name, dir: join(dir, name), ports: ports[name] })));
}

async function startCluster(dir: string, names: readonly string[], ports: State["ports"]): Promise<Rabbit[]> {
  const brokers: Rabbit[] = [];
  for (const name of names) {
    brokers.push(
      await createRabbit({ name, dir: join(dir, name), ports: ports[name], clusterWith: brokers[0] }),
    );
  }
  // Members wait for each other as they start. New ones join in turn, since two at once can miss each other.
  const joining = brokers.filter(({ hasData }) => !hasData);
  await Promise.all(brokers.filter(({ hasData }) => hasData).map((broker) => broker.start()));
  for (const broker of joining) await broker.start();
  if (joining.length > 0) await brokers[0]!.api("PUT", "/vhosts/%2F", { default_queue_type: "quorum" });
  return brokers;
}

async function reserveAll(ports: RabbitPorts): Promise<boolean> {
  const wanted: number[] = Object.values(ports);
  const reserved = await Promise.all(wanted.map(tryReservePort));
  if (reserved.every(Boolean)) return true;
  wanted.filter((_, index) => reserved[index]).forEach(releasePort);
  return false;
}

function isRunning(pid: number): boolean {
  try {
    return pid !== process.pid && process.kill(pid, 0);
  } catch (error) {
    return codeOf(error) === "EPERM";
  }
}

async function readState(file: string): Promise<State | undefined> {
  let json: { version?: unknown } | null;
  try {
    json = JSON.parse(await readFile(file, "utf8")) as typeof json;
  } catch (error) {
    if (codeOf(error) === "ENOENT") return undefined;
    if (!(error instanceof SyntaxError)) throw new UserError(`cannot read ${file}: ${messageOf(error)}`);
    json = null;
  }
  if (Number(json?.version) > STATE_VERSION) {
    throw new UserError(`${file} was written by a newer Warren; upgrade, or give another --dir`);
  }
  const { data } = stateSchema.safeParse(json);
  if (!data) throw new UserError(`${file} is damaged; delete it, and the nodes keep their data on new ports`);
  return data;
}

async function writeState(dir: string, state: State): Promise<void> {
  const file = join(dir, STATE_FILE);
  try {
    await mkdir(dir, { recursive: true });
    await writeFile(`${file}.new`, `${JSON.stringify(state, null, 2)}\n`);
    await rename(`${file}.new`, file);
  } catch (error) {
    throw new UserError(`cannot keep data in ${dir}: ${messageOf(error)}; give another --dir`);
  }
}
