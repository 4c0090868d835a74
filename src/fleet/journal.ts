import type { Log } from "../support/log.ts";
import { messageOf } from "../support/errors.ts";
import { Bell } from "./bell.ts";

const MAX_EVENTS = 200;
const MAX_DETAILS = 50;
const MAX_FAILURES = 100;
const RESTART_MS = 1000;

export interface FleetEvent {
  /** Rises by one with each event. */
  readonly id: number;
  readonly time: string;
  readonly level: "info" | "warn" | "error";
  readonly node: string | undefined;
  readonly message: string;
  readonly details: readonly string[];
}

export interface LoopFailure {
  readonly loop: string;
  /** The node it was working on. */
  readonly node: string | undefined;
  readonly error: string;
  /** All three in one line. */
  readonly message: string;
  readonly time: string;
  readonly count: number;
  /** False once the loop has done a turn of its work since. */
  readonly failing: boolean;
}

export interface Loop {
  readonly name: string;
  readonly node?: string;
  readonly signal: AbortSignal;
  /** Starts the next turn early. */
  readonly bell?: Bell;
  /** Resolves to how long to rest. */
  readonly turn: () => Promise<number>;
}

/** What happened to the fleet lately, and the background loops that make it happen. */
export class Journal {
  readonly log: Log;
  readonly #events: FleetEvent[] = [];
  readonly #failures = new Map<string, LoopFailure>();
  #lastId = 0;

  constructor(log: Log) {
    this.log = log;
  }

  /** Oldest first. */
  events(): FleetEvent[] {
    return [...this.#events];
  }

  failures(): LoopFailure[] {
    return [...this.#failures.values()];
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

  /** Runs turns, one at a time, until the signal. A turn that throws is reported and the loop goes on. */
  run(loop: Loop): void {
    void this.#repeat(loop);
  }

  /** For work that a socket or a timer starts, where a throw would end the process. */
  guard(name: string, work: () => void): void {
    try {
      work();
      this.#recovered(name, undefined);
    } catch (error) {
      this.#failed(name, undefined, error);
    }
  }

  #remember(level: FleetEvent["level"], node: string | undefined, message: string, details: string[]): void {
    this.#events.push({ id: ++this.#lastId, time: new Date().toISOString(), level, node, message, details });
    if (this.#events.length > MAX_EVENTS) this.#events.shift();
  }

  async #repeat({ name, node, signal, bell = new Bell(), turn }: Loop): Promise<void> {
    while (!signal.aborted) {
      try {
        const restMs = await turn();
        this.#recovered(name, node);
        await bell.wait(restMs, signal);
      } catch (error) {
        if (signal.aborted) break;
        this.#failed(name, node, error);
        await new Bell().wait(RESTART_MS, signal);
      }
    }
    this.#recovered(name, node);
  }

  #failed(loop: string, node: string | undefined, thrown: unknown): void {
    const key = `${loop} ${node}`;
    const last = this.#failures.get(key);
    const error = messageOf(thrown);
    const count = (last?.count ?? 0) + 1;
    const message = `the ${loop} loop${node ? ` of node ${node}` : ""} failed and restarts: ${error}`;
    this.#failures.set(key, {
      loop,
      node,
      error,
      message,
      time: new Date().toISOString(),
      count,
      failing: true,
    });
    if (this.#failures.size > MAX_FAILURES) this.#failures.delete(this.#failures.keys().next().value!);
    if (last?.failing && last.error === error) return;
    this.note("error", node, message);
    this.log.error({ loop, node, err: thrown }, "where it failed");
  }

  #recovered(loop: string, node: string | undefined): void {
    const key = `${loop} ${node}`;
    const last = this.#failures.get(key);
    if (last?.failing) this.#failures.set(key, { ...last, failing: false });
  }
}

export function abridge(lines: readonly string[], most: number): string[] {
  return lines.length > most ? [...lines.slice(0, most), `and ${lines.length - most} more`] : [...lines];
}
