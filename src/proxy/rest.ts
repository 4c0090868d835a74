import { BEAT_MS, type Clock, type Rest } from "../fleet/host.ts";

/** Every short deadline has passed by then, and the longer ones can bear a beat's delay. */
const QUIET_MS = 5000;
/** What is due sooner than this is work in hand, and no chore. */
const SOON_MS = 100;

interface Chore {
  readonly dueMs: number;
  readonly run: (restedMs?: number) => void;
  cancel: () => void;
}

/** Waking up is most of what an idle proxy costs. So once it rests, all its regular chores share one beat a second. */
export class IdleRest implements Rest {
  readonly #clock: Clock;
  readonly #chores = new Set<Chore>();
  #cancelBeat: (() => void) | undefined;
  #quietMs = 0;

  constructor(clock: Clock) {
    this.#clock = clock;
  }

  get isResting(): boolean {
    return this.#cancelBeat !== undefined;
  }

  after(delayMs: number, run: Chore["run"]): () => void {
    if (!this.isResting || delayMs < SOON_MS) return this.#clock.after(delayMs, run);
    const chore: Chore = {
      dueMs: this.#clock.nowMs() + delayMs,
      run,
      cancel: () => this.#chores.delete(chore),
    };
    this.#chores.add(chore);
    return () => chore.cancel();
  }

  /** This much more time has passed in which the proxy could have rested. */
  idle(elapsedMs: number): void {
    this.#quietMs += elapsedMs;
    if (this.#quietMs >= QUIET_MS) this.#cancelBeat ??= this.#clock.after(BEAT_MS, this.#beat);
  }

  stir(): void {
    this.#quietMs = 0;
    if (!this.#cancelBeat) return;
    this.#cancelBeat();
    this.#cancelBeat = undefined;
    for (const chore of this.#chores)
      chore.cancel = this.#clock.after(Math.max(SOON_MS, chore.dueMs - this.#clock.nowMs()), chore.run);
    this.#chores.clear();
  }

  readonly #beat = (): void => {
    this.#cancelBeat = this.#clock.after(BEAT_MS, this.#beat);
    const untilMs = this.#clock.nowMs() + SOON_MS;
    const due = [...this.#chores].filter(({ dueMs }) => dueMs < untilMs);
    for (const chore of due) if (this.#chores.delete(chore)) chore.run(BEAT_MS);
  };
}
