/**
 * Until a handler has succeeded once, a failure may be its own fault and not the message's. So failed messages
 * are held unsettled while others are tried. One success clears the handler, and they go on to their retries.
 * If several fail alike and no other comes, the worker stops and they are all still in the queue.
 */

import { createHash } from "node:crypto";
import { RequeueError } from "../sdk/base/errors.ts";
import type { Message } from "../sdk/base/types.ts";
import { HandlerFailure } from "./failure.ts";
import { MAX_TRIAL_MS, MAX_TRIAL_RUNS, TRIAL_PAUSE_MS } from "./limits.ts";

const STDERR_CHARACTERS = 500;

export interface TrialHost {
  readonly attempts: number;
  /** How long a rate limit may keep the next message from starting. */
  readonly patienceMs: number;
  /** Asks the broker for a sample of messages beyond the usual prefetch, or no longer. */
  widen(isWide: boolean): Promise<void>;
  convict(reason: string): void;
}

/** Holds a message, with no attempt spent, until the trial wakes it. */
export class Held extends RequeueError {}

interface Case {
  readonly message: Message;
  readonly failure: HandlerFailure;
  runs: number;
  readonly wake: () => void;
}

export class Trial {
  readonly #host: TrialHost;
  /** By the delivery's `properties`, which stay one object when the SDK calls the handler for it again. */
  readonly #held = new Map<object, Case>();
  readonly #released = new WeakMap<object, HandlerFailure>();
  /** The messages that have failed so far, released ones included. */
  readonly #failed = new Set<string>();
  #likeness: string | undefined;
  #state: "open" | "cleared" | "convicted" = "open";
  #running = 0;
  #heldSinceMs = 0;
  #widened: Promise<void> | undefined;
  #timer: NodeJS.Timeout | undefined;

  constructor(host: TrialHost) {
    this.#host = host;
  }

  /** Rejects as `run` does, or with `Held`. */
  async handle<Result>(message: Message, run: (message: Message) => Promise<Result>): Promise<Result> {
    const delivery = message.properties;
    const failure = this.#released.get(delivery);
    if (failure && this.#released.delete(delivery)) throw failure;
    if (this.#state === "cleared") return run(message);
    if (this.#state === "convicted") throw heldForGood();

    const before = this.#held.get(delivery);
    if (!before && this.#held.size > 1 && performance.now() - this.#heldSinceMs > MAX_TRIAL_MS) {
      throw new Held("not tried", { delay: TRIAL_PAUSE_MS });
    }
    const runs = before?.runs ?? 1;
    clearTimeout(this.#timer);
    this.#running++;
    try {
      const result = await run(before ? { ...message, attempt: message.attempt + runs - 1 } : message);
      this.#clear();
      return result;
    } catch (error) {
      throw error instanceof HandlerFailure ? this.#weigh(message, error, runs) : error;
    } finally {
      this.#released.delete(delivery);
      if (--this.#running === 0 && this.#held.size > 0) void this.#decideSoon();
    }
  }

  /** Their channel has closed, so they will come again as other deliveries. */
  forgetHeld(): void {
    this.#release();
  }

  /** Returns what to throw. */
  #weigh(message: Message, failure: HandlerFailure, runs: number): Error {
    if (this.#state === "cleared" || failure.nextStep === "wait" || failure.cause === "undecodable")
      return failure;
    if (failure.nextStep === "stop" && this.#state === "open") this.#convict(failure.message, failure);
    if (this.#state === "convicted") return heldForGood(failure);
    // A handler that tells messages apart is at work.
    const likeness = failure.cause === "exit" || failure.cause === "signal" ? failure.message : failure.cause;
    if (failure.nextStep === "dead" || likeness !== (this.#likeness ??= likeness)) {
      this.#clear();
      return failure;
    }
    // A retry gains an id if it had none, and must not count as a second message.
    if (message.attempt === 1 && this.#failed.size < 2) {
      this.#failed.add(message.fingerprint ?? createHash("sha256").update(message.raw).digest("hex"));
    }
    if (this.#held.size === 0) this.#heldSinceMs = performance.now();
    const until = new Promise<void>((wake) =>
      this.#held.set(message.properties, { message, failure, runs, wake }),
    );
    return new Held(failure.message, { cause: failure, until });
  }

  async #decideSoon(): Promise<void> {
    await (this.#widened ??= this.#host.widen(true));
    clearTimeout(this.#timer);
    if (this.#running === 0)
      this.#timer = setTimeout(() => this.#decide(), TRIAL_PAUSE_MS + this.#host.patienceMs);
  }

  #decide(): void {
    const cases = [...this.#held.values()];
    const [first] = cases;
    if (!first || this.#state !== "open") return;
    const inHand = new Set(cases.map(({ message }) => message.fingerprint ?? message.properties));
    const count = Math.max(inHand.size, this.#failed.size);
    // One bad message must not stop a good worker each time it starts.
    if (count < 2) return this.#release();
    // The fault may pass, as that of a database that is still starting does.
    const attemptsLeft = this.#host.attempts - first.message.attempt + 1;
    if (first.runs < Math.min(attemptsLeft, MAX_TRIAL_RUNS)) {
      first.runs++;
      first.wake();
      // It does not run if it has expired meanwhile.
      return void this.#decideSoon();
    }
    this.#convict(`${count} messages have failed alike: ${first.failure.message}`, first.failure);
  }

  #convict(reason: string, { stderr }: HandlerFailure): void {
    this.#state = "convicted";
    const said = stderr.trim().slice(-STDERR_CHARACTERS);
    this.#host.convict(
      `the handler has never succeeded, and ${reason}${said && `. It said: ${said}`}. ` +
        "The messages stay in the queue; if they are at fault, --keep-going retries and dead-letters them",
    );
  }

  #clear(): void {
    if (this.#state !== "open") return;
    this.#state = "cleared";
    this.#release();
    void this.#widened?.then(() => this.#host.widen(false));
  }

  #release(): void {
    for (const [delivery, { failure, wake }] of this.#held) {
      this.#released.set(delivery, failure);
      wake();
    }
    this.#held.clear();
  }
}

function heldForGood(cause?: HandlerFailure): Held {
  return new Held(cause?.message ?? "not tried", { cause, until: new Promise(() => {}) });
}
