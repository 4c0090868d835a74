import { findHeader } from "../../amqp/content.ts";
import type { Method } from "../../amqp/methods.ts";
import { decodeTable, encodeTable, type Field, findField, stringField, stringOf } from "../../amqp/tables.ts";
import type { Node } from "../upstream/node.ts";

/** Both the argument of `basic.consume` and the header of each delivery. */
const OFFSET = "x-stream-offset";

function longField(type: "l" | "T", number: bigint): Field {
  const value = Buffer.alloc(8);
  value.writeBigInt64BE(number);
  return { type, value };
}

export function namesOffset(method: Method<"basic.consume">): boolean {
  return findField(method.arguments, OFFSET) !== undefined;
}

export function offsetOf(bytes: Buffer, start: number): bigint | undefined {
  const field = findHeader(bytes, start, OFFSET);
  return field?.type === "l" ? field.value.readBigInt64BE() : undefined;
}

/**
 * How far a consumer has read a stream. A broker does not remember that: sent again, the client's own
 * `basic.consume` would repeat all from "first", or skip what came while it waited for "next".
 */
export class StreamCursor {
  private readonly startedAtS: number;
  private node: Node | undefined;
  private next: Field | undefined;

  constructor(wallMs: number) {
    this.startedAtS = Math.floor(wallMs / 1000);
  }

  /** The client has been sent this delivery. */
  passed(node: Node, bytes: Buffer, start: number): void {
    const offset = offsetOf(bytes, start);
    this.node = node;
    if (offset !== undefined) this.next = longField("l", offset + 1n);
  }

  /** A node has accepted the consumer. */
  seated(node: Node, method: Method<"basic.consume">): void {
    if (this.node) return;
    this.node = node;
    const asked = findField(method.arguments, OFFSET);
    if (!asked || ["next", "last"].includes(stringOf(asked)))
      this.next = longField("T", BigInt(this.startedAtS));
  }

  /** The method that goes on from there. On another node the stream has begun again. */
  resume(node: Node, method: Method<"basic.consume">): Method<"basic.consume"> {
    const from = this.node && this.node !== node ? stringField("first") : this.next;
    return from
      ? { ...method, arguments: encodeTable(decodeTable(method.arguments).set(OFFSET, from)) }
      : method;
  }
}
