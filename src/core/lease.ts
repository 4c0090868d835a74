import type { Host } from "./host.ts";

/** Without a lease another proxy may have answered a change that this one has not heard of, so clients wait. */
export class Lease {
  readonly #host: Host;
  #untilMs = Infinity;
  #hasLapsed = false;

  constructor(host: Host) {
    this.#host = host;
  }

  get isHeld(): boolean {
    if (this.#untilMs === Infinity || this.#host.clockMs() < this.#untilMs) return true;
    this.#hasLapsed = true;
    return false;
  }

  /** Returns whether there are clients to wake. */
  renew(untilMs: number): boolean {
    this.#untilMs = untilMs;
    if (!this.#hasLapsed || !this.isHeld) return false;
    this.#hasLapsed = false;
    return true;
  }
}
