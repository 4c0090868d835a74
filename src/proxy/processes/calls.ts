/** Calls between a process and its parent. Node's own channel carries them, since only it can carry a socket. */

import type { ChildProcess } from "node:child_process";
import type { Socket } from "node:net";
import { messageOf, UserError } from "../../support/errors.ts";

type Message =
  | { readonly id: number; readonly method: string; readonly argument: unknown }
  | { readonly id: number; readonly result?: unknown; readonly error?: string };

type Method = (argument: unknown, socket?: Socket) => Promise<unknown>;

export class Disconnected extends Error {
  override readonly message: string = "the process has ended";
}

/** Answers the other side's calls with `own`, and returns its methods. Each takes one argument, and a socket. */
export function connectCalls<Theirs extends object>(
  channel: ChildProcess | NodeJS.Process,
  own: () => object,
): Theirs {
  const link = channel as ChildProcess;
  const awaited = new Map<number, { resolve(result: unknown): void; reject(error: Error): void }>();
  let lastId = 0;
  // The sender keeps a socket until it hears that it was taken, so that it can offer it to another.
  // A failed write is followed by "disconnect".
  const send = (message: Message, socket?: Socket): void =>
    void link.send(message, socket, { keepOpen: true }, () => {});

  const answer = async (id: number, name: string, argument: unknown, socket?: Socket): Promise<void> => {
    try {
      send({ id, result: await (own() as Record<string, Method>)[name]!(argument, socket) });
    } catch (error) {
      send({ id, error: messageOf(error) });
    }
  };
  link.on("message", (message: Message, socket?: Socket) => {
    if ("method" in message) return void answer(message.id, message.method, message.argument, socket);
    const call = awaited.get(message.id);
    awaited.delete(message.id);
    if (message.error === undefined) call?.resolve(message.result);
    else call?.reject(new UserError(message.error));
  });
  const end = (): void => {
    for (const call of awaited.values()) call.reject(new Disconnected());
    awaited.clear();
  };
  // Node holds back "disconnect" while a socket is on its way to a process that has died.
  link.on("disconnect", end).on("exit", end);

  const methodOf =
    (method: string): Method =>
    (argument, socket) =>
      new Promise((resolve, reject) => {
        if (!link.connected) return reject(new Disconnected());
        awaited.set(++lastId, { resolve, reject });
        send({ id: lastId, method, argument }, socket);
      });
  return new Proxy({}, { get: (_, name) => methodOf(String(name)) }) as Theirs;
}
