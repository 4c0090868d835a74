/** The `password` option: fetched for each connection, and renewed on those that are open. */

import { messageOf } from "../../support/errors.ts";
import { invalid } from "../base/checks.ts";
import { WarrenError } from "../base/errors.ts";
import * as limits from "../base/limits.ts";
import type { PasswordSource, Secret, Status } from "../base/types.ts";
import { settlesWithin } from "../base/waits.ts";
import type { Session } from "./session.ts";

export class Password {
  report: (status: Status) => void = () => {};
  readonly #source: PasswordSource;
  readonly #timeoutMs: number;
  /** What each connection was last given. */
  readonly #given = new Map<Session, string>();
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
  follow(session: Session, password: string): void {
    this.#given.set(session, password);
    this.#spread();
    void session.ended.then(() => {
      this.#given.delete(session);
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
    for (const [session, given] of this.#given) {
      if (given === this.#latest) continue;
      this.#given.set(session, this.#latest);
      // A broker that refuses it closes the connection, and the next one asks again.
      (async () => session.model.updateSecret(Buffer.from(this.#latest), "renewed"))().catch(() => {});
    }
    this.#renewWithin(limits.MAX_TIMEOUT_MS);
  }

  /** At half of what is left, so a source that still has only the old one is asked ever more often. */
  #renewWithin(maxMs: number): void {
    clearTimeout(this.#timer);
    if (this.#given.size === 0) return;
    const leftMs = this.#expiresAt === undefined ? undefined : this.#expiresAt - Date.now();
    const dueMs =
      leftMs === undefined ? limits.PASSWORD_REFRESH_MS : leftMs > 0 ? leftMs / 2 : limits.MAX_BACKOFF_MS;
    const renew = (): void =>
      void this.fetch().catch((error: WarrenError) => {
        this.#renewWithin(limits.MAX_BACKOFF_MS);
        this.report({ type: "password-failed", error });
      });
    this.#timer = setTimeout(renew, Math.max(limits.MIN_PASSWORD_REFRESH_MS, Math.min(dueMs, maxMs))).unref();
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
