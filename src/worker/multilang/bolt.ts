/** One bolt process and the tuples it holds. */

import { randomBytes, randomInt } from "node:crypto";
import type { Message } from "../../sdk/base/types.ts";
import { formatDuration, HandlerFailure } from "../failure.ts";
import { HEARTBEAT_INTERVAL_MS } from "../limits.ts";
import { outputId, traceOf } from "../lineage.ts";
import { Component } from "./component.ts";
import { excerpt, type Frame, ProtocolError } from "./frames.ts";
import type { Topology } from "./topology.ts";
import type { Lineage } from "./tuples.ts";

export interface Job {
  readonly message: Message;
  /** The input's JSON members, but for its id. */
  readonly members: string;
  resolve(): void;
  reject(failure: HandlerFailure): void;
}

/** One handing of a job to this process. */
interface Tuple<J> {
  readonly job: J;
  /** The bolt's ack, and each anchored emit that the broker has yet to confirm. */
  awaited: number;
  /** Those that stem from it alone. */
  emits: number;
  failure?: HandlerFailure | undefined;
}

export class Bolt<J extends Job> extends Component {
  /** In the order they were given. */
  readonly #tuples = new Map<string, Tuple<J>>();
  readonly #onRoom: () => void;
  readonly #heartbeatId = `heartbeat-${randomBytes(6).toString("hex")}`;
  readonly #tickPrefix = `tick-${randomBytes(6).toString("hex")}-`;
  #unansweredHeartbeats = 0;
  /** Tuples given since it last answered a heartbeat with nothing in hand. */
  #givenSinceIdle = 0;
  #idle = false;
  #exclusive = false;
  #ticks = 0;
  #tickedAtMs = performance.now();
  #lastError: string | undefined;
  /** It has acked or failed a tuple. */
  #hasSettled = false;

  constructor(topology: Topology, task: number, onRoom: () => void) {
    super(topology, task);
    this.#onRoom = onRoom;
  }

