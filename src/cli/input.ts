/** Standard input, as people save it. */

import { messageOf, UserError } from "../support/errors.ts";
import { encodingOf } from "../support/text.ts";
import { MiB } from "../support/units.ts";
import { SpanningJson } from "./spanning-json.ts";

/** RabbitMQ 3's own default limit. */
const MAX_BODY_BYTES = 128 * MiB;
const NEWLINE = 0x0a;
const ADVICE = "convert it with iconv -t UTF-8, or send its bytes as they are with --whole";

const UTF8 = new TextDecoder("utf-8", { fatal: true });

/** Each call drops a byte order mark, so files that were joined with `cat` read well too. */
export function textOf(bytes: Buffer): string {
  // UTF-16 with no mark would pass for UTF-8, and be cut in the middle of its characters.
  if (bytes[0] === 0 || bytes[1] === 0) throw new UserError(`it is not UTF-8 text; ${ADVICE}`);
  return decode(() => UTF8.decode(bytes), "UTF-8");
}

/** Converts UTF-16, and lets anything else pass. */
export async function* utf8(input: AsyncIterable<Buffer>): AsyncGenerator<Buffer> {
  let start: Buffer | undefined = Buffer.alloc(0);
  let decoder: InstanceType<typeof TextDecoder> | undefined;
  for await (let chunk of input) {
    if (start) {
      chunk = start = Buffer.concat([start, chunk]);
      if (start.length < 2) continue;
      if (encodingOf(start) !== "utf-8") decoder = new TextDecoder(encodingOf(start), { fatal: true });
      start = undefined;
    }
    yield decoder ? Buffer.from(decode(() => decoder!.decode(chunk, { stream: true }), "UTF-16")) : chunk;
  }
  yield start ?? Buffer.from(decode(() => decoder?.decode() ?? "", "UTF-16"));
}

function decode(read: () => string, encoding: string): string {
  try {
    return read();
  } catch {
    throw new UserError(`it is not ${encoding} text; ${ADVICE}`);
  }
}

export interface Entry {
  readonly text: string;
  /** Where it starts, from 1. */
  readonly line: number;
}

/** A fault in the input, which names its line. */
export class LineError extends UserError {
  readonly line: number;

  constructor(line: number, cause: unknown) {
    super(messageOf(cause));
    this.line = line;
  }
}

/**
 * Each line that is not blank. Unless it `isLiteral`, a JSON object or array that spans lines is one entry, and a
 * lone carriage return ends a line too.
 */
export async function* entries(input: AsyncIterable<Buffer>, isLiteral: boolean): AsyncGenerator<Entry> {
  /** Where the next entry starts. */
  let line = 1;
  let json: SpanningJson | undefined;
  try {
    for await (const bytes of lines(utf8(input))) {
      const whole = textOf(bytes).replace(/\r$/, "");
      for (const text of isLiteral ? [whole] : whole.split("\r")) {
        if (json) json.add(text);
        else if (!isLiteral) json = SpanningJson.startedBy(text);
        checkSize(json?.length ?? 0);
        if (json?.isClosed === false) continue;
        if (text.trim() !== "") yield { text: json?.text() ?? text, line };
        line += json?.lines ?? 1;
        json = undefined;
      }
    }
    if (json) yield { text: json.text(), line };
  } catch (error) {
    throw new LineError(line, error);
  }
}

/** `readline` has no limit on a line's length, and replaces bytes that are not UTF-8. */
async function* lines(input: AsyncIterable<Buffer>): AsyncGenerator<Buffer> {
  let parts: Buffer[] = [];
  let sizeBytes = 0;
  for await (let chunk of input) {
    for (let end = chunk.indexOf(NEWLINE); end >= 0; end = chunk.indexOf(NEWLINE)) {
      yield Buffer.concat([...parts, chunk.subarray(0, end)]);
      parts = [];
      sizeBytes = 0;
      chunk = chunk.subarray(end + 1);
    }
    parts.push(chunk);
    checkSize((sizeBytes += chunk.length));
  }
  yield Buffer.concat(parts);
}

export async function readWhole(input: AsyncIterable<Buffer>): Promise<Buffer> {
  const parts: Buffer[] = [];
  let sizeBytes = 0;
  for await (const chunk of input) {
    parts.push(chunk);
    checkSize((sizeBytes += chunk.length));
  }
  return Buffer.concat(parts);
}

function checkSize(sizeBytes: number): void {
  if (sizeBytes > MAX_BODY_BYTES)
    throw new UserError(`a message may have at most ${MAX_BODY_BYTES / MiB} MiB`);
}
