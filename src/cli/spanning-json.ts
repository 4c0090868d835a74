/** A JSON object or array that is written over several lines. No string in one can hold a line's end. */

import { messageOf, UserError } from "../support/errors.ts";

/** Text such as "[warning" does not. */
const OPENS = /^\s*(?:\{|\[\s*(?:$|[[{"\d/-]|true|false|null))/;

export class SpanningJson {
  length = 0;
  readonly #lines: string[] = [];
  #depth = 0;
  /** The last character that is not white space. */
  #last = "";

  /** Nothing, unless the line opens an object or array and leaves it open. */
  static startedBy(line: string): SpanningJson | undefined {
    if (!OPENS.test(line)) return undefined;
    const json = new SpanningJson();
    json.add(line);
    return json.isClosed ? undefined : json;
  }

  get isClosed(): boolean {
    return this.#depth === 0;
  }

  get lines(): number {
    return this.#lines.length;
  }

  add(line: string): void {
    // A value after a value. So one cut line of a stream is refused soon, and does not swallow the rest.
    const lacksComma = /[^[{,:]/.test(this.#last) && /^\s*[^\s\]},:]/.test(line);
    this.#lines.push(line);
    if (lacksComma) this.text();
    this.length += line.length + 1;
    this.#last = line.trimEnd().at(-1) ?? this.#last;
    for (let at = 0; at < line.length; at++) {
      const character = line[at];
      if (character === '"') {
        for (at++; at < line.length && line[at] !== '"'; at++) if (line[at] === "\\") at++;
      } else if (character === "{" || character === "[") this.#depth++;
      else if ((character === "}" || character === "]") && --this.#depth === 0) return;
    }
  }

  /** As it was written. Throws if it is not JSON. */
  text(): string {
    const text = this.#lines.join("\n");
    try {
      JSON.parse(text);
      return text;
    } catch (error) {
      const advice = "--lines sends each line as it is, and --whole all as one message";
      throw new UserError(`the body is not JSON: ${messageOf(error)}; ${advice}`);
    }
  }
}
