/**
 * Duplicate suppression. A message is marked done only after a handler has succeeded, and only a done one is
 * skipped. So a failure here can repeat or delay a message and never skips one, and a retry or a replayed
 * dead letter needs no special case.
 */

import { randomUUID } from "node:crypto";
import type { Encoded } from "../base/body.ts";
import { head } from "../base/headers.ts";
import { REMEMBERED_REPLY_BYTES, SEND_OVERHEAD_BYTES, SHORT_STRING_BYTES } from "../base/limits.ts";
import type { Message } from "../base/types.ts";
import { type Claim, type ClaimResult, Lease, NO_CLAIM } from "./lease.ts";
import { Recent } from "./recent.ts";
import type { RedisStore } from "./redis-store.ts";
import type { DedupSettings } from "./settings.ts";

/** One delivery. `token` is its name on a lease, so that its next try finds a claim whose answer was lost. */
type Claimant = Pick<Message, "messageId" | "identity" | "fingerprint" | "topic"> & {
  token?: string | undefined;
};

export class Dedup {
  readonly store: RedisStore | undefined;
  readonly #settings: DedupSettings;
  readonly #origin: () => string;
  readonly #vhost: string;
  readonly #done: Recent<true>;
  readonly #replies = new Recent<Buffer>(
    REMEMBERED_REPLY_BYTES,
    ({ length }) => length + SEND_OVERHEAD_BYTES,
  );
  readonly #held = new Set<string>();

  /** `origin` gives the fleet or the cluster that the client was last connected to. */
  constructor(settings: DedupSettings, origin: () => string, vhost: string, store: RedisStore | undefined) {
    this.store = store;
    this.#settings = settings;
    this.#origin = () => (settings.hasOwnPrefix ? "" : encodeURIComponent(origin()));
    this.#vhost = encodeURIComponent(vhost);
    this.#done = new Recent(settings.maxIds);
  }

  /** `scope` is the queue's name, percent-encoded so that it holds no colon. */
  claim(scope: string, claimant: Claimant): ClaimResult | Promise<ClaimResult> {
    if (claimant.identity === undefined) return NO_CLAIM;
    const id = `${scope}:${claimant.identity}`;
    if (this.#done.get(id)) return "done";
    if (this.#held.has(id)) return "busy";
    this.#held.add(id);
    const local: Claim = {
      complete: () => {
        this.#done.set(id, true, this.#settings.retentionMs);
        return this.#held.delete(id);
      },
      release: () => void this.#held.delete(id),
    };
    if (!this.store) return local;
    return new Lease(
      this.store,
      this.#keysOf(scope, claimant),
      (claimant.token ??= randomUUID()),
      local,
    ).take();
  }

  /** A reply that cannot be kept only makes a repeat of its request run again. */
  async keepReply(scope: string, identity: string, reply: Encoded, briefMs = Infinity): Promise<void> {
    const key = `${this.#keyOf(scope, identity)}:reply`;
    const keepMs = Math.min(briefMs, this.#settings.retentionMs);
    const bytes = Buffer.concat([Buffer.from(`${reply.contentType}\n`), reply.content]);
    if (this.store) await this.store.redis.set(key, bytes, "PX", keepMs).catch(() => {});
    else this.#replies.set(key, bytes, keepMs);
  }

  async keptReply(scope: string, identity: string): Promise<Encoded | undefined> {
    const key = `${this.#keyOf(scope, identity)}:reply`;
    const bytes = this.store
      ? await this.store.redis.getBuffer(key).catch(() => null)
      : this.#replies.get(key);
    if (!bytes) return undefined;
    const end = bytes.indexOf("\n");
    return { contentType: bytes.toString("utf8", 0, end), content: bytes.subarray(end + 1) };
  }

  #keyOf(scope: string, identity: string): string {
    return `${this.#settings.prefix}:v2:${this.#origin()}:${this.#vhost}:${scope}:${identity}`;
  }

  /** Its key, then those that are only read: 0.2.0 knew it by id and content, and 0.1.0 by id alone. */
  #keysOf(scope: string, claimant: Claimant): string[] {
    const { identity = "", messageId, topic } = claimant;
    const key = this.#keyOf(scope, identity);
    // A consumer's own function overrules the id.
    if (!identity.startsWith(`${messageId}:`)) return [key, key, key];
    const suffix = topic === undefined ? "" : `/${encodeURIComponent(head(topic, SHORT_STRING_BYTES))}`;
    const firstKey = `${this.#settings.prefix}:v1:${this.#vhost}:${scope}${suffix}:${messageId}`;
    return [key, this.#keyOf(scope, `${messageId}:${claimant.fingerprint}`), firstKey];
  }
}
