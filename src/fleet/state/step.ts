/**
 * The fleet's state machine. Loops do the I/O and report events; `step` changes the state and says what to do next.
 * It never waits, and reads only its state, the probes and the `World`.
 */

import type { Effect } from "./effects.ts";
import * as commands from "./rules/commands.ts";
import { decide } from "./rules/decide.ts";
import * as fencing from "./rules/fencing.ts";
import * as holdings from "./rules/holdings.ts";
import * as joining from "./rules/joining.ts";
import * as nodes from "./rules/nodes.ts";
import * as records from "./rules/records.ts";
import type { FleetState } from "./state.ts";

/** After each of these, the home, the fences and the core's view are decided again. */
const DECISIVE = {
  /** A probe, the peers or the shared values have changed. */
  look: (): void => {},
  tick: nodes.tick,
  configured: nodes.configured,
  answered: nodes.answered,
  failed: nodes.failed,
  stopping: nodes.stopping,
  "alarm read": nodes.alarmRead,
  "layout changed": nodes.layoutChanged,

  "cannot start": records.cannotStart,
  resumed: records.resumed,
  founded: records.founded,
  replaced: records.replaced,
  claimed: records.claimed,
  "record read": records.recordRead,
  "shared read": records.sharedRead,
  exchanged: records.exchanged,
  "home challenged": records.homeChallenged,

  "peer heard": fencing.peerHeard,
  "fence done with": fencing.fenceDoneWith,

  attaching: joining.attaching,
  attached: joining.attached,
  differs: joining.differs,
  lacks: joining.lacks,
  "found alike": joining.foundAlike,
  synced: joining.synced,
  "stands in": joining.standsIn,

  promoted: commands.promoted,
  adopted: commands.adopted,
  drained: commands.drained,
  undrained: commands.undrained,
  leaving: commands.leaving,
};

/** These wait for the next decision, which is at most a tick away. So the core may cause them, and is not called back. */
const NOTED = {
  "definitions read": nodes.definitionsRead,
  counted: nodes.counted,
  "drains counted": nodes.drainsCounted,

  found: records.found,
  "read blind": records.readBlind,
  "rows stored": records.rowsStored,
  versioned: records.versioned,
  "disk accepted": records.diskAccepted,

  "fence needed": fencing.fenceNeeded,
  "fence obeyed": fencing.fenceObeyed,
  "peers asked": fencing.peersAsked,
  "may hold": holdings.mayHold,
  "holdings stored": holdings.holdingsStored,

  "items made": joining.itemsMade,
  changed: joining.changed,
  disagreed: joining.disagreed,
  replayed: joining.replayed,
  waits: joining.waits,
  copying: joining.copying,
  compared: joining.compared,
  "carried forward": joining.carriedForward,
  "serves alone": joining.servesAlone,
};

const RULES = { ...DECISIVE, ...NOTED };
type Rules = typeof RULES;

export type Event = {
  [Kind in keyof Rules]: { readonly kind: Kind } & (Parameters<Rules[Kind]> extends [unknown, infer Facts]
    ? Facts
    : unknown);
}[keyof Rules];

export function step(state: FleetState, event: Event): Effect[] {
  (RULES[event.kind] as (state: FleetState, event: Event) => void)(state, event);
  if (event.kind in DECISIVE) decide(state);
  return state.effects.splice(0);
}
