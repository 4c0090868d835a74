/** What a proxy needs to know of the other processes that serve the same addresses. */

import type { Server } from "node:net";
import type { Address } from "../../support/address.ts";
import { listen } from "../../support/listen.ts";

export interface ProcessIdentity {
  /** The same for all the processes of one `warren proxy`: the pid that signals go to. */
  readonly mainPid: number;
  readonly pid: number;
  /** From 1. Each upgrade starts the next. */
  readonly generation: number;
  /** From 1 to the config's `workers`. */
  readonly worker: number;
}

/** The config key that holds a listener's address. */
export type Port = "listen" | "tls.listen" | "tls.selfService.listen" | "admin" | "managementListen";

export interface ProxyProcess {
  readonly identity: ProcessIdentity;
  /** A later generation takes the new connections, and this process serves only the clients that it has. */
  readonly retired: boolean;
  /** The last reload or upgrade was refused, so what runs is not what the operator meant. */
  readonly refusedChange: boolean;
  /** The AMQP connections of the other processes, when this one was last given a connection. */
  readonly connectionsElsewhere: number;
  /** Gives `server` its share of the connections to `address`, until it is closed. Resolves to what was bound. */
  listen(port: Port, server: Server, address: Address): Promise<Address>;
  /** The lists of metrics of every process, this one included. Absent where there can be no other. */
  allMetrics?(): Promise<unknown[][]>;
  /** Likewise their reports, which need no node to be up. */
  allReports?(question: unknown): Promise<unknown[]>;
}

/** For a proxy that runs inside another program, such as `warren dev`. */
export const ONLY_PROCESS: ProxyProcess = {
  identity: { mainPid: process.pid, pid: process.pid, generation: 1, worker: 1 },
  retired: false,
  refusedChange: false,
  connectionsElsewhere: 0,
  listen: (_port, server, address) => listen(server, address),
};
