import { UserError } from "../../support/errors.ts";
import type { Clock } from "./site.ts";

export const SILENCE_MS = 30_000;
const LOOK_MS = 50;

/** What the parts of one carry wait on. A failure of any, or a long silence, ends every wait. */
export class CarrySignal {
  readonly #clock: Clock;
  readonly #isExcused: () => boolean;
  readonly #waiters = new Set<() => void>();
  #changedAtMs = 0;
  #failure: UserError | undefined;

  /** Silence does not count while `isExcused`. */
  constructor(clock: Clock, isExcused: () => boolean) {
    this.#clock = clock;
    this.#isExcused = isExcused;
  }

  changed(): void {
    this.#changedAtMs = this.#clock.nowMs();
    for (const waiter of this.#waiters) waiter();
  }

  fail(why: string): void {
    this.#failure ??= new UserError(`cannot carry messages: ${why}`);
    this.changed();
  }

  /** False if it is late first. */
  async until(test: () => boolean, isLate?: () => boolean): Promise<boolean> {
    for (;;) {
      if (this.#failure) throw this.#failure;
      if (test()) return true;
      if (isLate?.()) return false;
      if (this.#isExcused()) this.#changedAtMs = this.#clock.nowMs();
      if (this.#clock.nowMs() - this.#changedAtMs > SILENCE_MS) {
        this.fail(`no answer in ${SILENCE_MS / 1000} s`);
        continue;
      }
      let wake!: () => void;
      const changed = new Promise<void>((resolve) => this.#waiters.add((wake = resolve)));
      await (isLate ? Promise.race([changed, this.#clock.sleep(LOOK_MS)]) : changed);
      this.#waiters.delete(wake);
    }
  }
}
