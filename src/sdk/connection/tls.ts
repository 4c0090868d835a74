/** The `tls` option. Nothing that reads or renews certificates is loaded unless it is given. */

import { Dialer } from "../../certs/dialer.ts";
import { optionsProblem, type TlsOptions } from "../../certs/options.ts";
import type { CertificateEvent, CertificateStore } from "../../certs/store.ts";
import { messageOf } from "../../support/errors.ts";
import { checkKeys, invalid } from "../base/checks.ts";
import { WarrenError } from "../base/errors.ts";
import type { Status } from "../base/types.ts";
import { backoffMs, pause, settlesWithin } from "../base/waits.ts";

/** A process that only ever runs briefly must still get its certificate renewed. */
const RENEWAL_GRACE_MS = 5000;

export class ClientTls {
  readonly dialer: Dialer = new Dialer(() => this.#store?.material);
  readonly #options: TlsOptions | undefined;
  #store: CertificateStore | undefined;

  /** `what` is the option's name, for errors. */
  constructor(what: string, options: TlsOptions | undefined) {
    if (options !== undefined) check(what, options);
    this.#options = options;
  }

  get hasCertificate(): boolean {
    return this.#options?.cert !== undefined;
  }

  /** An issuer gets `waitMs` to come up, as the broker does. */
  async open(waitMs: number, report: (status: Status) => void, signal: AbortSignal): Promise<void> {
    const options = this.#options;
    if (!options) return;
    const { CertificateStore } = await import("../../certs/store.ts");
    const deadlineMs = performance.now() + (options.renew ? waitMs : 0);
    for (let round = 0; !this.#store; round++) {
      try {
        this.#store = await CertificateStore.open(options, "client");
      } catch (error) {
        if (performance.now() >= deadlineMs) throw new WarrenError("CERTIFICATE", messageOf(error));
        await pause(backoffMs(round), signal);
      }
    }
    this.#store.subscribe((event) => report(statusOf(event)));
    this.onChange(() => this.dialer.closeDistrusted());
  }

  /** Calls back when `dialer` has new files. */
  onChange(listener: () => void): void {
    this.#store?.subscribe(({ type }) => type === "reloaded" && listener());
  }

  async close(withinMs: number): Promise<void> {
    if (!this.#store) return;
    await settlesWithin(this.#store.renewal, Math.min(withinMs, RENEWAL_GRACE_MS));
    this.#store.close();
  }
}

function statusOf(event: CertificateEvent): Status {
  const { file } = event;
  if (!("reason" in event)) return { type: `certificate-${event.type}`, file, expiresAt: event.expiresAt };
  const prefix = {
    "reload-failed": "not reloaded",
    "renewal-failed": `${file} is not renewed`,
    expired: file,
  };
  const error = new WarrenError("CERTIFICATE", `${prefix[event.type]}: ${event.reason}`);
  return { type: "certificate-failed", file, error };
}

function check(what: string, options: TlsOptions): void {
  checkKeys(what, options, { ca: true, cert: true, key: true, renew: true });
  const { renew, ...files } = options;
  for (const [name, path] of Object.entries(files)) {
    if (path === undefined || (typeof path === "string" && path !== "" && !path.includes("-----"))) continue;
    throw invalid(`${what}.${name} must be the path of a PEM file, so that it can be reloaded`);
  }
  if (renew !== undefined) {
    const known = { caDir: true, command: true, url: true, token: true, name: true, cwd: true } as const;
    checkKeys(`${what}.renew`, renew, { ...known, hosts: true, lifetime: true });
    for (const [name, value] of Object.entries(renew) as [string, unknown][]) {
      const isList = Array.isArray(value) && value.every((item) => typeof item === "string");
      const isRight = name === "hosts" ? isList : typeof value === "string" || (name === "command" && isList);
      if (value === undefined || isRight) continue;
      throw invalid(`${what}.renew.${name} must be ${name === "hosts" ? "a list of strings" : "a string"}`);
    }
  }
  const problem = optionsProblem(options);
  if (problem) throw invalid(`${what}.${problem.path.join(".")} takes ${problem.takes}`);
}
