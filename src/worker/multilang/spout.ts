/** Spouts, which are driven in lock-step: one command, any number of emits, then `sync`. */

import { formatDuration } from "../failure.ts";
import type { Runner } from "../runner.ts";
import { Component } from "./component.ts";
import { Components } from "./components.ts";
import { excerpt, type Frame, ProtocolError } from "./frames.ts";
import type { Topology } from "./topology.ts";
import { portable, rawMember } from "./tuples.ts";

const MAX_IDLE_WAIT_MS = 100;
/** A spout emits a failed tuple again at once, which would hammer a broker that is refusing it. */
const WAIT_AFTER_FAILURE_MS = 500;
/** storm.js never answers `activate` or `deactivate` unless the spout overrides them. */
const OPTIONAL_ANSWER_MS = 1000;

type Command = "activate" | "deactivate" | "next" | "ack" | "fail";

class Spout extends Component {
  /** Acks and fails that it has yet to be told, each with its id as it wrote it. */
  readonly #results: (readonly [Command, string])[] = [];
  #phase: "inactive" | "active" | "deactivating" | "finishing" = "inactive";
  #awaited: Command | undefined;
  #unconfirmed = 0;
  #emitted = false;
  #idleWaitMs = 0;
  #resting: NodeJS.Timeout | undefined;
  #onFinished: (() => void) | undefined;

  activate(): void {
    this.#phase = "active";
    this.#command("activate");
  }

  /** Resolves once it has heard what became of everything it emitted. */
  finish(): Promise<unknown> {
    const finished = new Promise<void>((resolve) => (this.#onFinished = resolve));
    if (this.#phase !== "active") return Promise.resolve();
    this.#phase = "deactivating";
    this.#step();
    return Promise.race([finished, this.ended]);
  }

  protected get busy(): boolean {
    return this.#awaited !== undefined;
  }

  protected onGreeting(): void {
    this.markStarted();
  }

  protected onCommand(command: string, frame: Frame): void {
    if (command === "sync") this.#onSync();
    else if (command === "emit") this.#onEmit(frame);
    else if (command !== "error")
      throw new ProtocolError(`sent ${excerpt(command)}, which is no spout's command`);
  }

  protected onClock(waitedMs: number): void {
    const { timeoutMs } = this.topology.context;
    if (this.#awaited === "activate" || this.#awaited === "deactivate") {
      if (waitedMs > OPTIONAL_ANSWER_MS) this.#onSync();
    } else if (this.#awaited && waitedMs > timeoutMs) {
      this.timeOut(`did not answer "${this.#awaited}" within --timeout ${formatDuration(timeoutMs)}`);
    }
  }

  #onSync(): void {
    if (this.#awaited === "next") {
      this.#idleWaitMs = this.#emitted ? 0 : Math.min(2 * this.#idleWaitMs + 1, MAX_IDLE_WAIT_MS);
      if (!this.#emitted) this.#rest(this.#idleWaitMs);
    }
    this.#awaited = undefined;
    this.#step();
  }

  #onEmit(frame: Frame): void {
    const reliable = frame.fields["id"] !== undefined && frame.fields["id"] !== null;
    const id = reliable ? rawMember(frame.text, "id") : undefined;
    const answer = this.emit(frame);
    this.#emitted = true;
    this.#unconfirmed++;
    void Promise.resolve(answer).then((failure) => {
      this.#unconfirmed--;
      if (id !== undefined) this.#results.push([failure ? "fail" : "ack", portable(id)]);
      if (failure) {
        this.topology.context.log.warn({ cause: failure.cause }, failure.message);
        this.#rest(WAIT_AFTER_FAILURE_MS);
      } else this.worked = true;
      this.#step();
    });
  }

  #rest(durationMs: number): void {
    this.#resting ??= setTimeout(() => {
      this.#resting = undefined;
      this.#step();
    }, durationMs);
  }

  #step(): void {
    if (this.#awaited || !this.ready) return;
    if (this.#phase === "deactivating") {
      this.#phase = "finishing";
      return this.#command("deactivate");
    }
    const result = this.#results[0];
    if (result && !(result[0] === "fail" && this.#resting)) {
      this.#results.shift();
      this.#command(...result);
    } else if (this.#phase === "active") {
      if (!this.#resting && this.#unconfirmed < this.topology.options.maxPending) this.#command("next");
    } else if (!result && this.#unconfirmed === 0) {
      this.#onFinished?.();
    }
  }

  #command(command: Command, id = '""'): void {
    this.#awaited = command;
    this.#emitted = false;
    this.sinceMs = performance.now();
    this.cpuForgiven = true;
    this.send(`{"command":"${command}","id":${id}}`);
  }
}

export class SpoutRunner implements Runner {
  readonly #components: Components<Spout>;
  #finished: Promise<unknown> = Promise.resolve();

  constructor(topology: Topology) {
    const create = (task: number): Spout => {
      const spout = new Spout(topology, task);
      void spout.started.then(() => this.#components.draining || spout.activate());
      return spout;
    };
    this.#components = new Components(topology.context, create, () => {});
  }

  get ready(): boolean {
    return this.#components.ready;
  }

  /** After `drain`: every spout has been told the fate of its emits. */
  get finished(): Promise<unknown> {
    return this.#finished;
  }

  start(): Promise<void> {
    return this.#components.start();
  }

  drain(): void {
    this.#components.drain();
    this.#finished = Promise.all([...this.#components.members].map((spout) => spout.finish()));
  }

  async close(): Promise<void> {
    await Promise.all([...this.#components.members].map((spout) => spout.close()));
  }
}
