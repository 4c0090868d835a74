import { keep } from "../../amqp/frames.ts";
import type { Chunk } from "../budget.ts";
import { COMMAND_OVERHEAD_BYTES } from "../limits.ts";
import type { Node } from "./node.ts";

/** A whole publish, kept as the bytes it came in until a node has confirmed it. */
export class Publish {
  bytes: Buffer;
  start: number;
  end: number;
  readonly costBytes: number;
  /** Its place among the channel's publishes. */
  ordinal = 0;
  /** The client's number for it, or 0 outside confirm mode. */
  sequence = 0;
  /** For a direct reply: the id of the only node that can take it. */
  replyNodeId: string | undefined;
  /** It asks for a direct reply, and its channel had the consumer for that when it was published. */
  isRequest = false;
  /** Its stamp's number, once it has been sent with one. */
  serial = 0;
  sendings = 0;
  /** Free to go anywhere, it waits for a link to this node. */
  awaited: Node | undefined;
  private chunk: Chunk | undefined;

  constructor(bytes: Buffer, start: number, end: number, chunk: Chunk) {
    this.chunk = chunk;
    chunk.pin(end - start);
    this.bytes = bytes;
    this.start = start;
    this.end = end;
    this.costBytes = end - start + COMMAND_OVERHEAD_BYTES;
  }

  /** It is done with, or lies elsewhere now, and no longer keeps its read buffer alive. */
  unpin(): void {
    this.chunk?.unpin(this.costBytes - COMMAND_OVERHEAD_BYTES);
    this.chunk = undefined;
  }

  /** Moves it to a buffer of its own. */
  detach(): void {
    this.unpin();
    this.bytes = keep(this.bytes, this.start, this.end);
    this.start = 0;
    this.end = this.bytes.length;
  }
}
