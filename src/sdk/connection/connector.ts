import { WarrenError } from "../base/errors.ts";
import { MAX_BACKOFF_MS } from "../base/limits.ts";
import { Session, type SessionSettings } from "./session.ts";
import type { Role, Status } from "../base/types.ts";
import { backoffMs, pause, pauseUntil } from "../base/waits.ts";

/** Keeps one session open, over a list of URLs. A single loop makes every attempt, however many callers wait. */
export class Connector {
  /** Why there is no session. */
  problem: WarrenError | undefined;
  /** That of the latest session. */
  origin = "";
  readonly #role: Role;
  readonly #settings: SessionSettings;
  readonly #report: (status: Status) => void;
  readonly #closing = new AbortController();
  readonly #watchers = new Set<() => void>();
  #session: Session | undefined;
  #next = 0;
  #loop: Promise<void> | undefined;

  constructor(role: Role, settings: SessionSettings, report: (status: Status) => void) {
    this.#role = role;
    this.#settings = settings;
    this.#report = report;
  }

  get session(): Session | undefined {
    return this.#session?.alive ? this.#session : undefined;
  }

  get started(): boolean {
    return this.#loop !== undefined;
  }

  /** Calls back whenever a session opens or is unblocked. */
  watch(watcher: () => void): () => void {
    this.#watchers.add(watcher);
    return () => this.#watchers.delete(watcher);
  }

  /** The first connection. It gives up where later ones do not, so that a mistake shows at once. */
  async open(waitMs: number): Promise<void> {
    const deadlineMs = performance.now() + waitMs;
    for (let round = 0; ; round++) {
      const errors = await this.#tryEach();
      if (this.#session) break;
      const refusal = errors.find(({ code }) => code === "LOGIN_REFUSED");
      if (refusal) throw refusal;
      const leftMs = deadlineMs - performance.now();
      if (leftMs <= 0) throw combine(errors);
      await pause(Math.min(backoffMs(round), leftMs), this.#closing.signal);
    }
    this.#loop = this.#keepOpen();
  }

  /** The session, once there is one, or nothing if the signal aborts or the time runs out first. */
  async whenOpen(signal: AbortSignal, timeoutMs = Infinity): Promise<Session | undefined> {
    this.#loop ??= this.#keepOpen();
    const endMs = performance.now() + timeoutMs;
    while (!this.session && !signal.aborted && performance.now() < endMs) {
      let unwatch!: () => void;
      const changed = new Promise<void>((wake) => (unwatch = this.watch(wake)));
      await pauseUntil(changed, signal, endMs - performance.now());
      unwatch();
    }
    return signal.aborted ? undefined : this.session;
  }

  async close(): Promise<void> {
    this.#closing.abort();
    await this.#session?.close();
    await this.#loop;
  }

  async #keepOpen(): Promise<void> {
    const { signal } = this.#closing;
    for (let failures = 0; !signal.aborted;) {
      if (!this.#session) await this.#tryEach();
      const session = this.#session;
      if (session) {
        const openedMs = performance.now();
        const error = await session.ended;
        this.#session = undefined;
        if (signal.aborted) return;
        this.problem = error;
        this.#report({ type: "disconnected", role: this.#role, address: session.address, error });
        // A peer that accepts and then hangs up is not called in a tight loop.
        if (performance.now() - openedMs > MAX_BACKOFF_MS) failures = 0;
      }
      await pause(backoffMs(failures++), signal);
    }
  }

  /** Starts after the URL that was used last, which is the one most likely to be down. */
  async #tryEach(): Promise<WarrenError[]> {
    const { signal } = this.#closing;
    const { endpoints } = this.#settings;
    const errors: WarrenError[] = [];
    while (errors.length < endpoints.length && !signal.aborted) {
      const endpoint = endpoints[this.#next++ % endpoints.length]!;
      try {
        const session = await Session.open(endpoint, this.#settings, signal);
        if (signal.aborted) await session.close();
        else this.#adopt(session);
        break;
      } catch (caught) {
        const error = (this.problem = caught as WarrenError);
        errors.push(error);
        if (signal.aborted) break;
        this.#report({ type: "connect-failed", role: this.#role, address: endpoint.address, error });
      }
    }
    return errors;
  }

  #adopt(session: Session): void {
    const role = this.#role;
    const announce = (status: Status): void => {
      this.#report(status);
      for (const watcher of this.#watchers) watcher();
    };
    this.#session = session;
    this.problem = undefined;
    this.origin = session.origin;
    session.model.on("blocked", (reason: string) => this.#report({ type: "blocked", role, reason }));
    session.model.on("unblocked", () => announce({ type: "unblocked", role }));
    session.model.on("update-secret-ok", () => this.#report({ type: "password-renewed", role }));
    announce({ type: "connected", role, address: session.address });
  }
}

function combine(errors: readonly WarrenError[]): WarrenError {
  if (errors.length === 1) return errors[0]!;
  const code = errors.find((error) => error.code !== "UNREACHABLE")?.code ?? "UNREACHABLE";
  return new WarrenError(code, errors.map(({ message }) => message).join("; "));
}
