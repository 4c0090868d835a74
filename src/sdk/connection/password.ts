/** The `password` option: fetched for each connection, and renewed on those that are open. */

import type { ChannelModel } from "amqplib";
import { messageOf } from "../../support/errors.ts";
import { invalid } from "../base/checks.ts";
import { WarrenError } from "../base/errors.ts";
import {
  MAX_BACKOFF_MS,
  MAX_TIMEOUT_MS,
  MIN_PASSWORD_REFRESH_MS,
  PASSWORD_REFRESH_MS,
} from "../base/limits.ts";
import type { PasswordSource, Secret, Status } from "../base/types.ts";
import { settlesWithin } from "../base/waits.ts";

/** An open connection. */
interface Holder {
  readonly model: ChannelModel;
  readonly ended: Promise<unknown>;
}

export class Password {
  report: (status: Status) => void = () => {};
  readonly #source: PasswordSource;
  readonly #timeoutMs: number;
  /** What each connection was last given. */
  readonly #given = new Map<Holder, string>();
  #latest = "";
  #expiresAt: number | undefined;
  #fetching: Promise<string> | undefined;
  #timer: NodeJS.Timeout | undefined;

  constructor(source: string | PasswordSource, timeoutMs: number) {
    if (typeof source !== "string" && typeof source !== "function")
      throw invalid("password must be a string or a function");
    this.#source = typeof source === "string" ? () => source : source;
    this.#timeoutMs = timeoutMs;
  }

  /** Rejects with "PASSWORD". Callers that overlap share one answer. */
  fetch(): Promise<string> {
    return (this.#fetching ??= this.#fetch().finally(() => (this.#fetching = undefined)));
  }

  /** Keeps a connection that logged in with `password` up to date for as long as it lasts. */
  follow(holder: Holder, password: string): void {
    this.#given.set(holder, password);
    this.#spread();
    void holder.ended.then(() => {
      this.#given.delete(holder);
      if (this.#given.size === 0) clearTimeout(this.#timer);
    });
  }

  async #fetch(): Promise<string> {
    try {
      const asking = (async () => this.#source())();
      if (!(await settlesWithin(asking, this.#timeoutMs)))
        throw new Error(`no answer in ${this.#timeoutMs} ms`);
      [this.#latest, this.#expiresAt] = read(await asking);
    } catch (cause) {
      throw new WarrenError("PASSWORD", `cannot get the password: ${messageOf(cause)}`, { cause });
    }
    this.#spread();
    return this.#latest;
  }

  #spread(): void {
    for (const [holder, given] of this.#given) {
      if (given === this.#latest) continue;
      this.#given.set(holder, this.#latest);
      // A broker that refuses it closes the connection, and the next one asks again.
      (async () => holder.model.updateSecret(Buffer.from(this.#latest), "renewed"))().catch(() => {});
    }
    this.#renewWithin(MAX_TIMEOUT_MS);
  }

  /** At half of what is left, so a source that still has only the old one is asked ever more often. */
  #renewWithin(maxMs: number): void {
    clearTimeout(this.#timer);
    if (this.#given.size === 0) return;
    const leftMs = this.#expiresAt === undefined ? undefined : this.#expiresAt - Date.now();
    const dueMs = leftMs === undefined ? PASSWORD_REFRESH_MS : leftMs > 0 ? leftMs / 2 : MAX_BACKOFF_MS;
    const renew = (): void =>
      void this.fetch().catch((error: WarrenError) => {
        this.#renewWithin(MAX_BACKOFF_MS);
        this.report({ type: "password-failed", error });
      });
    this.#timer = setTimeout(renew, Math.max(MIN_PASSWORD_REFRESH_MS, Math.min(dueMs, maxMs))).unref();
  }
}

function read(secret: Secret): [password: string, expiresAt: number | undefined] {
  const { password, expiresAt } = typeof secret === "string" ? { password: secret } : { ...secret };
  if (typeof password !== "string" || password === "") {
    throw new Error("the function must return a string that is not empty, or { password, expiresAt }");
  }
  if (expiresAt === undefined) return [password, expiryOfToken(password)];
  if (Number.isNaN(Number(expiresAt)))
    throw new Error("expiresAt must be a Date, or milliseconds since 1970");
  return [password, Number(expiresAt)];
}

function expiryOfToken(token: string): number | undefined {
  try {
    const { exp } = JSON.parse(Buffer.from(token.split(".")[1]!, "base64url").toString()) as {
      exp?: unknown;
    };
    return typeof exp === "number" ? exp * 1000 : undefined;
  } catch {
    return undefined;
  }
}
