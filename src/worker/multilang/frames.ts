/** Multilang's framing: JSON, then a line that says `end`. */

import { isUtf8 } from "node:buffer";
import { KiB } from "../../support/units.ts";
import { formatSize } from "../failure.ts";

const NEWLINE = 0x0a;
const OPEN_BRACE = 0x7b;
/** White space, and the bytes of a byte order mark. */
const BETWEEN_FRAMES = new Set([0x20, 0x09, 0x0d, NEWLINE, 0xef, 0xbb, 0xbf]);
const USUAL_BUFFER_BYTES = 128 * KiB;
const EXCERPT_CHARACTERS = 200;

/** Its message continues "the handler ...". After one, nothing more that the process says is believed. */
export class ProtocolError extends Error {
  override readonly name: string = "ProtocolError";
}

export interface Frame {
  readonly fields: Readonly<Record<string, unknown>>;
  /** The JSON as it was written. */
  readonly text: string;
}

export function frame(json: string): string {
  return `${json}\nend\n`;
}

/** Any value of a frame, for a person to read. */
export function textOf(value: unknown): string {
  try {
    return typeof value === "string" ? value : (JSON.stringify(value) ?? "");
  } catch {
    return "(nested too deeply to show)";
  }
}

export function excerpt(value: unknown): string {
  const text = textOf(value);
  return JSON.stringify(text.length > EXCERPT_CHARACTERS ? `${text.slice(0, EXCERPT_CHARACTERS)}...` : text);
}

export class FrameReader {
  readonly #maxFrameBytes: number;
  /** Starts with the unfinished frame. */
  #buffer = Buffer.allocUnsafe(USUAL_BUFFER_BYTES);
  #length = 0;
  #lineStart = 0;

  constructor(maxFrameBytes: number) {
    this.#maxFrameBytes = maxFrameBytes;
  }

  get midFrame(): boolean {
    return this.#length > 0;
  }

  /** Frames that come before a fault are delivered before it is thrown. */
  push(chunk: Buffer, onFrame: (frame: Frame) => void): void {
    let searchFrom = this.#length;
    const bytes = this.#append(chunk);
    let frameStart = 0;
    let lineStart = this.#lineStart;
    for (;;) {
      if (lineStart === frameStart) {
        while (BETWEEN_FRAMES.has(bytes[frameStart] ?? 0)) frameStart++;
        if (frameStart < bytes.length && bytes[frameStart] !== OPEN_BRACE) throw junk(bytes, frameStart);
        lineStart = frameStart;
      }
      const newline = bytes.indexOf(NEWLINE, Math.max(searchFrom, lineStart));
      if (newline < 0) break;
      if (isEndLine(bytes, lineStart, newline)) {
        this.#checkSize(newline - frameStart);
        onFrame(parse(bytes.subarray(frameStart, lineStart)));
        frameStart = newline + 1;
      }
      searchFrom = lineStart = newline + 1;
    }
    this.#checkSize(bytes.length - frameStart);
    this.#length = bytes.length - frameStart;
    this.#lineStart = lineStart - frameStart;
    if (frameStart === 0) return;
    if (this.#buffer.length > USUAL_BUFFER_BYTES && this.#length <= USUAL_BUFFER_BYTES) {
      this.#buffer = Buffer.allocUnsafe(USUAL_BUFFER_BYTES);
    }
    bytes.copy(this.#buffer, 0, frameStart);
  }

  #append(chunk: Buffer): Buffer {
    const length = this.#length + chunk.length;
    if (length > this.#buffer.length) {
      const larger = Buffer.allocUnsafe(2 * length);
      this.#buffer.copy(larger, 0, 0, this.#length);
      this.#buffer = larger;
    }
    chunk.copy(this.#buffer, this.#length);
    return this.#buffer.subarray(0, length);
  }

  #checkSize(sizeBytes: number): void {
    if (sizeBytes <= this.#maxFrameBytes) return;
    throw new ProtocolError(`wrote a frame longer than --max-output ${formatSize(this.#maxFrameBytes)}`);
  }
}

function isEndLine(bytes: Buffer, start: number, end: number): boolean {
  return end - start <= 4 && /^end\r?$/.test(bytes.toString("latin1", start, end));
}

function junk(bytes: Buffer, start: number): ProtocolError {
  const [line] = bytes.toString("utf8", start, start + 4 * EXCERPT_CHARACTERS).split("\n", 1);
  return new ProtocolError(`printed ${excerpt(line)} on stdout, which is for the protocol alone; use stderr`);
}

function parse(bytes: Buffer): Frame {
  const text = bytes.toString();
  if (!isUtf8(bytes)) throw new ProtocolError(`wrote a frame that is not UTF-8: ${excerpt(text)}`);
  try {
    return { fields: JSON.parse(text) as Frame["fields"], text };
  } catch {
    const hint = /\b(NaN|Infinity)\b/.test(text) ? " (JSON has no NaN or Infinity)" : "";
    throw new ProtocolError(`wrote a frame that is not JSON${hint}: ${excerpt(text.trimEnd())}`);
  }
}
