/** The last good set of TLS files, kept current: reloaded when their content changes, and renewed in time. */

import { resolve } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { messageOf, UserError } from "../support/errors.ts";
import { type CertificateSummary, dateProblem, expiryMs, isoTime, summarize } from "./certificate.ts";
import { MissingFile } from "./files.ts";
import {
  type Contents,
  losesIntermediate,
  type Material,
  readContents,
  readTrust,
  type Role,
  toMaterial,
} from "./material.ts";
import type { TlsOptions } from "./options.ts";
import {
  issuerTimeoutMs,
  MAX_ISSUER_TIMEOUT_MS,
  missingName,
  renewalTimeMs,
  retryDelayMs,
} from "./schedule.ts";

const POLL_MS = 500;
/** A file that is being overwritten can be valid half way, as a CA bundle is after its first certificate. */
const SETTLE_MS = 250;
/** A key and its certificate may arrive this far apart before the mismatch is reported. */
const GRACE_MS = 2000;
const READ_TIMEOUT_MS = 5000;

export type CertificateEvent =
  | { readonly type: "reloaded" | "renewed"; readonly file: string; readonly expiresAt: string | undefined }
  | {
      readonly type: "reload-failed" | "renewal-failed" | "expired";
      readonly file: string;
      readonly reason: string;
    };

export interface StoreStatus {
  /** The certificate's file, or the CA's if there is no certificate. */
  readonly file: string;
  /** The one in use, whatever the file holds by now. */
  readonly certificate: CertificateSummary | null;
  readonly authorities: readonly CertificateSummary[];
  /** Null if something else renews it. */
  readonly renewsAt: string | null;
  readonly reloads: number;
  readonly reloadFailures: number;
  /** Why the files are not in use. Null again once they are. */
  readonly reloadError: string | null;
  readonly renewals: number;
  readonly renewalFailures: number;
  readonly renewalError: string | null;
}

export class CertificateStore {
  readonly #options: TlsOptions;
  readonly #role: Role;
  readonly #file: string;
  readonly #listeners = new Set<(event: CertificateEvent) => void>();
  readonly #closed = new AbortController();
  readonly #counts = { reloads: 0, reloadFailures: 0, renewals: 0, renewalFailures: 0 };
  #material!: Material;
  #contents: Contents = {};
  #reloading: Promise<void> = Promise.resolve();
  #reading: Promise<Contents> | undefined;
  #brokenSinceMs: number | undefined;
  #reloadError: string | null = null;
  #isMissing = false;
  #toldExpired = false;
  #renewAtMs = Infinity;
  #renewing: Promise<void> | undefined;
  #failuresInRow = 0;
  #renewalError: string | null = null;

  private constructor(options: TlsOptions, role: Role) {
    const [cert, key] = [options.cert, options.key];
    // Two spellings of one path must count as one file.
    this.#options = cert && key && resolve(cert) === resolve(key) ? { ...options, key: cert } : options;
    this.#role = role;
    this.#file = cert ?? options.ca ?? "";
  }

