import { messageOf } from "../support/errors.ts";
import { type Clock, isoTime, type Rest } from "./host.ts";
import { Wakeup } from "./wakeup.ts";
import type { Journal } from "./journal.ts";

const MAX_FAILURES = 100;
const RESTART_MS = 1000;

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

interface Loop {
  readonly name: string;
  readonly node?: string;
  readonly signal: AbortSignal;
  /** Starts the next turn early. */
  readonly wakeup?: Wakeup;
  /** Resolves to how long to rest. */
  readonly turn: () => Promise<number>;
}

/** Keeps the fleet's background work running, and knows which of it fails. */
export class Loops {
  readonly #clock: Clock;
  readonly #rest: Rest | undefined;
  readonly #journal: Journal;
  readonly #failures = new Map<string, LoopFailure>();

  constructor(clock: Clock, journal: Journal, rest?: Rest) {
    this.#rest = rest;
    this.#clock = clock;
    this.#journal = journal;
  }

  failures(): LoopFailure[] {
    return [...this.#failures.values()];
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

  async #repeat({ name, node, signal, wakeup = new Wakeup(this.#clock), turn }: Loop): Promise<void> {
    while (!signal.aborted) {
      try {
        const restMs = await turn();
        this.#recovered(name, node);
        await wakeup.wait(restMs, signal, this.#rest);
      } catch (error) {
        if (signal.aborted) break;
        this.#failed(name, node, error);
        await new Wakeup(this.#clock).wait(RESTART_MS, signal);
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
      time: isoTime(this.#clock),
      count,
      failing: true,
    });
    if (this.#failures.size > MAX_FAILURES) this.#failures.delete(this.#failures.keys().next().value!);
    if (last?.failing && last.error === error) return;
    this.#journal.note("error", node, message);
    this.#journal.log.error({ loop, node, err: thrown }, "where it failed");
  }

  #recovered(loop: string, node: string | undefined): void {
    const key = `${loop} ${node}`;
    const last = this.#failures.get(key);
    if (last?.failing) this.#failures.set(key, { ...last, failing: false });
  }
}
