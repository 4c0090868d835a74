import type { Writable } from "node:stream";
import { type Logger, pino } from "pino";
import { MiB } from "./units.ts";

const DRAIN_TIMEOUT_MS = 500;

export const LOG_LEVELS = ["trace", "debug", "info", "warn", "error", "silent"] as const;
export type LogLevel = (typeof LOG_LEVELS)[number];

const MAX_BACKLOG_BYTES = MiB;

/** A logger that drops lines sooner than wait for its reader. */
export interface Log extends Logger {
  droppedLines(): number;
  /** Writes a line of a child process's log. */
  relay(line: string): void;
  /** Gives the reader a last chance before `process.exit`, which a stalled reader makes necessary. */
  drain(timeoutMs?: number): Promise<void>;
}

export interface LogOptions {
  readonly level?: LogLevel;
  /** On every line. */
  readonly fields?: Readonly<Record<string, unknown>>;
  /** Standard output by default. No child process may inherit it: that makes writes block again. */
  readonly stream?: Writable;
  /** Turns a line of JSON into what is written. */
  readonly format?: (line: string) => string;
}

export function createLog({ level = "info", fields, stream = process.stdout, format }: LogOptions = {}): Log {
  let dropped = 0;
  let unreported = 0;

  const drop = (): void => {
    dropped++;
    unreported++;
  };
  const write = (line: string): void => {
    if (stream.writableLength > MAX_BACKLOG_BYTES) return drop();
    stream.write(format ? format(line) : line, (error) => error && drop());
  };
  const logger = pino(
    {
      level,
      base: fields ?? null,
      timestamp: pino.stdTimeFunctions.isoTime,
      formatters: { level: (label) => ({ level: label }) },
    },
    { write },
  );

  // Node writes to a terminal synchronously, so Ctrl-S or a hung SSH session would stop the process.
  (stream as { _handle?: { setBlocking?(blocking: boolean): void } })._handle?.setBlocking?.(false);
  // Each failed write is counted by its own callback.
  stream.on("error", () => {});
  stream.on("drain", () => {
    const lines = unreported;
    unreported = 0;
    if (lines > 0) logger.warn({ lines }, "log lines were dropped while the log's reader was stalled");
  });

  return Object.assign(logger, {
    droppedLines: () => dropped,
    relay: write,
    drain: (timeoutMs = DRAIN_TIMEOUT_MS) =>
      new Promise<void>((resolve) => {
        const timer = setTimeout(resolve, timeoutMs);
        stream.write("", () => {
          clearTimeout(timer);
          resolve();
        });
      }),
  });
}
