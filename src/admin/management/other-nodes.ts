/** The counts of the nodes other than the home. */

import type { NodeApi } from "../../fleet/fleet.ts";
import type { Management } from "../../fleet/rabbit/management.ts";
import { keyOf, type Row } from "./rows.ts";

export interface Tally {
  /** For each node that answered, its rows by `keyOf`. */
  readonly counted: readonly ReadonlyMap<string, Row>[];
  /** The names of those that are down, or whose API failed or was too slow. */
  readonly missing: readonly string[];
  /** What those held when last counted, by the `keyOf` each queue and each vhost. */
  readonly unavailable: ReadonlyMap<string, number>;
}

export async function tally(
  nodes: readonly NodeApi[],
  withinMs: number,
  read: (management: Management) => Promise<readonly Row[]>,
): Promise<Tally> {
  let timer: NodeJS.Timeout | undefined;
  const late = new Promise<undefined>((resolve) => (timer = setTimeout(() => resolve(undefined), withinMs)));
  const answers = await Promise.all(
    nodes.map(
      async ({ management }) => management && Promise.race([read(management).catch(() => undefined), late]),
    ),
  );
  clearTimeout(timer);

  const missing = nodes.filter((_, at) => !answers[at]);
  const unavailable = new Map<string, number>();
  for (const queue of missing.flatMap(({ depths }) => depths?.queues ?? [])) {
    if (queue.ready + queue.unacked === 0) continue;
    for (const key of [keyOf(queue), keyOf({ name: queue.vhost })])
      unavailable.set(key, (unavailable.get(key) ?? 0) + queue.ready + queue.unacked);
  }
  return {
    counted: answers.flatMap((rows) => (rows ? [new Map(rows.map((row) => [keyOf(row), row]))] : [])),
    missing: missing.map(({ node }) => node),
    unavailable,
  };
}
