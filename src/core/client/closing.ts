import type { CloseReason } from "../../amqp/refusal.ts";
import { CLOSE_MS, FAREWELL_MS } from "../limits.ts";
import type { Wire } from "../wire.ts";

/**
 * `close-received`: we owe a close-ok once the work is done. `close-answered`: as with RabbitMQ, the client is
 * the one to close the socket. `close-sent`: we await a close-ok. `close-heard`: it came, and we hang up once
 * the work is done. `hung-up`: we have closed our side.
 */
type Stage =
  "open" | "close-received" | "close-answered" | "close-sent" | "close-heard" | "hung-up" | "closed";

interface ClosingClient {
  readonly hub: { readonly nowMs: number };
  readonly wire: Wire;
  readonly hasPendingPublishes: boolean;
  /** Nothing more may be sent on its channels. */
  silenced(): void;
  /** Nothing more will be read. */
  deafened(): void;
  /** It takes no more commands. Whoever is told so calls `finish` once the work is done. */
  leave(): void;
}

/** How far a client's socket is from closed, and the deadline of each step on the way. */
export class Closing {
  stage: Stage = "open";
  private readonly client: ClosingClient;
  private deadlineMs = Infinity;
  private tickedAtMs: number;
  private answersOwed = 0;

  constructor(client: ClosingClient) {
    this.client = client;
    this.tickedAtMs = client.hub.nowMs;
  }

  get writable(): boolean {
    return this.stage === "open" || this.stage === "close-received";
  }

  get readable(): boolean {
    return this.stage !== "hung-up" && this.stage !== "closed";
  }

  /** The client's `connection.close`. Some libraries close from several threads at once, and each awaits an answer. */
  requested(): void {
    this.answersOwed++;
    if (!this.writable) this.answer();
    else if (this.stage === "open") this.enter("close-received", CLOSE_MS);
    this.client.leave();
  }

  send(closeReason: CloseReason): void {
    this.client.wire.method(0, { ...closeReason, name: "connection.close" });
    // A client that gets a close-ok takes its publishes for delivered.
    const wouldMislead = closeReason.replyCode === 320 && this.client.hasPendingPublishes;
    if (this.stage === "close-received" && !wouldMislead) this.answer();
    else this.enter("close-sent", FAREWELL_MS);
  }

  /** The client's `connection.close-ok`. */
  heard(): void {
    this.stage = "close-heard";
    this.client.leave();
  }

  /** The client's work is done, so what waited for that happens now. */
  finish(): void {
    if (this.stage === "close-received") this.answer();
    else if (this.stage === "close-heard") this.hangUp();
  }

  hangUp(): void {
    if (!this.readable) return;
    this.enter("hung-up", FAREWELL_MS);
    this.client.deafened();
    this.client.wire.end();
    this.client.leave();
  }

  closed(): void {
    if (this.stage === "closed") return;
    this.enter("closed", Infinity);
    this.client.deafened();
    this.client.wire.destroy();
    this.client.leave();
  }

  /** `isHeldBack`: the client is not read until the nodes have taken more of its publishes. */
  tick(isHeldBack: boolean): void {
    const { nowMs } = this.client.hub;
    // Its answer lies behind publishes that it will never send again, and hanging up would lose those.
    if (isHeldBack && this.stage === "close-sent") this.deadlineMs += nowMs - this.tickedAtMs;
    this.tickedAtMs = nowMs;
    if (nowMs < this.deadlineMs || (this.stage === "close-received" && this.client.hasPendingPublishes))
      return;
    if (this.stage === "close-received") this.answer();
    else if (this.stage === "hung-up") this.closed();
    else this.hangUp();
  }

  private answer(): void {
    for (; this.answersOwed > 0; this.answersOwed--)
      this.client.wire.method(0, { name: "connection.close-ok" });
    if (this.stage !== "close-answered") this.enter("close-answered", FAREWELL_MS);
  }

  private enter(stage: Stage, withinMs: number): void {
    this.stage = stage;
    this.deadlineMs = this.client.hub.nowMs + withinMs;
    if (!this.writable) this.client.silenced();
  }
}
