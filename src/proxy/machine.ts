/** What a proxy takes from the machine that it runs on. The simulator gives it a modelled one. */

import type { Dialer } from "../certs/dialer.ts";
import type { NodeAddress } from "../config/config.ts";
import type { Peer, Transport } from "../core/host.ts";
import type { FleetHost } from "../fleet/host.ts";
import { SYSTEM } from "../fleet/rabbit/system.ts";
import type { Address } from "../support/address.ts";
import { tendHeap } from "./garbage.ts";
import { connectLink, soon } from "./sockets.ts";

const NEVER_SET = new Int32Array(new SharedArrayBuffer(4));

export interface Machine extends FleetHost {
  /** `client` is the address to announce in a PROXY header. */
  connectLink(address: NodeAddress, peer: Peer, client: Address | undefined): Transport;
  /** Runs it once the present work is done, before any more input is read. */
  soon(run: () => void): void;
  /** Stops the whole process for that long, which may be less than a millisecond. */
  nap?(ms: number): void;
  /** Called on every tick, with `limits.processBytes` and what was read since the last. */
  tendHeap?(limitBytes: number, tickBytes: number): void;
}

export function realMachine(dialer: Dialer): Machine {
  return {
    ...SYSTEM,
    connectLink: (address, peer, client) => connectLink(address, peer, dialer, client),
    soon,
    nap: (ms) => ms > 0 && Atomics.wait(NEVER_SET, 0, 0, ms),
    tendHeap,
  };
}
