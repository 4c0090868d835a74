/**
 * The descriptors that handlers get. Node's own "pipes" are sockets, which `/dev/stdin` and `/dev/stderr`
 * cannot open, so these are files and named pipes in a private temporary folder.
 */

import { execFileSync } from "node:child_process";
import fs from "node:fs";
import { Socket } from "node:net";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { codeOf } from "../support/errors.ts";
import type { Identity } from "./identity.ts";
import { OutputPipe } from "./output-pipe.ts";

const { O_RDONLY, O_WRONLY, O_NONBLOCK } = fs.constants;
const PIPES_PER_BATCH = 8;
const FILES_PER_HANDLER = 2;

interface Pipe<End> {
  /** For the child. The caller closes it after the spawn. */
  readonly fd: number;
  readonly end: End;
}

export class Scratch {
  readonly #owner: Identity | undefined;
  #folder = createFolder();
  #idlePipes: string[] = [];
  readonly #spareFiles: number[] = [];
  #names = 0;

  constructor(owner: Identity | undefined) {
    this.#owner = owner;
  }

  get folder(): string {
    return this.#folder;
  }

  /** An open file with no name. Unlike a pipe, it does not mind how much of it is read, or when. */
  file(content: Buffer): number {
    const fd = this.#spareFiles.pop() ?? this.#newFile();
    try {
      if (this.#owner) fs.fchownSync(fd, this.#owner.uid, this.#owner.gid);
      for (let at = 0; at < content.length;) at += fs.writeSync(fd, content, at, content.length - at, at);
      return fd;
    } catch (error) {
      fs.closeSync(fd);
      throw error;
    }
  }

  /** Makes the next handler's files while this one runs. */
  prepareFiles(): void {
    try {
      while (this.#spareFiles.length < FILES_PER_HANDLER) this.#spareFiles.push(this.#newFile());
    } catch {
      // `file` meets the same fault, where it can be reported.
    }
  }

  /** A pipe from the child. A chunk is valid only during the call. */
  output(onChunk: (chunk: Buffer) => void): Pipe<OutputPipe> {
    const { path, reader, writer } = this.#mending(() => this.#openPipe());
    // The end of the stream proves that no stray still holds the pipe, to write into a later message's output.
    const release = (reachedEnd: boolean): unknown =>
      reachedEnd ? this.#idlePipes.push(path) : this.remove(path);
    return { fd: writer, end: new OutputPipe(reader, onChunk, release) };
  }

  /** A pipe to the child. */
  input(): Pipe<Socket> {
    const { path, reader, writer } = this.#mending(() => this.#openPipe());
    try {
      // The first reader had to be non-blocking, which the child would not expect.
      const fd = fs.openSync(path, O_RDONLY);
      return { fd, end: new Socket({ fd: writer, readable: false }).on("error", () => {}) };
    } catch (error) {
      fs.closeSync(writer);
      throw error;
    } finally {
      fs.closeSync(reader);
      this.remove(path);
    }
  }

  /** A new folder that the handler may write to. */
  subfolder(): string {
    return this.#mending(() => {
      const path = this.#newPath();
      fs.mkdirSync(path, 0o700);
      this.#give(path);
      return path;
    });
  }

  remove(path: string): void {
    try {
      fs.rmSync(path, { recursive: true, force: true });
    } catch {
      // A handler left something there that this user cannot remove.
    }
  }

  #newFile(): number {
    return this.#mending(() => {
      const path = this.#newPath();
      const fd = fs.openSync(path, "wx+", 0o600);
      fs.unlinkSync(path);
      return fd;
    });
  }

  #openPipe(): { path: string; reader: number; writer: number } {
    const path = this.#idlePipes.pop() ?? this.#makePipes();
    const reader = fs.openSync(path, O_RDONLY | O_NONBLOCK);
    try {
      return { path, reader, writer: fs.openSync(path, O_WRONLY) };
    } catch (error) {
      fs.closeSync(reader);
      throw error;
    }
  }

  #makePipes(): string {
    fs.accessSync(this.#folder);
    const first = this.#newPath();
    const rest = Array.from({ length: PIPES_PER_BATCH - 1 }, () => this.#newPath());
    execFileSync("/bin/sh", ["-c", 'command -p mkfifo -m 600 "$@"', "sh", first, ...rest], {
      stdio: "pipe",
      timeout: 10_000,
    });
    for (const path of [first, ...rest]) this.#give(path);
    this.#idlePipes.push(...rest);
    return first;
  }

  /** Systems clear old files out of the temporary folder, also under a running worker. */
  #mending<T>(create: () => T): T {
    try {
      return create();
    } catch (error) {
      if (codeOf(error) !== "ENOENT") throw error;
      this.#idlePipes = [];
      if (!fs.existsSync(this.#folder)) this.#folder = createFolder();
      return create();
    }
  }

  #give(path: string): void {
    if (this.#owner) fs.chownSync(path, this.#owner.uid, this.#owner.gid);
  }

  #newPath(): string {
    return join(this.#folder, String(++this.#names));
  }
}

function createFolder(): string {
  const folder = fs.mkdtempSync(join(tmpdir(), "warren-worker-"));
  // A handler that runs as another user must pass through, to reach its own subfolder.
  fs.chmodSync(folder, 0o711);
  return folder;
}
