import { UserError } from "../../support/errors.ts";
import type { Site } from "./site.ts";

const LOOK_MS = 50;

/** What the parts of one carry wait on. */
export class CarrySignal {
  changedAtMs: number;
  readonly #site: Site;
  readonly #waiters = new Set<() => void>();
  #failure: UserError | undefined;

  constructor(site: Site) {
    this.#site = site;
    this.changedAtMs = site.nowMs();
  }

  changed(): void {
    this.changedAtMs = this.#site.nowMs();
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
      await (isLate ? Promise.race([changed, this.#site.sleep(LOOK_MS)]) : changed);
      this.#waiters.delete(wake);
    }
  }
}
