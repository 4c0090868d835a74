/** How far a node that answers its probe has come toward taking publishes, and every way in which that changes. */

export type Stage =
  /** Clients have no links to it. */
  | "detached"
  /** Clients' links, exclusive queues and consumers are being set up on it. */
  | "attaching"
  /** Its messages flow, and it is sent every change. */
  | "attached"
  /** It routes as the home does, and takes publishes. */
  | "admitted";

const TRANSITIONS = {
  attach: { detached: "attaching" },
  attached: { attaching: "attached" },
  admit: { attached: "admitted" },
  /** It is the only node. */
  serve: { detached: "admitted" },
  /** It was fenced, or differs from the home. */
  demote: { admitted: "attached" },
  /** Another fleet has adopted it. */
  detach: { attaching: "detached", attached: "detached", admitted: "detached" },
} as const satisfies Record<string, Partial<Record<Stage, Stage>>>;

export type StageEvent = keyof typeof TRANSITIONS;

/** An event that does not apply to a stage leaves it as it is. */
export function stageAfter(stage: Stage, event: StageEvent): Stage {
  const moves: Partial<Record<Stage, Stage>> = TRANSITIONS[event];
  return moves[stage] ?? stage;
}
