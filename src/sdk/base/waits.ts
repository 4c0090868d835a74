import { Fifo } from "../../support/fifo.ts";
import { FIRST_BACKOFF_MS, MAX_BACKOFF_MS } from "./limits.ts";

const listeners = new WeakMap<AbortSignal, Set<() => void>>();

/** Thousands of sends may share a signal. Node warns past ten listeners, and removes one in linear time. */
export function onAbort(signal: AbortSignal, listener: () => void): () => void {
  let set = listeners.get(signal);
  if (!set) {
    const created = (set = new Set());
    listeners.set(signal, created);
    signal.addEventListener("abort", () => created.forEach((call) => call()), { once: true });
  }
  set.add(listener);
  return () => set.delete(listener);
}

/** Ends early, without an error, when the signal aborts. */
export function pause(durationMs: number, signal: AbortSignal): Promise<void> {
  if (signal.aborted) return Promise.resolve();
  return new Promise((resolve) => {
    const end = (): void => {
      clearTimeout(timer);
      forget();
      resolve();
    };
    const timer = setTimeout(end, durationMs);
    const forget = onAbort(signal, end);
  });
}

/** Whether the work settled in time, either way. */
export function settlesWithin(work: Promise<unknown>, timeoutMs: number): Promise<boolean> {
  return new Promise((resolve) => {
    const timer = setTimeout(resolve, Math.max(0, timeoutMs), false);
    const settled = (): void => {
      clearTimeout(timer);
      resolve(true);
    };
    work.then(settled, settled);
  });
}

/** With jitter, so that the clients of a restarted proxy do not all return at once. */
export function backoffMs(failures: number): number {
  return Math.min(MAX_BACKOFF_MS, FIRST_BACKOFF_MS * 2 ** failures) * (0.5 + Math.random() / 2);
}

/** Counts work under way, for a close to wait on. */
export class Tally {
  #count = 0;
  #waiters: (() => void)[] = [];

  add(): void {
    this.#count++;
  }

  remove(): void {
    if (--this.#count === 0 && this.#waiters.length > 0) this.#waiters.splice(0).forEach((wake) => wake());
  }

  empty(): Promise<void> {
    return this.#count === 0 ? Promise.resolve() : new Promise((resolve) => this.#waiters.push(resolve));
  }
}

/** Lets a number of holders in at once, in the order they asked. */
export class Slots {
  #free: number;
  readonly #waiters = new Fifo<() => void>();

  constructor(count: number) {
    this.#free = count;
  }

  take(): Promise<void> {
    if (this.#free === 0) return new Promise((resolve) => this.#waiters.push(resolve));
    this.#free--;
    return Promise.resolve();
  }

  give(): void {
    const next = this.#waiters.shift();
    if (next) next();
    else this.#free++;
  }
}
