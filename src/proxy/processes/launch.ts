/** The two ways to run a worker: in a process of its own, or inside the main process. */

import { fork } from "node:child_process";
import { createInterface } from "node:readline";
import { messageOf } from "../../support/errors.ts";
import type { Log } from "../../support/log.ts";
import { connectCalls } from "./calls.ts";
import type { MainCalls, WorkerCalls } from "./protocol.ts";
import { ProxyWorker, type StartService } from "./worker.ts";

const LAST_WORDS_CHARACTERS = 2000;

export interface Launched {
  readonly pid: number;
  readonly calls: WorkerCalls;
  /** Resolves to how it ended. */
  readonly ended: Promise<string>;
  kill(): void;
}

/** Runs this very command again, and so whatever code is installed under its name by now. */
export function launchChild(args: readonly string[], main: MainCalls, log: Log): Launched {
  // A child that shared the standard output would make this process's writes block.
  const child = fork(process.argv[1]!, args, { stdio: ["ignore", "pipe", "pipe", "ipc"] });
  let lastWords = "";
  const ended = new Promise<string>((resolve) => {
    child.on("error", (error) => resolve(`could not be run: ${messageOf(error)}`));
    child.on("exit", (code, signal) => {
      const how = signal ? `was killed by ${signal}` : `exited with code ${code}`;
      const end = (): void => resolve(lastWords.trim() ? `${how}: ${lastWords.trim()}` : how);
      // Its last lines may still be in the pipes, which a program that it started could keep open.
      child.once("close", end);
      setTimeout(end, 200);
    });
  });
  // Out of descriptors, there are no pipes.
  if (child.stdout) createInterface({ input: child.stdout }).on("line", (line) => log.relay(`${line}\n`));
  child.stderr?.setEncoding("utf8").on("data", (text: string) => {
    lastWords = (lastWords + text).slice(-LAST_WORDS_CHARACTERS);
  });
  return {
    pid: child.pid ?? 0,
    calls: connectCalls<WorkerCalls>(child, () => main),
    ended,
    kill: () => child.kill("SIGKILL"),
  };
}

/** So a proxy with one worker is one process, until it is upgraded. */
export function launchInside(startService: StartService, main: MainCalls, log: Log): Launched {
  const worker = new ProxyWorker(main, startService, () => log);
  return { pid: process.pid, calls: worker, ended: worker.ended.then(() => "stopped"), kill: () => {} };
}
