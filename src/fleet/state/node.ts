/** What the machine knows of one node, and the stages that the node goes through. */

import { createHash } from "node:crypto";
import type { NodeConfig } from "../../config/config.ts";
import type { Drift, Snapshot } from "../definitions/definitions.ts";
import type { DrainProgress } from "../drain-progress.ts";
import type { Depths } from "../rabbit/depths.ts";
import type { Probe } from "../rabbit/probe.ts";
import type { Found } from "./record.ts";

export type Stage =
  /** It does not answer its probe. */
  | "down"
  /** Clients have no links to it. */
  | "detached"
  /** Clients' links, exclusive queues and consumers are being set up on it. */
  | "attaching"
  /** Its messages flow, and it is sent every change. */
  | "attached"
  /** It routes as the home does, and takes publishes. */
  | "admitted";

/** A node that answers again has a new contact, which begins as "detached". */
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
  fail: { detached: "down", attaching: "down", attached: "down", admitted: "down" },
} as const satisfies Record<string, Partial<Record<Stage, Stage>>>;

export type Transition = keyof typeof TRANSITIONS;

/** A transition that does not apply to a stage leaves it as it is. */
export function stageAfter(stage: Stage, transition: Transition): Stage {
  const moves: Partial<Record<Stage, Stage>> = TRANSITIONS[transition];
  return moves[stage] ?? stage;
}

export function hashId(text: string): string {
  return createHash("sha256").update(text).digest("hex").slice(0, 12);
}

export type Readings = Readonly<
  Pick<
    Probe,
    "config" | "alive" | "responsive" | "roundTripsMs" | "reason" | "refusal" | "refused" | "life" | "cluster"
  >
> &
  Pick<Probe, "census">;

/** A node in the config. What is here outlasts the node's absences. */
export class MemberState {
  readonly probe: Readings;
  readonly name: string;
  /** The id that keys hash on, unless the record has another. A fleet of one has only this. */
  readonly defaultTag: string;
  /** Undefined while the node is down. */
  contact: ContactState | undefined;
  /** Its id in the record when it was last seen. */
  lastId: string | undefined;
  /** As last counted. */
  depths: Depths | undefined;
  /** As last counted, by vhost. */
  readonly vhostDrains = new Map<string, DrainProgress>();
  /** It was added while this proxy ran, or seen before it first joined, and has not been admitted here since. */
  isNew = false;
  /** Its definitions when they were last known to be the fleet's, and the home's epoch then. */
  base: { readonly definitions: Snapshot; readonly epoch: number } | undefined;
  /** It takes no publishes, because a reload is about to remove it. */
  leaving = false;

  constructor(probe: Readings) {
    this.probe = probe;
    this.name = probe.config.name;
    this.defaultTag = hashId(this.name);
  }

  get config(): NodeConfig {
    return this.probe.config;
  }
}

/**
 * One unbroken contact with a node, from its answering the probe to its failing it. Everything learnt in that time is
 * here and dies with it, so a late result from an earlier contact can change nothing.
 */
export class ContactState {
  readonly member: MemberState;
  readonly name: string;
  stage: Stage = "detached";
  /** Why it is not admitted. */
  reason = "reading its record";

  /** Its id in this fleet's record. Undefined until it has shown that it belongs, or has been enrolled. */
  id: string | undefined;
  found: Found | undefined;
  /** Why its record cannot be read or written now. */
  trouble: string | undefined;
  /** Its shared values have been read, so its fences are known. */
  informed = false;
  /** Its disk is older than it has been. */
  restored = false;
  /** `FleetState.changeCount` when it was last given a version. */
  versionedAt = -1;
  /** The revision of its fences that this proxy has acted on. */
  revision = 0;

  alarm: string | undefined;
  /** It answers far later than the home. */
  isSlow = false;
  /** A client's unbind or delete was sent to it, and may yet land. */
  owesRemoval = false;
  /** It is or was the home, and has not been fenced since. So sync has changed none of its routes. */
  isUnfencedSinceHome = false;

  /** What it had missed before this contact has been replayed, so that its messages may flow. */
  replayed = false;
  replayTrouble: string | undefined;
  /** Its first attempt to join has ended, well or not. */
  tried = false;
  /** Why its last comparison with the home failed. */
  syncTrouble: string | undefined;
  /** Since when it has been admitted, and could not be compared. */
  doubtedSinceMs: number | undefined;
  /** Rises with each disagreement that a client meets. A comparison that began earlier proves nothing. */
  repairs = 0;
  drift: readonly Drift[] = [];
  comparedAt: string | undefined;
  /** By vhost. Undefined stands for the whole node. */
  readonly drains = new Map<string | undefined, DrainProgress>();

  constructor(member: MemberState) {
    this.member = member;
    this.name = member.name;
  }

  get progress(): DrainProgress | undefined {
    return this.drains.get(undefined);
  }
}
