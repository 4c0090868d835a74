import type { Budget } from "./budget.ts";
import type { Host, Settings } from "./host.ts";
import type { Lease } from "./lease.ts";
import type { Pacer } from "./pacer.ts";
import type { Stats } from "./stats.ts";

/** What every part of the core may know of its proxy. A part that needs more says so in an interface of its own. */
export interface Context {
  readonly host: Host;
  readonly settings: Settings;
  readonly budget: Budget;
  readonly stats: Stats;
  readonly pacer: Pacer;
  readonly lease: Lease;
  /** The sum of all ticks. */
  readonly nowMs: number;
  readonly stopping: boolean;
}
