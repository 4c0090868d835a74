/**
 * Short strings are held as one character per byte, so that a name that is not valid UTF-8 still
 * goes out as it came in. These convert at the edges: logs, config and the management API.
 */

const BEYOND_ASCII = /[\u0080-\uffff]/;

export function toText(wire: string): string {
  return BEYOND_ASCII.test(wire) ? Buffer.from(wire, "latin1").toString("utf8") : wire;
}

export function fromText(text: string): string {
  return BEYOND_ASCII.test(text) ? Buffer.from(text, "utf8").toString("latin1") : text;
}

/** The beginning of a name, with room for a suffix of 55 bytes, and not cut within a character. */
export function stemOf(wire: string): string {
  return wire.length > 200 ? wire.slice(0, 200).replace(/[\u00c0-\u00ff][\u0080-\u00bf]*$/, "") : wire;
}

/** Whether `bytes` holds `wire` at `offset`. Allocates nothing. */
export function holdsAt(bytes: Buffer, offset: number, wire: string): boolean {
  for (let index = 0; index < wire.length; index++) {
    if (bytes[offset + index] !== wire.charCodeAt(index)) return false;
  }
  return true;
}

export function shortStringAt(bytes: Buffer, offset: number): string {
  return bytes.toString("latin1", offset + 1, offset + 1 + bytes[offset]!);
}
