/**
 * Duplicate suppression. A message is marked done only after a handler has succeeded, and only a done one is
 * skipped. So a failure here can repeat or delay a message and never skips one, and a retry or a replayed
 * dead letter needs no special case.
 */

import { randomUUID } from "node:crypto";
import { head } from "../base/headers.ts";
import { CLAIM_RETRY_MS, SHORT_STRING_BYTES } from "../base/limits.ts";
import { RecentIds } from "./recent-ids.ts";
import type { DedupSettings } from "./settings.ts";
import { pause } from "../base/waits.ts";

/** What consumers in several processes share. A rejection means that the result is unknown. */
export interface Store {
  readonly connected: boolean;
  /** Also renews. What stands under `formerKey` counts too. */
  claim(key: string, formerKey: string, token: string): Promise<"claimed" | "busy" | "done">;
  complete(key: string, token: string): Promise<"ok" | "already" | "lease-lost">;
  release(key: string, token: string): Promise<unknown>;
  close(): void;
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

/** One delivery. */
export interface Claimant {
  readonly messageId: string | undefined;
  readonly fingerprint: string | undefined;
  readonly topic: string | undefined;
  /** Its name on a lease. Its next try finds a claim whose answer was lost to be its own. */
  token?: string | undefined;
}

/** Whose messages these are. */
export interface Place {
  /** The fleet or the cluster that the client was last connected to. */
  readonly origin: () => string;
  readonly vhost: string;
}

export class Dedup {
  readonly #settings: DedupSettings;
  readonly #shared: Shared | undefined;
  readonly #origin: () => string;
  readonly #vhost: string;
  readonly #formerKeyPrefix: string;
  readonly #done: RecentIds;
  readonly #held = new Set<string>();
  readonly #closing = new AbortController();
  readonly #name = randomUUID();
  #tokens = 0;

  constructor(settings: DedupSettings, { origin, vhost }: Place, store: Store | undefined) {
    const { prefix, hasOwnPrefix } = settings;
    this.#settings = settings;
    this.#shared = store && { settings, store, closing: this.#closing.signal };
    this.#origin = () => (hasOwnPrefix ? "" : encodeURIComponent(origin()));
    this.#vhost = encodeURIComponent(vhost);
    this.#formerKeyPrefix = `${prefix}:v1:${this.#vhost}:`;
    this.#done = new RecentIds(settings.maxIds, settings.retentionMs);
  }

  get connected(): boolean {
    return this.#shared?.store.connected ?? true;
  }

  /** `scope` is the queue's name, percent-encoded so that it holds no colon. */
  claim(scope: string, claimant: Claimant): ClaimResult | Promise<ClaimResult> {
    const { messageId, fingerprint, topic } = claimant;
    if (fingerprint === undefined) return NO_CLAIM;
    const id = `${scope}:${fingerprint}`;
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
    if (!this.#shared) return local;
    const formerScope =
      topic === undefined ? scope : `${scope}/${encodeURIComponent(head(topic, SHORT_STRING_BYTES))}`;
    return this.#claimShared(this.#shared, {
      key: `${this.#settings.prefix}:v2:${this.#origin()}:${this.#vhost}:${scope}:${messageId}:${fingerprint}`,
      formerKey: `${this.#formerKeyPrefix}${formerScope}:${messageId}`,
      token: (claimant.token ??= `${this.#name}.${this.#tokens++}`),
      local,
    });
  }

  close(): void {
    this.#closing.abort();
    this.#shared?.store.close();
  }

  async #claimShared(shared: Shared, terms: LeaseTerms): Promise<ClaimResult> {
    const askedMs = performance.now();
    const answer = await ask(shared, terms);
    const isHeld = answer === "claimed" && performance.now() < askedMs + this.#settings.leaseMs;
    if (isHeld || (answer === "unknown" && this.#settings.handlesWithoutStore))
      return new Lease(shared, terms, askedMs);
    terms.local.release();
    return answer === "claimed" ? "unknown" : answer;
  }
}

interface LocalClaim {
  complete(): boolean;
  release(): void;
}

interface Shared {
  readonly settings: DedupSettings;
  readonly store: Store;
  readonly closing: AbortSignal;
}

interface LeaseTerms {
  readonly key: string;
  /** Of the first stored format, which knew a message by its id alone. It is read, and never written. */
  readonly formerKey: string;
  readonly token: string;
  readonly local: LocalClaim;
}

function ask(
  { store }: Shared,
  { key, formerKey, token }: LeaseTerms,
): Promise<"claimed" | "busy" | "done" | "unknown"> {
  return store.claim(key, formerKey, token).catch(() => "unknown");
}

class Lease implements Claim {
  onLost: (() => void) | undefined;
  readonly #shared: Shared;
  readonly #terms: LeaseTerms;
  #renewal: NodeJS.Timeout | undefined;
  /** Runs while a renewal is owed. */
  #expiry: NodeJS.Timeout | undefined;
  #renewing: Promise<void> | undefined;
  #isOver = false;

  constructor(shared: Shared, terms: LeaseTerms, askedMs: number) {
    this.#shared = shared;
    this.#terms = terms;
    this.#extend(askedMs);
  }

  /** It keeps trying for one lease. After that the message is acked anyway: putting it back would repeat it. */
  async complete(): Promise<boolean> {
    const { store, settings, closing } = this.#shared;
    const { key, token, local } = this.#terms;
    this.#end();
    local.complete();
    const deadlineMs = performance.now() + settings.leaseMs;
    for (let isRetry = false; ; isRetry = true) {
      try {
        const answer = await store.complete(key, token);
        return answer === "ok" || (answer === "already" && isRetry);
      } catch {
        if (settings.handlesWithoutStore || closing.aborted || performance.now() >= deadlineMs) return false;
        await pause(CLAIM_RETRY_MS, closing);
      }
    }
  }

  async release(): Promise<void> {
    const { key, token, local } = this.#terms;
    this.#end();
    // A renewal that arrived after the release would take the lease again.
    await this.#renewing;
    // If this fails, the next attempt waits for the lease to run out.
    await this.#shared.store.release(key, token).catch(() => {});
    local.release();
  }

  /** Counted from before the command was sent, so that it ends here no later than in the store. */
  #extend(askedMs: number): void {
    const { leaseMs, handlesWithoutStore } = this.#shared.settings;
    clearTimeout(this.#expiry);
    this.#renewal = setTimeout(() => {
      // After a handler has kept the event loop past the lease's end, only the store knows if another has it.
      const leftMs = Math.max(askedMs + leaseMs - performance.now(), leaseMs / 3);
      if (!handlesWithoutStore) this.#expiry = setTimeout(() => this.#lose(), Math.floor(leftMs));
      this.#renewing = this.#renew();
    }, leaseMs / 3);
  }

  async #renew(): Promise<void> {
    const askedMs = performance.now();
    const answer = await ask(this.#shared, this.#terms);
    if (this.#isOver || this.#shared.closing.aborted) return;
    if (answer === "claimed") this.#extend(askedMs);
    else if (answer !== "unknown") this.#lose();
    else this.#renewal = setTimeout(() => void (this.#renewing = this.#renew()), CLAIM_RETRY_MS);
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
