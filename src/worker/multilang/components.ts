/** Keeps a fixed number of long-lived processes running. */

import { setTimeout as sleep } from "node:timers/promises";
import { messageOf, UserError } from "../../support/errors.ts";
import type { Ending } from "../handler-process.ts";
import { FIRST_RESTART_DELAY_MS, MAX_RESTART_DELAY_MS } from "../limits.ts";
import type { Context } from "../runner.ts";
import type { Component } from "./component.ts";

/** A process that lasted this long was not in a crash loop. */
const STABLE_AFTER_MS = 60_000;
const STARTUP_ERROR_CHARACTERS = 500;

export class Components<C extends Component> {
  readonly members = new Set<C>();
  readonly #context: Context;
  readonly #create: (task: number) => C;
  readonly #onEnd: (component: C, ending: Ending) => void;
  #draining = false;

  constructor(context: Context, create: (task: number) => C, onEnd: (component: C, ending: Ending) => void) {
    this.#context = context;
    this.#create = create;
    this.#onEnd = onEnd;
  }

  get ready(): boolean {
    return [...this.members].some(({ ready }) => ready);
  }

  get draining(): boolean {
    return this.#draining;
  }

  async start(): Promise<void> {
    const startOne = async (task: number): Promise<void> => {
      const component = this.#add(task);
      const ending = await Promise.race([component.started, component.ended]);
      if (!ending) return void this.#keep(task, component);
      const tail = component.process.stderr.tail.trim().slice(-STARTUP_ERROR_CHARACTERS);
      throw new UserError(`the handler did not start: it ${ending.detail}${tail && `. It said: ${tail}`}`);
    };
    await Promise.all(Array.from({ length: this.#context.concurrency }, (_, index) => startOne(index + 1)));
  }

  /** No process is restarted from now on. */
  drain(): void {
    this.#draining = true;
  }

  #add(task: number): C {
    const component = this.#create(task);
    this.members.add(component);
    return component;
  }

  async #keep(task: number, first: C): Promise<void> {
    const { log, counts } = this.#context;
    let delayMs = FIRST_RESTART_DELAY_MS;
    for (let component: C | undefined = first; !this.draining || component;) {
      if (component) {
        const startedAtMs = performance.now();
        const ending = await component.ended;
        this.members.delete(component);
        this.#onEnd(component, ending);
        if (this.draining) return;
        const wasWell = component.worked || performance.now() - startedAtMs > STABLE_AFTER_MS;
        if (wasWell) delayMs = FIRST_RESTART_DELAY_MS;
        counts.restarts[ending.cause]++;
        const fields = { task, pid: component.process.pid, cause: ending.cause, restartInMs: delayMs };
        log.error(fields, `the handler ${ending.detail}`);
      }
      await sleep(delayMs);
      delayMs = Math.min(2 * delayMs, MAX_RESTART_DELAY_MS);
      component = this.draining ? undefined : this.#tryAdd(task);
    }
  }

  #tryAdd(task: number): C | undefined {
    try {
      return this.#add(task);
    } catch (error) {
      this.#context.log.error(
        { task, cause: "start" },
        `the handler could not be started: ${messageOf(error)}`,
      );
      return undefined;
    }
  }
}
