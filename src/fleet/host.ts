/** All that the fleet needs from outside. The proxy gives it clocks and sockets; the simulator, models. */

import type { Dispatcher } from "undici";
import type { NodeAddress, NodeConfig } from "../config/config.ts";
import type { Peer, Transport } from "../core/host.ts";

export interface Clock {
  /** Monotonic. It includes time in which the process was stalled. */
  nowMs(): number;
  /** Since 1970. Proxies may disagree about it. */
  wallMs(): number;
  /** Returns a way to cancel. With no delay, it runs once waiting input has been read. */
  after(delayMs: number, run: () => void): () => void;
}

/** How often a proxy at rest does its chores. */
export const BEAT_MS = 1000;

export interface Rest {
  readonly isResting: boolean;
  /** As `Clock.after`, but at rest it waits for a beat. `restedMs` then tells that wait from a stall. */
  after(delayMs: number, run: (restedMs?: number) => void): () => void;
  /** Something has happened, so every chore goes back to its own pace. */
  stir(): void;
}

/** The HTTP connections to one node. */
export interface HttpAgent {
  readonly destroyed: boolean;
  request(options: Dispatcher.RequestOptions): Promise<Dispatcher.ResponseData>;
  destroy(cause: Error): Promise<void>;
}

export interface FleetHost {
  readonly clock: Clock;
  /** The clock for regular chores, if they may slow down while the proxy is idle. */
  readonly rest?: Rest;
  /** Twelve hex digits. */
  randomId(): string;
  /** The peer may keep the chunks that it is given. */
  connect(node: NodeConfig, address: NodeAddress, peer: Peer): Transport;
  http(node: NodeConfig): HttpAgent;
}

/** One broker, and the means to reach it under the proxy's own login. */
export interface Endpoint {
  readonly host: FleetHost;
  readonly node: NodeConfig;
  readonly address: NodeAddress;
}

export function sleep(clock: Clock, delayMs: number): Promise<void> {
  return new Promise((resolve) => clock.after(delayMs, resolve));
}

export function isoTime(clock: Pick<Clock, "wallMs">): string {
  return new Date(clock.wallMs()).toISOString();
}
