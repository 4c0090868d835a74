/** Virtual time, and the processes that live in it. */

import type { Clock } from "../../src/fleet/host.ts";
import { Random } from "../support/random.ts";

interface Event {
  atMs: number;
  order: number;
  run: (() => void) | undefined;
  owner: Process | undefined;
}

/** Something that can be stalled or killed. What falls due while it is stalled runs afterwards, in order. */
export class Process {
  dead = false;
  stalled = false;
  private owed: (() => void)[] = [];
  readonly clock: Clock;

  constructor(
    readonly timeline: Timeline,
    skewMs = 0,
  ) {
    this.clock = {
      nowMs: () => timeline.nowMs,
      wallMs: () => Math.floor(1.8e12 + timeline.nowMs + skewMs),
      after: (delayMs, run) => timeline.after(delayMs, run, this),
    };
  }

  run(work: () => void) {
    if (this.stalled || this.owed.length > 0) this.owed.push(work);
    else if (!this.dead) work();
  }

  resume() {
    this.stalled = false;
    // One at a time, so that promises settle in between, as they do in an event loop.
    const next = () => {
      if (this.stalled || this.dead) return;
      this.owed.shift()?.();
      if (this.owed.length > 0) this.timeline.after(0, next);
    };
    this.timeline.after(0, next);
  }
}

export class Timeline {
  nowMs = 0;
  readonly random: Random;
  /** When what is arriving now was sent. */
  sentAtMs = 0;
  /** The exceptions to a promise that this run has needed. */
  readonly excuses = new Set<string>();
  readonly transcript: string[] = [];
  /** The first broken check. It is kept here because the proxy catches whatever is thrown through it. */
  violation: string | undefined;
  private readonly heap: Event[] = [];
  private order = 0;

  constructor(
    seed: number,
    readonly recording: boolean,
  ) {
    this.random = new Random(seed);
  }

  note(text: string) {
    if (this.recording) this.transcript.push(`${this.nowMs.toFixed(1).padStart(9)} ms  ${text}`);
  }

  check(condition: unknown, violation: string) {
    if (condition || this.violation) return;
    this.violation = violation;
    this.note(`VIOLATION: ${violation}`);
  }

  excuse(cause: string) {
    if (!this.excuses.has(cause)) this.note(`EXCUSED: ${cause}`);
    this.excuses.add(cause);
    return true;
  }

  after(delayMs: number, run: () => void, owner?: Process) {
    const event: Event = { atMs: this.nowMs + Math.max(0, delayMs), order: this.order++, run, owner };
    const { heap } = this;
    let at = heap.length;
    for (; at > 0 && isBefore(event, heap[(at - 1) >> 1]); at = (at - 1) >> 1) heap[at] = heap[(at - 1) >> 1];
    heap[at] = event;
    return () => void (event.run = undefined);
  }

  sleep(delayMs: number) {
    return new Promise<void>((resolve) => this.after(delayMs, resolve));
  }

  /** Resolves to whether the condition came to hold in time. */
  async until(condition: () => unknown, withinMs: number) {
    for (const endMs = this.nowMs + withinMs; !condition(); await this.sleep(100))
      if (this.nowMs >= endMs) return false;
    return true;
  }

  /** Runs events until the story ends or a check breaks. */
  async play(story: Promise<unknown>) {
    let over = false;
    story.then(
      () => (over = true),
      (error) => this.check(false, error.stack),
    );
    await Promise.resolve();
    while (!over && !this.violation) {
      const event = this.next();
      if (!event.run) continue;
      this.nowMs = event.atMs;
      if (event.owner) event.owner.run(() => event.run?.());
      else event.run();
      // A tick that a microtask asks for comes once no microtask is left.
      await new Promise((resolve) => process.nextTick(resolve));
    }
  }

  private next() {
    const { heap } = this;
    const [first, last] = [heap[0], heap.pop()!];
    let at = 0;
    for (let child = 1; child < heap.length; at = child, child = 2 * at + 1) {
      if (child + 1 < heap.length && isBefore(heap[child + 1], heap[child])) child++;
      if (!isBefore(heap[child], last)) break;
      heap[at] = heap[child];
    }
    if (heap.length > 0) heap[at] = last;
    return first;
  }
}

function isBefore(a: Event, b: Event) {
  return a.atMs < b.atMs || (a.atMs === b.atMs && a.order < b.order);
}
