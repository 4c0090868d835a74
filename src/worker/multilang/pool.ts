/**
 * Hands messages to bolts, and decides whose fault a crash was. A bolt holds many tuples and does not say
 * which it is working on, so a message spends an attempt only for a crash that it caused alone. The others
 * go to another process, and those under suspicion go one at a time.
 */

import type { Message } from "../../sdk/base/types.ts";
import { HandlerFailure } from "../failure.ts";
import type { Ending } from "../handler-process.ts";
import { MAX_OUTAGE_MS, MAX_REMEMBERED_CULPRITS } from "../limits.ts";
import type { MessageRunner } from "../runner.ts";
import { Bolt, type Job } from "./bolt.ts";
import { Components } from "./components.ts";
import type { Topology } from "./topology.ts";
import { tupleMembers } from "./tuples.ts";

/** A crash gives each tuple in hand one point, and the oldest all of these, since most bolts work in order. */
const SUSPECT = 2;

interface Waiting extends Job {
  suspicion: number;
}

export class BoltPool implements MessageRunner {
  readonly capacity: number;
  readonly #maxTupleBytes: number;
  readonly #components: Components<Bolt<Waiting>>;
  readonly #waiting: Waiting[] = [];
  /** The ids of messages that crashed a process, so that their next attempt takes no others with it. */
  readonly #culprits = new Set<string>();
  #watchingOutage = false;

  constructor(topology: Topology) {
    this.capacity = topology.context.concurrency * topology.options.maxPending;
    this.#maxTupleBytes = topology.context.maxOutputBytes;
    this.#components = new Components(
      topology.context,
      (task) => new Bolt<Waiting>(topology, task, () => this.#dispatch()),
      (bolt, ending) => this.#onEnd(bolt, ending),
    );
  }

  get ready(): boolean {
    return this.#components.ready;
  }

  start(): Promise<void> {
    return this.#components.start();
  }

  handle(message: Message): Promise<void> {
    return new Promise((resolve, reject) => {
      const suspicion =
        message.messageId !== undefined && this.#culprits.delete(message.messageId) ? SUSPECT : 0;
      const job = {
        message,
        members: tupleMembers(message, this.#maxTupleBytes),
        suspicion,
        resolve,
        reject,
      };
      this.#waiting.push(job);
      this.#dispatch(job);
    });
  }

  drain(): void {
    this.#components.drain();
    this.#dispatch();
  }

  async close(): Promise<void> {
    await Promise.all([...this.#components.members].map((bolt) => bolt.close()));
  }

  /** A job that has only just come is spared the look at its signal, which is slow to make. */
  #dispatch(newest?: Waiting): void {
    if (this.#components.draining) return this.#giveBack("the worker is stopping");
    for (let job = this.#waiting[0]; job; job = this.#waiting[0]) {
      const exclusive = job.suspicion >= SUSPECT;
      let best: Bolt<Waiting> | undefined;
      for (const bolt of this.#components.members) {
        if (bolt.accepts(exclusive) && (!best || bolt.load < best.load)) best = bolt;
      }
      if (!best) return this.#watchOutage();
      this.#waiting.shift();
      if (job !== newest && job.message.signal.aborted)
        job.reject(blameless("the message was withdrawn while it waited"));
      else best.give(job, exclusive);
    }
  }

  #watchOutage(): void {
    if (this.#watchingOutage) return;
    this.#watchingOutage = true;
    setTimeout(() => {
      this.#watchingOutage = false;
      if (this.ready) this.#dispatch();
      else this.#giveBack("no handler process is up");
    }, MAX_OUTAGE_MS);
  }

  #giveBack(reason: string): void {
    for (const job of this.#waiting.splice(0)) job.reject(blameless(reason));
  }

  #onEnd(bolt: Bolt<Waiting>, { cause, detail }: Ending): void {
    const { jobs } = bolt;
    const [oldest] = jobs;
    if (oldest && bolt.alone && cause !== "aborted") {
      this.#remember(oldest.message.messageId);
      oldest.reject(new HandlerFailure(cause, `the handler ${detail}`, { stderr: bolt.process.stderr.tail }));
    } else {
      for (const job of jobs) job.suspicion += job === oldest ? SUSPECT : 1;
      this.#waiting.unshift(...jobs);
    }
    this.#dispatch();
  }

  #remember(messageId: string | undefined): void {
    if (messageId !== undefined) this.#culprits.add(messageId);
    for (const oldest of this.#culprits) {
      if (this.#culprits.size <= MAX_REMEMBERED_CULPRITS) return;
      this.#culprits.delete(oldest);
    }
  }
}

function blameless(reason: string): HandlerFailure {
  return new HandlerFailure("aborted", reason, { nextStep: "wait" });
}
