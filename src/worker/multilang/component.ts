/** One long-lived process, and what bolts and spouts share: the handshake, logs, emits and the clock. */

import { formatDuration, type HandlerFailure } from "../failure.ts";
import type { Ending, HandlerProcess } from "../handler-process.ts";
import {
  EXIT_TIMEOUT_MS,
  MAX_UNCONFIRMED_EMIT_BYTES,
  MAX_UNCONFIRMED_EMITS,
  MAX_UNREAD_REPLY_BYTES,
} from "../limits.ts";
import { OutputLog } from "../output.ts";
import { excerpt, type Frame, frame, FrameReader, ProtocolError, textOf } from "./frames.ts";
import type { Topology } from "./topology.ts";
import { DEFAULT_STREAM, type Lineage, portable, rawMember } from "./tuples.ts";

const CLOCK_INTERVAL_MS = 50;
/** A gap this long between two looks at the clock is the worker's own stall, and not the handler's. */
const STALL_MS = 500;
const MAX_STREAM_LENGTH = 255;
/** Large tuples together could pass the longest string that there can be. */
const MAX_BATCH_CHARACTERS = 2 ** 20;
const LEVELS = ["trace", "debug", "info", "warn", "error"] as const;

export abstract class Component {
  readonly process: HandlerProcess;
  /** Resolves once it is fit for work. It never does if the process ends first. */
  readonly started: Promise<void>;
  readonly ended: Promise<Ending>;
  /** It got as far as its work, so its crash starts the backoff afresh. */
  worked = false;
  protected readonly topology: Topology;
  /** The time of the last progress. It moves on while the delay is not the handler's doing. */
  protected sinceMs = performance.now();
  protected cpuForgiven = false;
  readonly #task: number;
  readonly #reader: FrameReader;
  readonly #messages: OutputLog;
  #state: "greeting" | "starting" | "ready" | "closing" = "greeting";
  #onStarted!: () => void;
  #lookedAtMs = performance.now();
  #outgoing = "";
  #unreadReplyBytes = 0;
  #unconfirmed = 0;
  #unconfirmedBytes = 0;

