/** Wakes one waiter. A ring while nobody waits ends the next wait at once, so none is lost. */
export class Bell {
  #rung = false;
  #wake: (() => void) | undefined;

  ring(): void {
    this.#rung = true;
    this.#wake?.();
  }

  async wait(timeoutMs: number, signal: AbortSignal): Promise<void> {
    if (!this.#rung && !signal.aborted) {
      await new Promise<void>((resolve) => {
        const wake = (): void => {
          clearTimeout(timer);
          signal.removeEventListener("abort", wake);
          this.#wake = undefined;
          resolve();
        };
        const timer = setTimeout(wake, timeoutMs);
        signal.addEventListener("abort", wake);
        this.#wake = wake;
      });
    }
    this.#rung = false;
  }
}

/** Resolves when the work has, the time is up or the signal comes, whichever is first. */
export async function within(work: Promise<unknown>, timeoutMs: number, signal: AbortSignal): Promise<void> {
  const bell = new Bell();
  const ring = (): void => bell.ring();
  work.then(ring, ring);
  await bell.wait(timeoutMs, signal);
}
