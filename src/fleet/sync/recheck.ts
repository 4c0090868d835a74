/**
 * Tells lasting differences from passing ones. A client's declare or delete reaches the home first and
 * the other nodes a moment later, and two lists are never read at the same instant, so one comparison
 * of a busy fleet always finds differences that are not there.
 */

import type { Items, Kind } from "../definitions/definitions.ts";
import { SHAPES } from "../definitions/definitions.ts";
import { isTopology, itemOf, type Step } from "../definitions/plan.ts";
import { rereadPath, type Reader } from "../definitions/reader.ts";
import { type Clock, sleep } from "../host.ts";

/**
 * A binding that a client adds and removes without pause passes one look by chance about one time in four,
 * so this many make a mistake rare, and the next pass mends that one.
 */
const TOPOLOGY_LOOKS = 8;
const BETWEEN_LOOKS_MS = 30;
/** Past this many things, reading their whole list is cheaper than asking about each. */
const MAX_SINGLE_READS = 30;

/** What a node is made like. */
export type Source = Pick<Reader, "snapshot" | "reread">;

/** The steps that every further look at both nodes agrees with. There is always at least one look. */
export async function recheck(
  steps: readonly Step[],
  home: Source,
  node: Reader,
  clock: Clock,
): Promise<Step[]> {
  let topology = steps.filter(({ kind }) => isTopology(kind));
  for (let round = 0; round < TOPOLOGY_LOOKS && topology.length > 0; round++) {
    await sleep(clock, BETWEEN_LOOKS_MS);
    const before = topology.length;
    topology = await look(topology, home, node);
    // A large difference that does not shrink is no race, and each look at it is costly.
    if (topology.length > MAX_SINGLE_READS && topology.length === before) break;
  }
  // Logins go last and are written first, so that what is written about them is never old.
  const rest = steps.filter(({ kind }) => !isTopology(kind));
  return [...(await look(rest, home, node)), ...topology];
}

async function look(steps: readonly Step[], home: Source, node: Reader): Promise<Step[]> {
  const counts = new Map<Kind, number>();
  for (const { kind } of steps) counts.set(kind, (counts.get(kind) ?? 0) + 1);
  const reads = new Map<string, [Items, Items]>();
  const agreed: Step[] = [];
  for (const step of steps) {
    const { kind, key } = step;
    const path = counts.get(kind)! > MAX_SINGLE_READS ? SHAPES[kind].list : rereadPath(itemOf(step));
    const read = reads.get(path) ?? (await Promise.all([home.reread(kind, path), node.reread(kind, path)]));
    reads.set(path, read);
    const [ours, theirs] = [read[0].get(key), read[1].get(key)];
    if (ours?.content === step.home?.content && theirs?.content === step.node?.content) agreed.push(step);
  }
  return agreed;
}
