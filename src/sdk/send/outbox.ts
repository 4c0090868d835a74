import { type ErrorCode, SendError } from "../base/errors.ts";
import {
  IDLE_LANES,
  LANE_MESSAGES,
  MAX_LANES,
  SEND_OVERHEAD_BYTES,
  WINDOW_MESSAGES,
} from "../base/limits.ts";
import { onAbort, Tally } from "../base/waits.ts";
import type { Connector } from "../connection/connector.ts";
import { type Entry, fail, Lane, type SetUp } from "./lane.ts";
import type { Outgoing } from "./outgoing.ts";

/** Holds each message until it is confirmed. Delays have lanes of their own, so a broken one holds up nothing else. */
export class Outbox {
  readonly #connector: Connector;
  readonly #maxBytes: number;
  readonly #unanswered = new Tally();
  readonly #main: Lane;
  readonly #lanes = new Map<string, Lane>();
  #heldBytes = 0;
  #isClosed = false;

  constructor(connector: Connector, maxBytes: number, setUp?: SetUp) {
    this.#connector = connector;
    this.#maxBytes = maxBytes;
    this.#main = new Lane(connector, WINDOW_MESSAGES, setUp);
  }

  /** A copy is let past the byte limit: its bytes are held anyway, and prefetch bounds them. */
  send(message: Outgoing, timeoutMs: number, signal: AbortSignal | undefined, isCopy = false): Promise<void> {
    const { messageId, route } = message;
    const sizeBytes = message.content.length + message.headerBytes + SEND_OVERHEAD_BYTES;
    const refuse = (code: ErrorCode, why: string, cause?: unknown): Promise<never> =>
      Promise.reject(new SendError(code, why, { messageId, maybeSent: false, cause }));
    if (this.#isClosed) return refuse("CLOSED", "the client is closed");
    if (signal?.aborted) return refuse("ABORTED", "the send was aborted", signal.reason);
    if (!isCopy && this.#heldBytes + sizeBytes > this.#maxBytes) {
      const sizes = `${sizeBytes} bytes on top of ${this.#heldBytes} unconfirmed`;
      return refuse(
        "BUFFER_FULL",
        `${sizes} would pass sendBufferBytes (${this.#maxBytes})${this.#obstacle()}`,
      );
    }

    return new Promise((resolve, reject) => {
      const lane = route.lane === undefined ? this.#main : this.#laneOf(route.lane);
      const timer = setTimeout(() => {
        fail(entry, "TIMEOUT", `no confirm in ${timeoutMs} ms from ${route.label}${this.#obstacle()}`);
        lane.pump();
      }, timeoutMs);
      const forget =
        signal && onAbort(signal, () => fail(entry, "ABORTED", "the send was aborted", signal.reason));
      const entry: Entry = {
        message,
        sizeBytes,
        askedMs: performance.now(),
        doubtedMs: -Infinity,
        inFlight: false,
        returned: false,
        maybeSent: false,
        answer: (error) => {
          // The entry may stay in line for a while, and this closure holds the message too.
          entry.message = entry.answer = undefined;
          clearTimeout(timer);
          forget?.();
          this.#heldBytes -= sizeBytes;
          if (error) reject(error);
          else resolve();
          this.#unanswered.remove();
        },
      };
      this.#heldBytes += sizeBytes;
      this.#unanswered.add();
      lane.add(entry);
    });
  }

  flushed(): Promise<void> {
    return this.#unanswered.empty();
  }

  close(): void {
    this.#isClosed = true;
    for (const entry of [this.#main, ...this.#lanes.values()].flatMap((lane) => lane.entries()))
      fail(entry, "CLOSED", `the client closed before a confirm${this.#obstacle()}`);
  }

  /** A connection has only so many channels, so past a limit the rest share one. */
  #laneOf(wanted: string): Lane {
    const lanes = this.#lanes;
    if (!lanes.has(wanted) && lanes.size >= IDLE_LANES)
      for (const [name, lane] of lanes) if (lane.closeIfIdle()) lanes.delete(name);
    const name = lanes.has(wanted) || lanes.size < MAX_LANES ? wanted : "";
    if (!lanes.has(name)) lanes.set(name, new Lane(this.#connector, LANE_MESSAGES));
    return lanes.get(name)!;
  }

  #obstacle(): string {
    const { session, problem } = this.#connector;
    if (session?.blockedBy !== undefined) return ` (the broker blocks publishes: ${session.blockedBy})`;
    return problem ? ` (${problem.message})` : "";
  }
}
