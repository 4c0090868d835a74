import { type Clock, sleep } from "./host.ts";

const POLL_MS = { first: 5, longest: 50 };

/** Wakes one waiter. A call while nobody waits ends the next wait at once, so none is lost. */
export class Wakeup {
  readonly #clock: Clock;
  #woken = false;
  #resume: (() => void) | undefined;

  constructor(clock: Clock) {
    this.#clock = clock;
  }

  wake(): void {
    this.#woken = true;
    this.#resume?.();
  }

  async wait(
    timeoutMs: number,
    signal?: AbortSignal,
    clock: Pick<Clock, "after"> = this.#clock,
  ): Promise<void> {
    if (!this.#woken && !signal?.aborted) {
      await new Promise<void>((resolve) => {
        const resume = (): void => {
          cancel();
          signal?.removeEventListener("abort", resume);
          this.#resume = undefined;
          resolve();
        };
        const cancel = clock.after(timeoutMs, resume);
        signal?.addEventListener("abort", resume);
        this.#resume = resume;
      });
    }
    this.#woken = false;
  }
}

/** Resolves when the work has, the time is up or the signal comes, whichever is first. */
export async function within(
  clock: Clock,
  work: Promise<unknown>,
  timeoutMs: number,
  signal?: AbortSignal,
): Promise<void> {
  const wakeup = new Wakeup(clock);
  const wake = (): void => wakeup.wake();
  work.then(wake, wake);
  await wakeup.wait(timeoutMs, signal);
}

/** False if the time is up first. */
export async function until(
  clock: Clock,
  test: () => boolean | Promise<boolean>,
  withinMs: number,
): Promise<boolean> {
  const deadlineMs = clock.nowMs() + withinMs;
  for (let gapMs = POLL_MS.first; !(await test()); gapMs = Math.min(gapMs + POLL_MS.first, POLL_MS.longest)) {
    if (clock.nowMs() >= deadlineMs) return false;
    await sleep(clock, gapMs);
  }
  return true;
}
