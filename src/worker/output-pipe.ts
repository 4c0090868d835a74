import { closeSync, readSync } from "node:fs";
import { Socket, type SocketConstructorOpts } from "node:net";
import { KiB } from "../support/units.ts";

/** One buffer serves every read, so a flood of output allocates nothing. */
const readBuffer = Buffer.allocUnsafeSlow(64 * KiB);

/**
 * The worker's end of a pipe from a handler. A socket costs a quarter of a quick handler's whole run, so
 * there is none until `watch`, and one that has ended by then is read with `finish` alone.
 */
export class OutputPipe {
  closed = false;
  onClose: (() => void) | undefined;
  readonly #fd: number;
  readonly #onChunk: (chunk: Buffer) => void;
  readonly #release: (reachedEnd: boolean) => void;
  #socket: Socket | undefined;

  /** `fd` must not block. A chunk is valid only during the call. */
  constructor(fd: number, onChunk: (chunk: Buffer) => void, release: (reachedEnd: boolean) => void) {
    this.#fd = fd;
    this.#onChunk = onChunk;
    this.#release = release;
  }

  /** Reads from now on whatever comes. */
  watch(): void {
    if (this.#socket || this.closed) return;
    const callback = (sizeBytes: number): void => this.#onChunk(readBuffer.subarray(0, sizeBytes));
    const options = { fd: this.#fd, writable: false, onread: { buffer: readBuffer, callback } };
    const socket = new Socket(options as SocketConstructorOpts).on("error", () => {});
    this.#socket = socket.on("close", () => this.#close(socket.readableEnded)).resume();
  }

  /** For when the handler has ended. It closes at once if it can, and otherwise when it reaches its end. */
  finish(): void {
    if (!this.#socket && this.#readToEnd()) {
      closeSync(this.#fd);
      this.#close(true);
    }
    this.watch();
    this.hold(false);
  }

  hold(hold: boolean): void {
    if (hold) this.#socket?.pause();
    else this.#socket?.resume();
  }

  /** For after `finish`. */
  destroy(): void {
    this.#socket?.destroy();
  }

  /** Two reads at most, since a descendant may still be writing. */
  #readToEnd(): boolean {
    for (let reads = 0; reads < 2; reads++) {
      let sizeBytes: number;
      try {
        sizeBytes = readSync(this.#fd, readBuffer);
      } catch {
        return false;
      }
      if (sizeBytes === 0) return true;
      this.#onChunk(readBuffer.subarray(0, sizeBytes));
    }
    return false;
  }

  #close(reachedEnd: boolean): void {
    this.closed = true;
    this.#release(reachedEnd);
    this.onClose?.();
  }
}
