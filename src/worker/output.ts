/** Turns whatever a handler prints into a bounded number of bounded log lines, and keeps the end of it. */

import type { Level, Logger } from "pino";
import { MAX_LOG_LINE_BYTES, MAX_LOG_LINES_PER_SECOND, STDERR_TAIL_BYTES } from "./limits.ts";

const NEWLINE = 0x0a;
const EMPTY = Buffer.alloc(0);

export class OutputLog {
  readonly #log: Logger;
  readonly #fields: Readonly<Record<string, unknown>>;
  #line: Buffer = EMPTY;
  /** The rest of the current line is not logged. */
  #skipping = false;
  #tail: Buffer = EMPTY;
  #windowEndMs = 0;
  #linesLeft = 0;
  #skippedBytes = 0;

  constructor(log: Logger, fields: Readonly<Record<string, unknown>>) {
    this.#log = log;
    this.#fields = fields;
  }

  get tail(): string {
    // The cut may have fallen inside a character.
    return this.#tail.toString().replace(/^\uFFFD+/, "");
  }

  /** Adds to the tail without logging. */
  remember(bytes: Buffer): void {
    const joined = Buffer.concat([this.#tail, bytes.subarray(-STDERR_TAIL_BYTES)]);
    this.#tail = joined.subarray(-STDERR_TAIL_BYTES);
  }

  write(chunk: Buffer): void {
    this.remember(chunk);
    this.#renewAllowance();
    let start = 0;
    while (start < chunk.length && this.#linesLeft > 0) {
      const newline = chunk.indexOf(NEWLINE, start);
      this.#append(chunk.subarray(start, newline < 0 ? chunk.length : newline));
      if (newline < 0) return;
      if (!this.#skipping) this.#flush();
      this.#skipping = false;
      start = newline + 1;
    }
    if (start === chunk.length) return;
    this.#skippedBytes += chunk.length - start;
    this.#skipping = chunk.at(-1) !== NEWLINE;
  }

  /** Logs a message that came whole, within the same limits. */
  line(level: Level, text: string): void {
    if (!this.#log.isLevelEnabled(level)) return;
    this.#renewAllowance();
    if (this.#linesLeft-- <= 0) this.#skippedBytes += text.length;
    else if (text.length <= MAX_LOG_LINE_BYTES) this.#log[level](this.#fields, text);
    else this.#log[level]({ ...this.#fields, truncated: true }, text.slice(0, MAX_LOG_LINE_BYTES));
  }

  end(): void {
    this.#flush();
    this.#reportSkipped();
  }

  #renewAllowance(): void {
    if (performance.now() < this.#windowEndMs) return;
    this.#reportSkipped();
    this.#windowEndMs = performance.now() + 1000;
    this.#linesLeft = MAX_LOG_LINES_PER_SECOND;
  }

  #append(part: Buffer): void {
    const kept = this.#skipping ? EMPTY : part.subarray(0, MAX_LOG_LINE_BYTES - this.#line.length);
    if (kept.length > 0) this.#line = Buffer.concat([this.#line, kept]);
    this.#skippedBytes += part.length - kept.length;
    if (kept.length === part.length || this.#skipping) return;
    this.#flush({ truncated: true });
    this.#skipping = true;
  }

  #flush(extra?: object): void {
    const text = this.#line.toString().trimEnd();
    this.#line = EMPTY;
    this.#linesLeft--;
    if (text !== "") this.#log.info({ ...this.#fields, ...extra }, text);
  }

  #reportSkipped(): void {
    const skippedBytes = this.#skippedBytes;
    this.#skippedBytes = 0;
    if (skippedBytes > 0) this.#log.warn({ ...this.#fields, skippedBytes }, "too much output to log it all");
  }
}