  constructor(topology: Topology, task: number) {
    const { supervisor, maxOutputBytes, log } = topology.context;
    const pidDir = supervisor.scratch.subfolder();
    this.topology = topology;
    this.#task = task;
    this.#reader = new FrameReader(maxOutputBytes);
    this.started = new Promise((resolve) => (this.#onStarted = resolve));
    this.process = supervisor.spawn({
      onStdout: (chunk) => this.#read(chunk),
      logFields: { task },
      progressed: () => {
        const forgiven = this.cpuForgiven || !this.busy;
        this.cpuForgiven = false;
        return forgiven;
      },
    });
    this.#messages = new OutputLog(log, { task, pid: this.process.pid });
    this.send(portable(topology.handshake(task, pidDir)));

    const clock = setInterval(() => this.#look(), CLOCK_INTERVAL_MS);
    this.ended = this.process.ended.then((ending) => {
      clearInterval(clock);
      this.#messages.end();
      supervisor.scratch.remove(pidDir);
      if (this.process.killed || !this.#reader.midFrame) return ending;
      return { ...ending, detail: `${ending.detail} in the middle of a frame` };
    });
  }

  get ready(): boolean {
    return this.#state === "ready" && this.process.running;
  }

  /** Storm's libraries take the end of their input as the order to exit. */
  async close(): Promise<void> {
    this.#flush();
    this.#state = "closing";
    this.process.stdin?.end();
    const timer = setTimeout(
      () => this.process.kill("aborted", "was stopped with the worker"),
      EXIT_TIMEOUT_MS,
    );
    await this.ended;
    clearTimeout(timer);
  }

  /** Whether its CPU time counts against `--cpu`. */
  protected abstract get busy(): boolean;
  /** It has sent its pid. Its own set-up may be still to come. */
  protected abstract onGreeting(): void;
  protected abstract onCommand(command: string, frame: Frame): void;
  protected abstract onClock(waitedMs: number): void;

  protected markStarted(): void {
    if (this.#state !== "starting") return;
    this.#state = "ready";
    this.#onStarted();
  }

  /** Frames of one turn of the event loop go out in one write. */
  protected send(json: string): void {
    if (this.#outgoing === "") process.nextTick(() => this.#flush());
    this.#outgoing += frame(json);
    if (this.#outgoing.length > MAX_BATCH_CHARACTERS) this.#flush();
  }

  /** Returns the broker's answer, or nothing if the stream goes nowhere. */
  protected emit(
    { fields, text }: Frame,
    lineageOf: (content: string) => Lineage = () => ({}),
  ): Promise<HandlerFailure | undefined> | undefined {
    const stream = fields["stream"] ?? DEFAULT_STREAM;
    const tuple = Array.isArray(fields["tuple"]) ? rawMember(text, "tuple") : undefined;
    if (tuple === undefined)
      throw new ProtocolError(`emitted a tuple that is not an array: ${excerpt(text)}`);
    if (typeof stream !== "string" || stream.length > MAX_STREAM_LENGTH) {
      throw new ProtocolError(`emitted on ${excerpt(stream)}, which is no name for a stream`);
    }
    const targets = this.topology.targets(stream, fields["task"]);
    // storm.py blocks until it has this answer, and storm.js throws on one that it did not ask for.
    if (!fields["task"] && fields["need_task_ids"] !== false) {
      this.#reply(JSON.stringify(targets.map(({ task }) => task)));
    }
    if (targets.length === 0) return undefined;

    const body = Buffer.from(tuple);
    this.#countUnconfirmed(1, body.length);
    return this.topology
      .publish(this.#task, stream, body, targets, lineageOf(stream + tuple))
      .finally(() => this.#countUnconfirmed(-1, -body.length));
  }

  /** Says why it may be stuck, if its pipes show it. */
  protected timeOut(detail: string): void {
    const hint = this.#reader.midFrame
      ? ", having written a frame with no end"
      : this.process.stdin?.writableLength
        ? ", and is not reading its stdin"
        : "";
    this.process.kill("timeout", detail + hint);
  }

  get #held(): boolean {
    return this.#unconfirmed > MAX_UNCONFIRMED_EMITS || this.#unconfirmedBytes > MAX_UNCONFIRMED_EMIT_BYTES;
  }

  #countUnconfirmed(count: number, sizeBytes: number): void {
    const wasHeld = this.#held;
    this.#unconfirmed += count;
    this.#unconfirmedBytes += sizeBytes;
    if (this.#held !== wasHeld) this.process.holdStdout(this.#held);
  }

  #reply(json: string): void {
    if (!this.process.stdin?.writableLength) this.#unreadReplyBytes = 0;
    this.#unreadReplyBytes += frame(json).length;
    if (this.#unreadReplyBytes > MAX_UNREAD_REPLY_BYTES) {
      throw new ProtocolError("keeps emitting and does not read the task ids that it asks for");
    }
    this.send(json);
  }

  #flush(): void {
    if (this.#outgoing !== "" && this.process.stdin?.writable) this.process.stdin.write(this.#outgoing);
    this.#outgoing = "";
  }

  #look(): void {
    const nowMs = performance.now();
    const gapMs = nowMs - this.#lookedAtMs;
    this.#lookedAtMs = nowMs;
    if (this.#held || gapMs > STALL_MS) this.sinceMs = Math.min(nowMs, this.sinceMs + gapMs);
    if (!this.process.running || this.#state === "closing") return;
    const { heartbeatTimeoutMs } = this.topology.options;
    if (this.#state === "ready") return this.onClock(nowMs - this.sinceMs);
    if (nowMs - this.sinceMs <= heartbeatTimeoutMs) return;
    const what = this.#state === "greeting" ? "the handshake" : "its first heartbeat";
    this.timeOut(`did not answer ${what} within --heartbeat-timeout ${formatDuration(heartbeatTimeoutMs)}`);
  }

  #read(chunk: Buffer): void {
    // On the way out, Storm's libraries report the end of their input as an error.
    if (this.process.killed || this.#state === "closing") return;
    try {
      this.#reader.push(chunk, (each) => this.#onFrame(each));
    } catch (error) {
      if (!(error instanceof ProtocolError)) throw error;
      this.process.kill("protocol", error.message);
    }
  }

  #onFrame(received: Frame): void {
    const { command, msg, level, name, params, pid } = received.fields;
    if (command === "log") {
      this.#messages.line((typeof level === "number" && LEVELS[level]) || "info", textOf(msg));
    } else if (command === "metrics") {
      this.#messages.line("debug", `metric ${textOf(name)}: ${textOf(params)}`);
    } else if (command === "error") {
      this.#messages.line("error", textOf(msg));
      this.process.stderr.remember(Buffer.from(`${textOf(msg)}\n`));
      if (this.#state !== "greeting") this.onCommand(command, received);
    } else if (this.#state === "greeting") {
      if (pid === undefined) throw new ProtocolError(`sent ${excerpt(received.text)} instead of its pid`);
      this.#state = "starting";
      this.onGreeting();
    } else if (typeof command === "string") {
      this.onCommand(command, received);
    } else {
      throw new ProtocolError(`wrote a frame with no command: ${excerpt(received.text.trimEnd())}`);
    }
  }
}
