import { CLAIM_RETRY_MS } from "../base/limits.ts";
import { pause } from "../base/waits.ts";
import type { RedisStore } from "./redis-store.ts";

/** The right to handle one id. It ends with `complete` or `release`, which never reject. */
export interface Claim {
  /** Called if another consumer may have taken the id over. */
  onLost?: (() => void) | undefined;
  /** False if the id may be handled twice. */
  complete(): boolean | Promise<boolean>;
  release(): void | Promise<void>;
}

/** "busy": another handler has it, and may yet fail. "unknown": Redis did not answer. */
export type ClaimResult = Claim | "done" | "busy" | "unknown";

export const NO_CLAIM: Claim = { complete: () => true, release: () => {} };

/** A claim in Redis, on top of the `local` one. */
export class Lease implements Claim {
  onLost: (() => void) | undefined;
  readonly #store: RedisStore;
  readonly #keys: string[];
  readonly #token: string;
  readonly #local: Claim;
  #renewal: NodeJS.Timeout | undefined;
  /** Runs while a renewal is owed. */
  #expiry: NodeJS.Timeout | undefined;
  #renewing: Promise<void> | undefined;
  #isOver = false;

  constructor(store: RedisStore, keys: string[], token: string, local: Claim) {
    this.#store = store;
    this.#keys = keys;
    this.#token = token;
    this.#local = local;
  }

  async take(): Promise<ClaimResult> {
    const { leaseMs, handlesWithoutStore } = this.#store.settings;
    const askedMs = performance.now();
    const answer = await this.#ask();
    if (
      answer === "claimed"
        ? performance.now() < askedMs + leaseMs
        : answer === "unknown" && handlesWithoutStore
    )
      return this.#extend(askedMs);
    await this.#local.release();
    return answer === "claimed" ? "unknown" : answer;
  }

  /** It keeps trying for one lease. After that the message is acked anyway: putting it back would repeat it. */
  async complete(): Promise<boolean> {
    const { settings, closed } = this.#store;
    this.#end();
    void this.#local.complete();
    const deadlineMs = performance.now() + settings.leaseMs;
    for (let isRetry = false; ; isRetry = true) {
      const answer = await this.#store.run("complete", this.#keys.slice(0, 1), this.#token);
      if (answer !== "unknown") return answer === "ok" || (answer === "already" && isRetry);
      if (settings.handlesWithoutStore || closed.aborted || performance.now() >= deadlineMs) return false;
      await pause(CLAIM_RETRY_MS, closed);
    }
  }

  async release(): Promise<void> {
    this.#end();
    // A renewal that arrived after the release would take the lease again.
    await this.#renewing;
    // If this fails, the next attempt waits for the lease to run out.
    await this.#store.run("release", this.#keys.slice(0, 1), this.#token);
    await this.#local.release();
  }

  /** Also renews. */
  #ask(): Promise<"claimed" | "busy" | "done" | "unknown"> {
    return this.#store.run("claim", this.#keys, this.#token) as Promise<"claimed">;
  }

  /** Counted from before the command was sent, so that it ends here no later than in the store. */
  #extend(askedMs: number): this {
    const { leaseMs, handlesWithoutStore } = this.#store.settings;
    clearTimeout(this.#expiry);
    this.#renewal = setTimeout(() => {
      // After a handler has kept the event loop past the lease's end, only the store knows if another has it.
      const leftMs = Math.max(askedMs + leaseMs - performance.now(), leaseMs / 3);
      if (!handlesWithoutStore) this.#expiry = setTimeout(() => this.#end().onLost?.(), Math.floor(leftMs));
      this.#renewing = this.#renew();
    }, leaseMs / 3);
    return this;
  }

  async #renew(): Promise<void> {
    const askedMs = performance.now();
    const answer = await this.#ask();
    if (this.#isOver || this.#store.closed.aborted) return;
    if (answer === "claimed") this.#extend(askedMs);
    else if (answer !== "unknown") this.#end().onLost?.();
    else this.#renewal = setTimeout(() => void (this.#renewing = this.#renew()), CLAIM_RETRY_MS);
  }

  #end(): this {
    this.#isOver = true;
    clearTimeout(this.#renewal);
    clearTimeout(this.#expiry);
    return this;
  }
}
