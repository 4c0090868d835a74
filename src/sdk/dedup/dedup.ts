/**
 * Duplicate suppression. An id is marked done only after a handler has succeeded, and only a done id is
 * skipped. So a failure here can repeat or delay a message and never skips one, and a retry or a replayed
 * dead letter needs no special case.
 */

import { randomUUID } from "node:crypto";
import { CLAIM_RETRY_MS } from "../base/limits.ts";
import { RecentIds } from "./recent-ids.ts";
import { pause } from "../base/waits.ts";

/** What consumers in several processes share. A rejection means that the result is unknown. */
export interface Store {
  readonly connected: boolean;
  /** Also renews. */
  claim(key: string, token: string, leaseMs: number): Promise<"claimed" | "busy" | "done">;
  complete(key: string, token: string, retentionMs: number): Promise<"ok" | "already" | "lease-lost">;
  release(key: string, token: string): Promise<unknown>;
  close(): void;
}

export interface DedupSettings {
  readonly retentionMs: number;
  readonly maxIds: number;
  readonly leaseMs: number;
  readonly prefix: string;
  readonly handlesWithoutStore: boolean;
}

/** The right to handle one id. It ends with `complete` or `release`, which never reject. */
export interface Claim {
  /** Called if another consumer may have taken the id over. */
  onLost?: (() => void) | undefined;
  /** False if the id may be handled twice. */
  complete(): boolean | Promise<boolean>;
  release(): void | Promise<void>;
}

/** "busy": another handler has it, and may yet fail. "unknown": the store did not answer. */
export type ClaimResult = Claim | "done" | "busy" | "unknown";

export const NO_CLAIM: Claim = { complete: () => true, release: () => {} };

/** One delivery's name on a lease. Its next try finds a claim whose answer was lost to be its own. */
export interface Claimant {
  token?: string;
}

export class Dedup {
  readonly #settings: DedupSettings;
  readonly #store: Store | undefined;
  readonly #keyPrefix: string;
  readonly #done: RecentIds;
  readonly #held = new Set<string>();
  readonly #closing = new AbortController();

  constructor(settings: DedupSettings, vhost: string, store: Store | undefined) {
    this.#settings = settings;
    this.#store = store;
    this.#keyPrefix = `${settings.prefix}:v1:${encodeURIComponent(vhost)}:`;
    this.#done = new RecentIds(settings.maxIds, settings.retentionMs);
  }

  get connected(): boolean {
    return this.#store?.connected ?? true;
  }

  /** `scope` is the queue's name and any topic, percent-encoded so that it holds no colon. */
  claim(scope: string, messageId: string, claimant: Claimant): ClaimResult | Promise<ClaimResult> {
    const id = `${scope}:${messageId}`;
    if (this.#done.has(id)) return "done";
    if (this.#held.has(id)) return "busy";
    this.#held.add(id);
    const local = {
      complete: () => {
        this.#done.add(id);
        return this.#held.delete(id);
      },
      release: () => void this.#held.delete(id),
    };
    if (!this.#store) return local;
    return this.#claimShared(this.#store, this.#keyPrefix + id, (claimant.token ??= randomUUID()), local);
  }

  close(): void {
    this.#closing.abort();
    this.#store?.close();
  }

  async #claimShared(store: Store, key: string, token: string, local: LocalClaim): Promise<ClaimResult> {
    const askedMs = performance.now();
    const answer = await store.claim(key, token, this.#settings.leaseMs).catch(() => "unknown" as const);
    const isHeld = answer === "claimed" && performance.now() < askedMs + this.#settings.leaseMs;
    if (isHeld || (answer === "unknown" && this.#settings.handlesWithoutStore)) {
      return new Lease(
        { ...this.#settings, store, key, token, local, closing: this.#closing.signal },
        askedMs,
      );
    }
    local.release();
    return answer === "claimed" ? "unknown" : answer;
  }
}

interface LocalClaim {
  complete(): boolean;
  release(): void;
}

interface LeaseTerms extends DedupSettings {
  readonly store: Store;
  readonly key: string;
  readonly token: string;
  readonly local: LocalClaim;
  readonly closing: AbortSignal;
}

class Lease implements Claim {
  onLost: (() => void) | undefined;
  readonly #terms: LeaseTerms;
  #renewal: NodeJS.Timeout | undefined;
  #expiry: NodeJS.Timeout | undefined;
  #renewing: Promise<void> | undefined;
  #isOver = false;

  constructor(terms: LeaseTerms, askedMs: number) {
    this.#terms = terms;
    this.#extend(askedMs);
  }

  /** It keeps trying for one lease. After that the message is acked anyway: putting it back would repeat it. */
  async complete(): Promise<boolean> {
    const { store, key, token, local, retentionMs, leaseMs, handlesWithoutStore, closing } = this.#terms;
    this.#end();
    local.complete();
    const deadlineMs = performance.now() + leaseMs;
    for (let isRetry = false; ; isRetry = true) {
      try {
        const answer = await store.complete(key, token, retentionMs);
        return answer === "ok" || (answer === "already" && isRetry);
      } catch {
        if (handlesWithoutStore || closing.aborted || performance.now() >= deadlineMs) return false;
        await pause(CLAIM_RETRY_MS, closing);
      }
    }
  }

  async release(): Promise<void> {
    const { store, key, token, local } = this.#terms;
    this.#end();
    // A renewal that arrived after the release would take the lease again.
    await this.#renewing;
    // If this fails, the next attempt waits for the lease to run out.
    await store.release(key, token).catch(() => {});
    local.release();
  }

  /** Counted from before the command was sent, so that it ends here no later than in the store. */
  #extend(askedMs: number): void {
    const { leaseMs, handlesWithoutStore } = this.#terms;
    this.#renewIn(leaseMs / 3);
    clearTimeout(this.#expiry);
    if (handlesWithoutStore) return;
    this.#expiry = setTimeout(() => this.#lose(), Math.floor(askedMs + leaseMs - performance.now()));
  }

  #renewIn(delayMs: number): void {
    this.#renewal = setTimeout(() => void (this.#renewing = this.#renew()), delayMs);
  }

  async #renew(): Promise<void> {
    const { store, key, token, leaseMs, closing } = this.#terms;
    const askedMs = performance.now();
    const answer = await store.claim(key, token, leaseMs).catch(() => "unknown" as const);
    if (this.#isOver || closing.aborted) return;
    if (answer === "claimed") this.#extend(askedMs);
    else if (answer === "unknown") this.#renewIn(CLAIM_RETRY_MS);
    else this.#lose();
  }

  #lose(): void {
    this.#end();
    this.onLost?.();
  }

  #end(): void {
    this.#isOver = true;
    clearTimeout(this.#renewal);
    clearTimeout(this.#expiry);
  }
}