  /** Rejects, naming the file, unless there is a good set or the issuer gives one. See `optionsProblem` first. */
  static async open(options: TlsOptions, role: Role): Promise<CertificateStore> {
    const store = new CertificateStore(options, role);
    await store.#ensureCertificate();
    store.#apply(await store.#read());
    if (store.#counts.renewals > 0) store.#holdOffRenewal();
    void store.#poll();
    return store;
  }

  get material(): Material {
    return this.#material;
  }

  /** Settles once no renewal is under way. It never rejects. */
  get renewal(): Promise<void> {
    return this.#renewing ?? Promise.resolve();
  }

  /** `reloaded` means that `material` has changed. Returns how to stop listening. */
  subscribe(listener: (event: CertificateEvent) => void): () => void {
    this.#listeners.add(listener);
    return () => this.#listeners.delete(listener);
  }

  /** Looks at the files now, after any look that is under way. It never rejects. */
  reload(): Promise<void> {
    return this.#enqueue(0);
  }

  status(): StoreStatus {
    const { leaf, trust } = this.#material;
    return {
      file: this.#file,
      certificate: leaf ? summarize(leaf) : null,
      authorities: [...(trust?.roots.values() ?? [])].map(summarize),
      renewsAt: this.#options.renew ? isoTime(this.#renewAtMs) : null,
      ...this.#counts,
      reloadError: this.#reloadError,
      renewalError: this.#renewalError,
    };
  }

  close(): void {
    this.#closed.abort();
    this.#listeners.clear();
  }

  async #poll(): Promise<void> {
    for (;;) {
      if (Date.now() >= this.#renewAtMs)
        this.#renewing ??= this.#renew().finally(() => (this.#renewing = undefined));
      await sleep(POLL_MS, undefined, { ref: false });
      if (this.#closed.signal.aborted) return;
      await this.#enqueue(GRACE_MS);
      if (this.#closed.signal.aborted) return;
      const problem = this.#material.leaf && dateProblem(this.#material.leaf);
      if (problem && !this.#toldExpired) {
        this.#emit({ type: "expired", file: this.#file, reason: `the certificate in use ${problem}` });
      }
      this.#toldExpired = problem !== undefined;
    }
  }

  #enqueue(graceMs: number): Promise<void> {
    this.#reloading = this.#reloading.then(() => this.#look(graceMs));
    return this.#reloading;
  }

  async #look(graceMs: number): Promise<void> {
    try {
      const contents = await this.#read();
      this.#isMissing = contents.cert instanceof MissingFile;
      if (!isSame(contents, this.#contents)) {
        await sleep(SETTLE_MS);
        if (!isSame(contents, await this.#read())) return;
        this.#takeWhatIsGood(contents);
      }
      this.#brokenSinceMs = undefined;
      this.#reloadError = null;
    } catch (error) {
      this.#refuse(messageOf(error), graceMs);
    }
  }

  /** A broken CA file must not hold up a renewal, nor a broken certificate the removal of a CA. */
  #takeWhatIsGood(contents: Contents): void {
    const before = this.#contents;
    let problem: unknown;
    for (const candidate of [contents, { ...contents, ca: before.ca }, { ...before, ca: contents.ca }]) {
      if (isSame(candidate, before)) continue;
      try {
        this.#apply(candidate);
      } catch (error) {
        problem ??= error;
        continue;
      }
      this.#counts.reloads++;
      this.#emit({ type: "reloaded", file: this.#file, expiresAt: this.#expiresAt() });
      break;
    }
    if (problem) throw problem;
  }

  #refuse(reason: string, graceMs: number): void {
    this.#brokenSinceMs ??= performance.now();
    if (performance.now() - this.#brokenSinceMs < graceMs || reason === this.#reloadError) return;
    if (this.#isMissing && this.#options.renew) this.#renewAtMs = Date.now();
    this.#reloadError = reason;
    this.#counts.reloadFailures++;
    this.#emit({ type: "reload-failed", file: this.#file, reason });
  }

  /** A read that hangs, as on a lost network disk, holds one of Node's few I/O threads: never start a second. */
  async #read(): Promise<Contents> {
    this.#reading ??= readContents(this.#options).finally(() => (this.#reading = undefined));
    let timer: NodeJS.Timeout | undefined;
    const deadline = new Promise<never>((_, reject) => {
      timer = setTimeout(() => reject(new UserError(`${this.#file}: reading it hangs`)), READ_TIMEOUT_MS);
    });
    return Promise.race([this.#reading, deadline]).finally(() => clearTimeout(timer));
  }

  #apply(contents: Contents): void {
    const before = this.#material as Material | undefined;
    const material = toMaterial(this.#options, contents, this.#role);
    if (before && losesIntermediate(material, before)) {
      throw new UserError(
        `${this.#file}: it is truncated, with the intermediate CA gone; if that is meant, restart`,
      );
    }
    this.#material = material;
    this.#contents = contents;
    const { leaf } = this.#material;
    const { renew } = this.#options;
    if (!leaf || !renew || leaf.fingerprint256 === before?.leaf?.fingerprint256) return;
    this.#renewAtMs =
      missingName(leaf, renew) === undefined ? renewalTimeMs(leaf, Math.random()) : Date.now();
    this.#failuresInRow = 0;
    this.#renewalError = null;
  }

  async #ensureCertificate(): Promise<void> {
    const { cert, key, ca, renew } = this.#options;
    if (!renew || !cert || !key) return;
    const { readHeld, renewCertificate } = await import("./renew.ts");
    const held = await readHeld(cert, key);
    if (held && expiryMs(held.leaf) > Date.now()) return;
    const trust = await readTrust(ca);
    const signal = AbortSignal.timeout(MAX_ISSUER_TIMEOUT_MS);
    await renewCertificate({ cert, key, trust, renew, held, role: this.#role, signal }).catch(
      (error: unknown) => {
        const state = held ? `the certificate ${dateProblem(held.leaf)}` : "there is no such file";
        throw new UserError(`${cert}: ${state}, and none was issued: ${messageOf(error)}`);
      },
    );
    this.#counts.renewals++;
  }

  /** Runs beside the reloads, so that a slow issuer cannot delay the removal of a CA. */
  async #renew(): Promise<void> {
    const { cert, key, renew } = this.#options;
    const { leaf, trust, options } = this.#material;
    const remainingMs = (): number => expiryMs(leaf!) - Date.now();
    const isReplaced = (): boolean => this.#material.leaf!.fingerprint256 !== leaf!.fingerprint256;
    const attempt = new AbortController();
    const abort = (): void => attempt.abort();
    const timer = setTimeout(abort, issuerTimeoutMs(remainingMs()));
    this.#closed.signal.addEventListener("abort", abort);
    try {
      const { renewCertificate } = await import("./renew.ts");
      const issued = await renewCertificate({
        cert: cert!,
        key: key!,
        trust,
        renew: renew!,
        held: { leaf: leaf!, cert: options.cert as string, key: options.key as string },
        role: this.#role,
        force: this.#isMissing,
        signal: attempt.signal,
      });
      await this.reload();
      // A look takes nothing while another process is writing the same files.
      if (!isReplaced()) await this.reload();
      if (!isReplaced()) throw new UserError(`it was issued, but not loaded: ${this.#reloadError}`);
      this.#counts.renewals++;
      this.#holdOffRenewal();
      this.#emit({ type: "renewed", file: this.#file, expiresAt: isoTime(expiryMs(issued)) });
    } catch (error) {
      // Another process may have renewed the same files meanwhile.
      if (isReplaced()) return;
      this.#counts.renewalFailures++;
      this.#renewalError = messageOf(error);
      this.#renewAtMs = Date.now() + retryDelayMs(++this.#failuresInRow, remainingMs(), Math.random());
      this.#emit({ type: "renewal-failed", file: this.#file, reason: this.#renewalError });
    } finally {
      clearTimeout(timer);
      this.#closed.signal.removeEventListener("abort", abort);
    }
  }

  /** An issuer that backdates by much can return a certificate that is due already. */
  #holdOffRenewal(): void {
    this.#renewAtMs = Math.max(this.#renewAtMs, (Date.now() + expiryMs(this.#material.leaf!)) / 2);
  }

  #expiresAt(): string | undefined {
    return this.#material.leaf && isoTime(expiryMs(this.#material.leaf));
  }

  #emit(event: CertificateEvent): void {
    for (const listener of this.#listeners) {
      try {
        listener(event);
      } catch (error) {
        process.emitWarning(`a listener for changes to ${this.#file} threw: ${messageOf(error)}`);
      }
    }
  }
}

function isSame(one: Contents, other: Contents): boolean {
  return (["cert", "key", "ca"] as const).every((part) => String(one[part]) === String(other[part]));
}
