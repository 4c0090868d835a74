/** Byte streams and requests between processes, over paths that can be cut or slow. */

import type { Peer, Transport } from "../../src/core/host.ts";
import type { Process, Timeline } from "./timeline.ts";

/** The way from one proxy's machine to one port of a node. */
export class Path {
  state: "open" | "silent" | "reset" = "open";
  /** Added to every answer. */
  lateMs = 0;
  /** While there is one, what is begun passes through it first, and what is open goes on. */
  detour: Path | undefined;
  readonly streams = new Set<{ reset(): void }>();
  private held: (() => void)[] = [];

  constructor(readonly timeline: Timeline) {}

  /** What a silent cut holds up arrives when it heals, as TCP would send it again. */
  pass(arrive: () => void) {
    if (this.state === "silent") this.held.push(arrive);
    else arrive();
  }

  set(state: Path["state"]) {
    this.state = state;
    if (state === "reset") for (const stream of this.streams) stream.reset();
    if (state !== "silent") for (const arrive of this.held.splice(0)) arrive();
  }
}

/** One direction of a connection. */
export class Lane {
  private lastAtMs = 0;

  constructor(
    private readonly path: Path,
    private readonly to: Process,
    private readonly isAnswer: boolean,
    private readonly detour?: Path,
  ) {}

  send(arrive: () => void) {
    const { timeline, lateMs } = this.path;
    const delayMs = 0.2 + timeline.random.next() * (timeline.random.chance(0.02) ? 30 : 1);
    this.lastAtMs = Math.max(this.lastAtMs + 1e-6, timeline.nowMs + delayMs + (this.isAnswer ? lateMs : 0));
    const sentAtMs = timeline.nowMs;
    const pass = () =>
      this.path.pass(() =>
        this.to.run(() => {
          timeline.sentAtMs = sentAtMs;
          arrive();
        }),
      );
    timeline.after(this.lastAtMs - sentAtMs, this.detour ? () => this.detour!.pass(pass) : pass);
  }
}

class End implements Transport {
  peer!: Peer;
  other!: End;
  closed = false;
  /** It was reset, so what it had sent and has not arrived never will. */
  private discards = false;
  private unread: (() => void)[] | undefined;

  constructor(
    private readonly lane: Lane,
    private readonly resets: boolean,
    private readonly ended: () => void,
  ) {}

  write(bytes: Buffer) {
    if (this.closed) return;
    const copy = Buffer.from(bytes);
    this.lane.send(() => this.discards || this.other.read(() => this.other.peer.receive(copy)));
  }

  private read(work: () => void) {
    if (this.unread) this.unread.push(work);
    else if (!this.closed) work();
  }

  backlogBytes() {
    return 0;
  }

  pause() {
    this.unread ??= [];
  }

  resume() {
    const unread = this.unread ?? [];
    this.unread = undefined;
    for (const work of unread) queueMicrotask(() => this.read(work));
  }

  end() {
    if (this.closed) return;
    this.closed = true;
    this.ended();
    this.lane.send(() => this.other.hangUp("it closed the connection"));
  }

  destroy() {
    if (!this.closed) this.discards = this.resets;
    this.end();
  }

  hangUp(cause: string) {
    this.read(() => {
      this.closed = true;
      this.ended();
      this.peer.closed(cause);
    });
  }
}

export interface Server {
  /** Undefined if nothing listens. */
  readonly process: Process | undefined;
  accept(transport: Transport): Peer;
}

/** `resets`: the caller's `destroy` discards what has not arrived, as that of a link does. */
export function connect(path: Path, from: Process, peer: Peer, server: Server, resets: boolean): Transport {
  const { process } = server;
  const stream = {
    reset() {
      path.streams.delete(stream);
      path.timeline.after(0.5, () => near.hangUp("read ECONNRESET"), from);
      if (far.peer) path.timeline.after(0.5, () => far.hangUp("reset"), process);
    },
  };
  const near = new End(new Lane(path, process ?? from, false, path.detour), resets, () =>
    path.streams.delete(stream),
  );
  const far = new End(new Lane(path, from, true), false, () => {});
  Object.assign(near, { peer, other: far });
  far.other = near;
  if (process && path.state !== "reset") {
    far.peer = server.accept(far);
    path.streams.add(stream);
  } else {
    far.closed = true;
    path.timeline.after(0.5, () => path.pass(() => from.run(() => near.hangUp("connect ECONNREFUSED"))));
  }
  return near;
}
