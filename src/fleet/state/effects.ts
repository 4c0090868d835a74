/** What the machine asks to have done. */

import type { FleetView } from "../../core/fleet-view.ts";
import type { Snapshot } from "../definitions/definitions.ts";
import type { FleetEvent } from "../journal.ts";
import type { Row } from "../peers/shared.ts";
import type { Holding } from "./fences.ts";
import type { ContactState } from "./node.ts";

/** A fence that this proxy holds. */
export interface Held {
  obeyedAtMs?: number;
  /** The home's, first read after that. The node has had no publish for a queue that came later. */
  definitions?: Snapshot;
}

/** Something that this proxy has written down that a node may hold. */
export interface Noted {
  readonly holding: Holding;
  /** The nodes that answer have it, or something wider. */
  isStored: boolean;
  /** The first count that found it empty, if nothing has been published since. */
  emptyAtMs?: number | undefined;
}

export type Effect =
  /** Give the core this view. */
  | { readonly kind: "view"; readonly view: FleetView }
  /** A decision has ended. Clients' commands may be carried out until then. */
  | { readonly kind: "lease"; readonly untilMs: number }
  | {
      readonly kind: "note";
      readonly level: FleetEvent["level"];
      readonly node: string | undefined;
      readonly message: string;
      readonly details: string[];
    }
  /** Start the next turn of one of the node's loops now. */
  | {
      readonly kind: "wake";
      readonly contact: ContactState;
      readonly loop: "record" | "replay" | "sync" | "drain";
    }
  /** Compare the node with the home, as that is from now on. */
  | { readonly kind: "compare"; readonly contact: ContactState }
  /** Stop all work on the node. */
  | { readonly kind: "end"; readonly contact: ContactState }
  /** Try to get a record. */
  | { readonly kind: "start" }
  /** Have every proxy obey this one's fences, and then report "fence obeyed". */
  | { readonly kind: "settle"; readonly held: Held }
  /** Tell the peers at once, which covers one that will lose the nodes that these rows are written to. */
  | { readonly kind: "announce"; readonly rows: readonly Row[] }
  /** Write the shared values to the nodes, and then report "holdings stored". */
  | { readonly kind: "store"; readonly noted: readonly Noted[] };
