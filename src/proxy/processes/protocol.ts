/**
 * What the main process and its workers say to each other. The main process outlives upgrades, so it may be
 * of an earlier release than they are: add to this, and raise the version for any other change.
 */

import type { Socket } from "node:net";
import type { Address } from "../../support/address.ts";
import type { LogLevel } from "../../support/log.ts";
import type { Port, ProcessIdentity } from "./process.ts";

export const PROTOCOL_VERSION = 1;

/** The main process reads the file once for all, so that a worker's replacement gets the config in force. */
export interface ConfigSource {
  readonly file: string;
  readonly text: string;
  /** The text is JSON, made from the command line, and there is no file. */
  readonly isSidecar?: true;
}

/** The main process's part of a config. A worker reads it out, since it may know keys that came later. */
export interface MainSettings {
  readonly workers: number;
  readonly logLevel: LogLevel;
  readonly shutdownTimeoutMs: number;
  readonly upgradeTimeoutMs?: number | undefined;
}

export interface Start {
  readonly version: number;
  readonly identity: ProcessIdentity;
  readonly source: ConfigSource;
  /** As the generation's first worker counted them. */
  readonly workers?: number | undefined;
}

export interface WorkerCalls {
  /** Resolves once it has opened its ports. */
  start(start: Start): Promise<MainSettings>;
  /** Why it could not serve a client now, or null if it could. */
  obstacle(): Promise<string | null>;
  /** False if it no longer serves that port. It has then read nothing. */
  take(
    arrival: { readonly port: Port; readonly connectionsElsewhere: number },
    socket: Socket,
  ): Promise<boolean>;
  /** Applies all of it, or rejects and applies none. */
  reload(source: ConfigSource): Promise<MainSettings>;
  /** Whether the last reload or upgrade was refused. */
  markRefused(isRefused: boolean): Promise<void>;
  /** No more connections follow. It ends when its clients have left, or at the deadline. */
  retire(settings: MainSettings): Promise<void>;
  /** It closes its clients with 320, and ends. */
  stop(): Promise<void>;
  metrics(): Promise<unknown[]>;
  /** For `warren status` and the dashboard. Null while it is starting. */
  report(question: unknown): Promise<unknown>;
}

export interface MainCalls {
  open(request: { readonly port: Port; readonly address: Address }): Promise<Address>;
  close(port: Port): Promise<void>;
  /** A connection that it took on a port for AMQP has ended. */
  disconnected(): Promise<void>;
  /** A list for each process, and one for what those that have ended had counted. */
  allMetrics(): Promise<unknown[][]>;
  /** The report of each process that answers in time. */
  allReports(question: unknown): Promise<unknown[]>;
  /** Its last call. */
  finish(metrics: unknown[]): Promise<void>;
}

export function isForAmqp(port: Port): boolean {
  return port === "listen" || port === "tls.listen";
}
