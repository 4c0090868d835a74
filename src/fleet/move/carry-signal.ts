import { UserError } from "../../support/errors.ts";
import type { Clock } from "./site.ts";

const LOOK_MS = 50;

/** What the parts of one carry wait on. */
export class CarrySignal {
  changedAtMs: number;
  readonly #clock: Clock;
  readonly #waiters = new Set<() => void>();
  #failure: UserError | undefined;

  constructor(clock: Clock) {
    this.#clock = clock;
    this.changedAtMs = clock.nowMs();
  }

  changed(): void {
    this.changedAtMs = this.#clock.nowMs();
    for (const waiter of this.#waiters) waiter();
  }

  /** Ends every wait. */
  fail(why: string): void {
    this.#failure ??= new UserError(why);
    this.changed();
  }

  /** False if it is late first. */
  async until(test: () => boolean, isLate?: () => boolean): Promise<boolean> {
    for (;;) {
      if (this.#failure) throw this.#failure;
      if (test()) return true;
      if (isLate?.()) return false;
      let wake!: () => void;
      const changed = new Promise<void>((resolve) => this.#waiters.add((wake = resolve)));
      await (isLate ? Promise.race([changed, this.#clock.sleep(LOOK_MS)]) : changed);
      this.#waiters.delete(wake);
    }
  }
}
