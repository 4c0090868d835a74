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

/** Ends when the work settles either way, the signal aborts, or the time runs out. Says whether the work settled. */
export function pauseUntil(
  work: Promise<unknown> | undefined,
  signal: AbortSignal | undefined,
  timeoutMs = Infinity,
): Promise<boolean> {
  return new Promise((resolve) => {
    const end = (hasSettled: boolean): void => {
      clearTimeout(timer);
      forget?.();
      resolve(hasSettled);
    };
    const timer = timeoutMs < Infinity ? setTimeout(end, Math.max(0, timeoutMs), false) : undefined;
    const forget = signal && onAbort(signal, () => end(false));
    work?.then(
      () => end(true),
      () => end(true),
    );
    if (signal?.aborted) end(false);
  });
}

export function pause(durationMs: number, signal: AbortSignal): Promise<unknown> {
  return pauseUntil(undefined, signal, durationMs);
}

export function settlesWithin(work: Promise<unknown>, timeoutMs: number): Promise<boolean> {
  return pauseUntil(work, undefined, timeoutMs);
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

  track<Result>(work: Promise<Result>): Promise<Result> {
    this.add();
    return work.finally(() => this.remove());
  }

  empty(): Promise<void> {
    return this.#count === 0 ? Promise.resolve() : new Promise((resolve) => this.#waiters.push(resolve));
  }
}

/** Lets a number of holders in at once, in the order they asked. One that takes every slot is alone. */
export class Slots {
  #free: number;
  readonly #waiters = new Fifo<{ readonly count: number; readonly admit: () => void }>();

  constructor(count: number) {
    this.#free = count;
  }

  take(count = 1): Promise<void> {
    if (this.#free < count || this.#waiters.length > 0) {
      return new Promise((admit) => this.#waiters.push({ count, admit }));
    }
    this.#free -= count;
    return Promise.resolve();
  }

  give(count = 1): void {
    this.#free += count;
    for (let next; (next = this.#waiters.peek()) && next.count <= this.#free;) {
      this.#waiters.shift();
      this.#free -= next.count;
      next.admit();
    }
  }
}
