/** Chooses which groups to move so that the nodes carry even loads. Pure. */

/** Publishes a second on the busiest node, below which a fleet is quiet and moves nothing. */
export const QUIET_PER_SECOND = 50;
/** The busiest node must carry this many times as much as the idlest. */
const CLEARLY_MORE = 1.3;
/** A group that is most of the gap would only turn it round, and noise could then move it back. */
const LARGEST_SHARE_OF_GAP = 2 / 3;
/** A smaller one is not worth a move. */
const SMALLEST_SHARE_OF_GAP = 1 / 200;
const MOST_MOVES = 32;

export interface Load<Group> {
  readonly group: Group;
  readonly node: string;
  readonly perSecond: number;
  readonly movable: boolean;
}

export interface BalanceMove<Group> {
  readonly group: Group;
  readonly from: string;
  readonly to: string;
}

export function totalsOf(loads: readonly Load<unknown>[], nodes: readonly string[]): Map<string, number> {
  const totals = new Map(nodes.map((node) => [node, 0]));
  for (const { node, perSecond } of loads)
    if (totals.has(node)) totals.set(node, totals.get(node)! + perSecond);
  return totals;
}

export function isOverloaded(total: number, idlest: number): boolean {
  return total >= QUIET_PER_SECOND && total >= idlest * CLEARLY_MORE;
}

/** Each move is the one that best evens a busier node and the idlest. No group moves twice. */
export function chooseMoves<Group>(
  loads: readonly Load<Group>[],
  nodes: readonly string[],
  mayGo: (group: Group, node: string) => boolean,
): BalanceMove<Group>[] {
  const totals = totalsOf(loads, nodes);
  const free = new Set(loads.filter(({ movable, node }) => movable && totals.has(node)));
  const moves: BalanceMove<Group>[] = [];
  while (moves.length < MOST_MOVES && totals.size > 1) {
    const [to, least] = [...totals].reduce((a, b) => (b[1] < a[1] ? b : a));
    let best: Load<Group> | undefined;
    let bestGain = 0;
    for (const load of free) {
      const total = totals.get(load.node)!;
      const gap = total - least;
      // Once moves have begun they go on to the end, so that the fleet does not rest at the edge of the next.
      if (moves.length === 0 && !isOverloaded(total, least)) continue;
      if (load.perSecond > gap * LARGEST_SHARE_OF_GAP || load.perSecond < gap * SMALLEST_SHARE_OF_GAP)
        continue;
      // By how much the sum of the squared totals falls, halved.
      const gain = load.perSecond * (gap - load.perSecond);
      if (gain > bestGain && mayGo(load.group, to)) [best, bestGain] = [load, gain];
    }
    if (!best) break;
    free.delete(best);
    totals.set(best.node, totals.get(best.node)! - best.perSecond).set(to, least + best.perSecond);
    moves.push({ group: best.group, from: best.node, to });
  }
  return moves;
}
