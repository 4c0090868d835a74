/**
 * TCP ports that stay ours while their server is down. They lie below the range that the kernel gives to
 * outgoing connections, and Warren's processes lock one by binding the UDP port of the same number: a lock
 * that works across users and ends with its holder.
 */

import { randomInt } from "node:crypto";
import { createSocket, type Socket } from "node:dgram";
import { once } from "node:events";
import { createServer } from "node:net";
import type { Address } from "../support/address.ts";
import { UserError } from "../support/errors.ts";
import { listen } from "../support/listen.ts";

const FIRST_PORT = 20_000;
const LAST_PORT = 32_000;
const MAX_ATTEMPTS = 200;

const locks = new Map<number, Socket>();

/** A free port, reserved until `releasePort` or the end of this process. */
export async function reservePort(): Promise<number> {
  for (let attempt = 0; attempt < MAX_ATTEMPTS; attempt++) {
    const port = randomInt(FIRST_PORT, LAST_PORT);
    if (await tryReservePort(port)) return port;
  }
  throw new UserError(`found no free port on 127.0.0.1 between ${FIRST_PORT} and ${LAST_PORT}`);
}

export async function tryReservePort(port: number): Promise<boolean> {
  const lock = createSocket("udp4").unref();
  try {
    await once(lock.bind({ address: "127.0.0.1", port, exclusive: true }), "listening");
    await checkFree({ host: "127.0.0.1", port });
  } catch {
    lock.close();
    return false;
  }
  locks.set(port, lock);
  return true;
}

export function releasePort(port: number): void {
  locks.get(port)?.close();
  locks.delete(port);
}

/** Rejects with the reason why a server could not listen there. */
export async function checkFree(address: Address): Promise<void> {
  const server = createServer((socket) => socket.destroy());
  await listen(server, address);
  await once(server.close(), "close");
}
