import type { Logger } from "pino";
import type { Message, SendOptions } from "../sdk/base/types.ts";
import type { WorkerCounts } from "./counts.ts";
import type { Supervisor } from "./supervisor.ts";

/** What every protocol works with. */
export interface Context {
  readonly queue: string;
  readonly concurrency: number;
  readonly timeoutMs: number;
  /** Of a published standard output, or of one multilang frame or tuple. */
  readonly maxOutputBytes: number;
  readonly supervisor: Supervisor;
  /** Resolves once a queue holds the message. */
  readonly send: (queue: string, body: Buffer, options: SendOptions) => Promise<void>;
  readonly counts: WorkerCounts;
  readonly log: Logger;
}

/** One way of running handlers. */
export interface Runner {
  /** Whether it could work on a message now. */
  readonly ready: boolean;
  /** Rejects if the handler does not work at all. No message is taken before it resolves. */
  start(): Promise<void>;
  /** Starts nothing new. */
  drain(): void;
  /** Lets its processes exit. It follows `drain`. */
  close(): Promise<void>;
}

export interface MessageRunner extends Runner {
  /** How many messages it takes at once. */
  readonly capacity: number;
  /** Rejects with a `HandlerFailure`. It keeps its own deadline, and resolves to the reply, if it has one. */
  handle(message: Message): Promise<unknown>;
}
