/** The little of a Storm topology that one worker knows: its own tasks, and the queues that its streams feed. */

import { messageOf } from "../../support/errors.ts";
import { HandlerFailure } from "../failure.ts";
import type { Context } from "../runner.ts";
import { type Lineage, tupleOptions } from "./tuples.ts";

/** A handler that invents stream names must not fill the log or the memory. */
const MAX_REPORTED_STREAMS = 100;

export interface MultilangOptions {
  /** The component's name. */
  readonly name: string;
  readonly emit: readonly (readonly [stream: string, queue: string])[];
  /** Each value is JSON text. */
  readonly conf: readonly (readonly [key: string, json: string])[];
  readonly maxPending: number;
  readonly heartbeatTimeoutMs: number;
  readonly tickMs?: number | undefined;
  readonly autoAck?: boolean | undefined;
}

export interface Target {
  readonly task: number;
  readonly queue: string;
}

/** Processes are the tasks from 1, and each queue is one task after them. */
export class Topology {
  readonly context: Context;
  readonly options: MultilangOptions;
  readonly #queues: readonly Target[];
  readonly #streams = new Map<string, Target[]>();
  readonly #reported = new Set<string>();

  constructor(context: Context, options: MultilangOptions) {
    this.context = context;
    this.options = options;
    const queues = new Set(options.emit.map(([, queue]) => queue));
    this.#queues = [...queues].map((queue, index) => ({ task: context.concurrency + index + 1, queue }));
    for (const [stream] of options.emit) {
      const fed = ({ queue }: Target): boolean => options.emit.some(([s, q]) => s === stream && q === queue);
      this.#streams.set(stream, this.#queues.filter(fed));
    }
  }

  /** It has no `source->stream->fields`, which pystorm holds against every tuple's length. */
  handshake(task: number, pidDir: string): string {
    const { name, conf, tickMs } = this.options;
    const settings = new Map([
      ["topology.name", '"warren"'],
      ["topology.message.timeout.secs", String(Math.ceil(this.context.timeoutMs / 1000))],
      ...(tickMs ? [["topology.tick.tuple.freq.secs", String(tickMs / 1000)] as const] : []),
      ...conf,
    ]);
    const context = {
      taskid: task,
      componentid: name,
      "task->component": Object.fromEntries([
        ...Array.from({ length: this.context.concurrency }, (_, index) => [index + 1, name] as const),
        ...this.#queues.map((target) => [target.task, target.queue] as const),
      ]),
      streams: [...this.#streams.keys()],
      "stream->target->grouping": Object.fromEntries(
        [...this.#streams].map(([stream, targets]) => [
          stream,
          Object.fromEntries(targets.map(({ queue }) => [queue, { type: "SHUFFLE" }])),
        ]),
      ),
    };
    const members = [...settings].map(([key, json]) => `${JSON.stringify(key)}:${json}`).join(",");
    return `{"conf":{${members}},"context":${JSON.stringify(context)},"pidDir":${JSON.stringify(pidDir)}}`;
  }

  /** A direct emit goes to the one queue it names. A task of some other topology names none. */
  targets(stream: string, directTask: unknown): readonly Target[] {
    const targets = this.#streams.get(stream) ?? [];
    const direct = targets.find(({ task }) => task === directTask);
    if (targets.length === 0) this.#reportUnrouted(stream);
    return direct ? [direct] : targets;
  }

  /** Resolves, to the failure if there is one, once the broker has answered for every target. */
  async publish(
    task: number,
    stream: string,
    body: Buffer,
    targets: readonly Target[],
    lineage: Lineage,
  ): Promise<HandlerFailure | undefined> {
    const { counts } = this.context;
    const options = tupleOptions(this.options.name, task, stream, lineage);
    let failure: HandlerFailure | undefined;
    const send = async ({ queue }: Target): Promise<void> => {
      try {
        await this.context.send(queue, body, options);
        counts.emits.confirmed++;
      } catch (error) {
        counts.emits.failed++;
        failure = new HandlerFailure("publish", `an emit did not reach ${queue}: ${messageOf(error)}`);
      }
    };
    await Promise.all(targets.map(send));
    return failure;
  }

  #reportUnrouted(stream: string): void {
    this.context.counts.emits.unrouted++;
    if (this.#reported.has(stream) || this.#reported.size >= MAX_REPORTED_STREAMS) return;
    this.#reported.add(stream);
    this.context.log.warn(
      { stream },
      "emits on this stream go nowhere; --emit STREAM=QUEUE would publish them",
    );
  }
}
