import { spawn } from "node:child_process";
import { text } from "node:stream/consumers";
import { fileURLToPath } from "node:url";
import { onCleanup } from "../support/index.ts";
import { obtainPika } from "../support/pika.ts";

const PROGRAM = fileURLToPath(new URL("../clients/pika_sequences.py", import.meta.url));

/** Resolves to a way to stop them, which names the queues that did not get every message once and in order. */
export async function startPikaSequences(url: string, queues: number, perSecond: number) {
  const { python, env } = await obtainPika();
  const child = spawn(python, [PROGRAM, url, String(queues), String(perSecond)], {
    env,
    stdio: ["pipe", "pipe", "inherit"],
  });
  onCleanup(() => void child.kill());
  const output = text(child.stdout);
  return async (): Promise<{ sent: number; wrong: string[] }> => {
    child.stdin.end();
    return JSON.parse(await output);
  };
}
