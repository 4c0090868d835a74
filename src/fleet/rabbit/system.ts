/** The fleet's host on a real machine. */

import { randomBytes } from "node:crypto";
import type * as Undici from "undici";
import { messageOf } from "../../support/errors.ts";
import { load } from "../../support/lazy.ts";
import { MiB } from "../../support/units.ts";
import type { FleetHost } from "../host.ts";
import { connectSocket, dialerOf } from "./connect.ts";

const CONNECT_TIMEOUT_MS = 5000;
/** About a million bindings. */
const MAX_RESPONSE_BYTES = 256 * MiB;

export const SYSTEM: FleetHost = {
  clock: {
    nowMs: () => performance.now(),
    wallMs: () => Date.now(),
    after(delayMs, run) {
      if (delayMs <= 0) {
        const immediate = setImmediate(run);
        return () => clearImmediate(immediate);
      }
      const timer = setTimeout(run, delayMs);
      return () => clearTimeout(timer);
    },
  },

  randomId: () => randomBytes(6).toString("hex"),

  connect(node, address, peer) {
    const socket = connectSocket(node, address)
      .on("data", (chunk: Buffer) => peer.receive(chunk))
      .on("drain", () => peer.drained())
      .on("error", (error) => peer.closed(messageOf(error)))
      .on("close", () => peer.closed("the connection closed"));
    return {
      write(bytes) {
        if (socket.connecting) socket.once("connect", () => socket.write(bytes));
        else socket.write(bytes);
      },
      backlogBytes: () => socket.writableLength,
      pause: () => void socket.pause(),
      resume: () => void socket.resume(),
      end: () => void socket.end(),
      destroy: () => void socket.destroy(),
    };
  },

  http(node) {
    const { Agent, buildConnector } = load("undici") as typeof Undici;
    const dialer = dialerOf(node);
    const connect: Undici.buildConnector.connector = (target, done) => {
      const options = { ...dialer.options(target.hostname), timeout: CONNECT_TIMEOUT_MS };
      // undici would verify the name in the Host header, which through managementListen is the caller's.
      buildConnector(options)({ ...target, servername: undefined }, (...result) => {
        if (result[1]) dialer.watch(result[1]);
        done(...result);
      });
    };
    return new Agent({ connect, maxResponseSize: MAX_RESPONSE_BYTES });
  },
};
