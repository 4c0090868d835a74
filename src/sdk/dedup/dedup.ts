/**
 * Duplicate suppression. A message is marked done only after a handler has succeeded, and only a done one is
 * skipped. So a failure here can repeat or delay a message and never skips one, and a retry or a replayed
 * dead letter needs no special case.
 */

import { randomUUID } from "node:crypto";
import type { Encoded } from "../base/body.ts";
import { head } from "../base/headers.ts";
import {
  CLAIM_RETRY_MS,
  REMEMBERED_REPLY_BYTES,
  SEND_OVERHEAD_BYTES,
  SHORT_STRING_BYTES,
} from "../base/limits.ts";
import { Recent } from "./recent.ts";
import type { DedupSettings } from "./settings.ts";
import { pause } from "../base/waits.ts";

/** What consumers in several processes share. A rejection means that the result is unknown. */
export interface Store {
  readonly connected: boolean;
  /** Also renews. It writes the first key, and what stands under the others counts too. */
  claim(keys: Keys, token: string): Promise<"claimed" | "busy" | "done">;
  complete(key: string, token: string): Promise<"ok" | "already" | "lease-lost">;
  release(key: string, token: string): Promise<unknown>;
  set(key: string, value: Buffer, keepMs: number): Promise<unknown>;
  get(key: string): Promise<Buffer | null>;
  close(): void;
}

/** A message's key, then those under which 0.2.0 and 0.1.0 knew it: by id and content, and by id alone. */
export type Keys = readonly [string, string, string];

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
  readonly identity: string | undefined;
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
  readonly #done: Recent<true>;
  readonly #replies = new Recent<Buffer>(
    REMEMBERED_REPLY_BYTES,
    ({ length }) => length + SEND_OVERHEAD_BYTES,
  );
  readonly #held = new Set<string>();
  readonly #closing = new AbortController();
  readonly #name = randomUUID();
  #tokens = 0;

  constructor(settings: DedupSettings, { origin, vhost }: Place, store: Store | undefined) {
    this.#settings = settings;
    this.#shared = store && { settings, store, closing: this.#closing.signal };
    this.#origin = () => (settings.hasOwnPrefix ? "" : encodeURIComponent(origin()));
    this.#vhost = encodeURIComponent(vhost);
    this.#done = new Recent(settings.maxIds);
  }

  get connected(): boolean {
    return this.#shared?.store.connected ?? true;
  }

  /** `scope` is the queue's name, percent-encoded so that it holds no colon. */
  claim(scope: string, claimant: Claimant): ClaimResult | Promise<ClaimResult> {
    if (claimant.identity === undefined) return NO_CLAIM;
    const id = `${scope}:${claimant.identity}`;
    if (this.#done.get(id)) return "done";
    if (this.#held.has(id)) return "busy";
    this.#held.add(id);
    const local = {
      complete: () => {
        this.#done.set(id, true, this.#settings.retentionMs);
        return this.#held.delete(id);
      },
      release: () => void this.#held.delete(id),
    };
    if (!this.#shared) return local;
    const token = (claimant.token ??= `${this.#name}.${this.#tokens++}`);
    return this.#claimShared(this.#shared, { keys: this.#keysOf(scope, claimant), token, local });
  }

  /** A reply that cannot be kept only makes a repeat of its request run again. */
  async keepReply(
    scope: string,
    identity: string,
    reply: Encoded,
    keepMs = this.#settings.retentionMs,
  ): Promise<void> {
    const key = `${this.#keyOf(scope, identity)}:reply`;
    const bytes = Buffer.concat([Buffer.from(`${reply.contentType}\n`), reply.content]);
    if (this.#shared) await this.#shared.store.set(key, bytes, keepMs).catch(() => {});
    else this.#replies.set(key, bytes, keepMs);
  }

  async keptReply(scope: string, identity: string): Promise<Encoded | undefined> {
    const key = `${this.#keyOf(scope, identity)}:reply`;
    const bytes = this.#shared ? await this.#shared.store.get(key).catch(() => null) : this.#replies.get(key);
    if (!bytes) return undefined;
    const end = bytes.indexOf("\n");
    return { contentType: bytes.toString("utf8", 0, end), content: bytes.subarray(end + 1) };
  }

  close(): void {
    this.#closing.abort();
    this.#shared?.store.close();
  }

  #keyOf(scope: string, identity: string): string {
    return `${this.#settings.prefix}:v2:${this.#origin()}:${this.#vhost}:${scope}:${identity}`;
  }

  #keysOf(scope: string, { identity, messageId, fingerprint, topic }: Claimant): Keys {
    const key = this.#keyOf(scope, identity!);
    // A consumer's own function overrules the id.
    if (!identity!.startsWith(`${messageId}:`)) return [key, key, key];
    const firstScope =
      topic === undefined ? scope : `${scope}/${encodeURIComponent(head(topic, SHORT_STRING_BYTES))}`;
    const firstKey = `${this.#settings.prefix}:v1:${this.#vhost}:${firstScope}:${messageId}`;
    return [key, this.#keyOf(scope, `${messageId}:${fingerprint}`), firstKey];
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
  readonly keys: Keys;
  readonly token: string;
  readonly local: LocalClaim;
}

function ask(
  { store }: Shared,
  { keys, token }: LeaseTerms,
): Promise<"claimed" | "busy" | "done" | "unknown"> {
  return store.claim(keys, token).catch(() => "unknown");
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
    const { keys, token, local } = this.#terms;
    this.#end();
    local.complete();
    const deadlineMs = performance.now() + settings.leaseMs;
    for (let isRetry = false; ; isRetry = true) {
      try {
        const answer = await store.complete(keys[0], token);
        return answer === "ok" || (answer === "already" && isRetry);
      } catch {
        if (settings.handlesWithoutStore || closing.aborted || performance.now() >= deadlineMs) return false;
        await pause(CLAIM_RETRY_MS, closing);
      }
    }
  }

  async release(): Promise<void> {
    const { keys, token, local } = this.#terms;
    this.#end();
    // A renewal that arrived after the release would take the lease again.
    await this.#renewing;
    // If this fails, the next attempt waits for the lease to run out.
    await this.#shared.store.release(keys[0], token).catch(() => {});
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
