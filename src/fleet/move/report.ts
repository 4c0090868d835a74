/** What only the mover knows, which it tells the other proxies so that each can show it. */

import { z } from "zod";

const MAX_NOTES = 500;

const note = z.object({ note: z.string(), remedy: z.string().optional() });
const busyGroup = z.object({
  vhost: z.string(),
  /** Its first exchange, or else its first queue. */
  name: z.string(),
  node: z.string(),
  perSecond: z.number(),
  /** Why it stays where it is. */
  note: z.string().optional(),
});
const shared = z.object({
  notes: z.array(z.tuple([z.string(), note])),
  moved: z.array(z.object({ node: z.string(), vhost: z.string(), count: z.number() })),
  problem: z.string().optional(),
  groups: z.array(busyGroup),
});

/** Why a queue's messages are still there, and what an operator can do about it. */
export type Note = Readonly<z.infer<typeof note>>;
export type BusyGroup = Readonly<z.infer<typeof busyGroup>>;

export class Report {
  /** By `queueKey` the queue. */
  notes = new Map<string, Note>();
  /** Why nothing can be handed over now. */
  problem: string | undefined;
  groups: readonly BusyGroup[] = [];
  #moved: z.infer<typeof shared>["moved"] = [];

  /** Carried off a node, from one vhost or from all. */
  moved(node: string, vhost?: string): number {
    const counts = this.#moved.filter((each) => each.node === node && (vhost ?? each.vhost) === each.vhost);
    return counts.reduce((sum, { count }) => sum + count, 0);
  }

  addMoved(node: string, vhost: string, count: number): void {
    const known = this.#moved.find((each) => each.node === node && each.vhost === vhost);
    if (known) known.count += count;
    else this.#moved.push({ node, vhost, count });
  }

  clearMoved(node: string, vhost?: string): void {
    this.#moved = this.#moved.filter((each) => each.node !== node || (vhost ?? each.vhost) !== each.vhost);
  }

  toJSON(): z.infer<typeof shared> {
    return {
      notes: [...this.notes].slice(0, MAX_NOTES),
      moved: this.#moved,
      problem: this.problem,
      groups: [...this.groups],
    };
  }

  replace(value: unknown): void {
    const told = shared.safeParse(value).data;
    if (!told) return;
    this.notes = new Map(told.notes);
    this.problem = told.problem;
    this.groups = told.groups;
    this.#moved = told.moved;
  }
}
