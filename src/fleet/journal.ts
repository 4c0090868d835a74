import type { Log } from "../support/log.ts";
import { abridge } from "../support/text.ts";
import { type Clock, isoTime } from "./host.ts";

const MAX_EVENTS = 200;
const MAX_DETAILS = 50;

export interface FleetEvent {
  /** Rises by one with each event. */
  readonly id: number;
  readonly time: string;
  readonly level: "info" | "warn" | "error";
  readonly node: string | undefined;
  readonly message: string;
  readonly details: readonly string[];
}

/** What happened to the fleet lately. */
export class Journal {
  readonly log: Log;
  readonly #events: FleetEvent[] = [];
  readonly #clock: Clock;
  #lastId = 0;

  constructor(clock: Clock, log: Log) {
    this.#clock = clock;
    this.log = log;
  }

  /** Oldest first. */
  events(): FleetEvent[] {
    return [...this.#events];
  }

  state(node: string, state: string, reason: string): void {
    const level = state === "down" || state === "blocked" ? "warn" : "info";
    this.#remember(level, node, `node ${node} is ${state}${reason && `: ${reason}`}`, []);
    this.log[level]({ node, ...(reason && { reason }) }, `node is ${state}`);
  }

  note(level: FleetEvent["level"], node: string | undefined, message: string, details: string[] = []): void {
    this.#remember(level, node, message, abridge(details, MAX_DETAILS));
    this.log[level]({ node }, message);
    // The log may be the only place left that says what was undone, so it gets every line.
    for (const detail of details) this.log[level]({ node }, detail);
  }

  #remember(level: FleetEvent["level"], node: string | undefined, message: string, details: string[]): void {
    this.#events.push({ id: ++this.#lastId, time: isoTime(this.#clock), level, node, message, details });
    if (this.#events.length > MAX_EVENTS) this.#events.shift();
  }
}