  /** The jobs that it has neither acked nor failed, oldest first. */
  get jobs(): J[] {
    return [...this.#tuples.values()].map(({ job }) => job);
  }

  get load(): number {
    return this.#tuples.size;
  }

  /** It was known to be well, and then was given one tuple: if it dies now, that tuple is why. */
  get alone(): boolean {
    return this.#givenSinceIdle === 1 && this.#tuples.size === 1;
  }

  /**
   * A process that has just settled its last tuple may be about to exit over it, as pystorm does. So a
   * tuple that is to run alone waits until the process has answered a heartbeat.
   */
  accepts(exclusive: boolean): boolean {
    const { maxPending } = this.topology.options;
    if (!this.ready) return false;
    if (exclusive || this.#exclusive || maxPending === 1) return this.#idle;
    return this.#tuples.size < maxPending;
  }

  give(job: J, exclusive: boolean): void {
    // A number, as Storm's are, but one that a stray writer to the pipe could not guess.
    const id = `${randomInt(1, 2 ** 48)}${randomInt(1000)}`;
    if (this.#tuples.size === 0) this.#progress();
    this.#tuples.set(id, { job, awaited: 1, emits: 0 });
    this.#exclusive = exclusive;
    this.#idle = false;
    // Even if it dies of this tuple: bad messages must not keep good ones waiting for restarts.
    this.worked = true;
    this.#givenSinceIdle++;
    this.send(`{"id":"${id}",${job.members}}`);
    // A bolt that works through its input in order has finished the tuple when it answers this.
    if (this.topology.options.autoAck) this.#sendHeartbeat();
  }

  protected get busy(): boolean {
    return this.#tuples.size > 0;
  }

  /** storm.py and storm.rb send their pid before the bolt's own set-up, so only a heartbeat proves that. */
  protected onGreeting(): void {
    this.#sendHeartbeat();
  }

  /** Storm ignores a bolt's unknown commands. */
  protected onCommand(command: string, frame: Frame): void {
    const { id, msg } = frame.fields;
    if (command === "sync") this.#onSync();
    else if (command === "emit") this.#onEmit(frame);
    else if (command === "ack" || command === "fail") this.#onSettle(command, id);
    else if (command === "error") this.#onError(msg);
  }

  protected onClock(waitedMs: number): void {
    const { timeoutMs } = this.topology.context;
    const { heartbeatTimeoutMs, tickMs, autoAck } = this.topology.options;
    if (tickMs !== undefined && performance.now() - this.#tickedAtMs >= tickMs) this.#sendTick(tickMs);
    if (this.busy) {
      if (waitedMs <= timeoutMs) return;
      const hint =
        !this.#hasSettled && !autoAck
          ? " (a bolt that never acks needs --auto-ack, and one that acks in batches --tick)"
          : "";
      this.timeOut(`neither acked nor failed a tuple within --timeout ${formatDuration(timeoutMs)}${hint}`);
    } else if (this.#unansweredHeartbeats > 0) {
      if (waitedMs <= heartbeatTimeoutMs) return;
      this.timeOut(
        `did not answer a heartbeat within --heartbeat-timeout ${formatDuration(heartbeatTimeoutMs)}`,
      );
    } else if (waitedMs >= HEARTBEAT_INTERVAL_MS) {
      this.#progress();
      this.#sendHeartbeat();
    }
  }

  #progress(): void {
    this.sinceMs = performance.now();
    this.cpuForgiven = true;
  }

  #sendHeartbeat(): void {
    this.#unansweredHeartbeats++;
    this.send(`{"id":"${this.#heartbeatId}","comp":null,"stream":"__heartbeat","task":-1,"tuple":[]}`);
  }

  #sendTick(tickMs: number): void {
    this.#tickedAtMs = performance.now();
    const id = this.#tickPrefix + ++this.#ticks;
    this.send(`{"id":"${id}","comp":"__system","stream":"__tick","task":-1,"tuple":[${tickMs / 1000}]}`);
  }

  #onSync(): void {
    // pystorm also sends one unasked, after an error.
    if (this.#unansweredHeartbeats === 0 || --this.#unansweredHeartbeats > 0) return;
    if (this.topology.options.autoAck) for (const id of this.#tuples.keys()) this.#settle("ack", id);
    if (this.busy) return;
    this.#progress();
    this.#idle = true;
    this.#exclusive = false;
    this.#givenSinceIdle = 0;
    this.markStarted();
    this.#onRoom();
  }

  #onError(msg: unknown): void {
    const text = typeof msg === "string" ? msg.trim() : "";
    this.#lastError = excerpt(text.slice(text.lastIndexOf("\n") + 1));
    // Otherwise the next heartbeat's answer would ack a tuple that has failed.
    if (this.topology.options.autoAck) throw new ProtocolError(`reported the error ${this.#lastError}`);
  }

  #onEmit(frame: Frame): void {
    const ids = [frame.fields["anchors"] ?? []].flat().filter((id) => !this.#isSystemId(id));
    // An emit with no anchor stems from some tuple in hand, and would be lost if that were acked first.
    const anchors =
      ids.length > 0 ? ids.map((id) => this.#find("anchored to", id)) : [...this.#tuples.values()];
    const answer = this.emit(frame, (content) => this.#lineageOf(anchors, ids.length > 0, content));
    if (!answer) return;
    for (const tuple of anchors) tuple.awaited++;
    void answer.then((failure) => {
      if (failure && anchors.length === 0) this.topology.context.log.error(failure.message);
      for (const tuple of anchors) advance(tuple, failure);
    });
  }

  /** An emit whose source is only a guess takes nothing from it: a wrong id could get it skipped. */
  #lineageOf(anchors: readonly Tuple<J>[], isAnchored: boolean, content: string): Lineage {
    const [first] = anchors;
    const { options } = this.topology;
    if (!first || (!isAnchored && anchors.length > 1)) return {};
    const { message } = first.job;
    const isCertain = anchors.length === 1 && (isAnchored || options.autoAck);
    // A rerun may emit other tuples, or the same in another order.
    const messageId = isCertain ? outputId(message, first.emits++, content) : undefined;
    return { messageId, headers: traceOf(message) };
  }

  #onSettle(command: "ack" | "fail", id: unknown): void {
    // A bolt that treats a heartbeat as any other tuple has answered it too.
    if (id === this.#heartbeatId) return this.#onSync();
    if (this.#isSystemId(id)) return;
    this.#settle(command, id);
    this.#onRoom();
    if (!this.busy) this.#sendHeartbeat();
  }

  #settle(command: "ack" | "fail", id: unknown): void {
    const tuple = this.#find(`${command}ed`, id);
    if (tuple === this.#tuples.values().next().value) this.sinceMs = performance.now();
    this.cpuForgiven = true;
    this.#tuples.delete(id as string);
    this.#hasSettled = true;
    const reason = this.#lastError ? `: ${this.#lastError}` : "";
    this.#lastError = undefined;
    if (command === "ack") return advance(tuple, undefined);
    // What it printed before failing comes by another pipe, which is read later in this turn.
    setImmediate(() => {
      const stderr = this.process.stderr.tail;
      advance(tuple, new HandlerFailure("failed", `the handler failed the tuple${reason}`, { stderr }));
    });
  }

  #isSystemId(id: unknown): boolean {
    return typeof id === "string" && (id === this.#heartbeatId || id.startsWith(this.#tickPrefix));
  }

  #find(verb: string, id: unknown): Tuple<J> {
    const tuple = typeof id === "string" ? this.#tuples.get(id) : undefined;
    if (tuple) return tuple;
    const fault = typeof id === "string" ? "is unknown or already settled" : "is not a string";
    throw new ProtocolError(`${verb} the id ${excerpt(id)}, which ${fault}`);
  }
}

function advance(tuple: Tuple<Job>, failure: HandlerFailure | undefined): void {
  tuple.failure ??= failure;
  if (--tuple.awaited > 0) return;
  if (tuple.failure) tuple.job.reject(tuple.failure);
  else tuple.job.resolve();
}
