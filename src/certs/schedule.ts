/** When to renew, and when to try again. `random` is from 0 to 1, and keeps a fleet from acting at once. */

import type { X509Certificate } from "node:crypto";
import { isIP } from "node:net";
import { expiryMs, identityOf, lifetimeMsOf } from "./certificate.ts";
import type { RenewOptions } from "./options.ts";

const MAX_WINDOW_MS = 5 * 86_400_000;
const JITTER_SHARE = 0.1;
const FIRST_RETRY_MS = 1000;
const MIN_RETRY_MS = 500;
const MAX_RETRY_MS = 5 * 60_000;
const MAX_EXPIRED_RETRY_MS = 10_000;
const MIN_ISSUER_TIMEOUT_MS = 5000;
export const MAX_ISSUER_TIMEOUT_MS = 30_000;

/** A flat five days would renew a short certificate for ever. */
export function renewalTimeMs(leaf: X509Certificate, random = 0): number {
  const windowMs = Math.min(MAX_WINDOW_MS, lifetimeMsOf(leaf) / 3);
  return expiryMs(leaf) - windowMs * (1 - JITTER_SHARE * random);
}

/** Doubles with each failure, but always leaves several more tries before the expiry. */
export function retryDelayMs(failures: number, remainingMs: number, random: number): number {
  const mostMs = remainingMs > 0 ? Math.min(MAX_RETRY_MS, remainingMs / 4) : MAX_EXPIRED_RETRY_MS;
  return Math.max(MIN_RETRY_MS, Math.min(FIRST_RETRY_MS * 2 ** (failures - 1), mostMs) * (1 - random / 2));
}

/** One hung call must not use up all the time that is left. */
export function issuerTimeoutMs(remainingMs: number): number {
  if (remainingMs <= 0) return MAX_ISSUER_TIMEOUT_MS;
  return Math.round(Math.max(MIN_ISSUER_TIMEOUT_MS, Math.min(MAX_ISSUER_TIMEOUT_MS, remainingMs / 3)));
}

/** The first name that the options ask for and the certificate lacks. */
export function missingName(leaf: X509Certificate, { name, hosts = [] }: RenewOptions): string | undefined {
  if (name !== undefined && identityOf(leaf) !== name) return name;
  return hosts.find(
    (host) => !(isIP(host) ? leaf.checkIP(host) : leaf.checkHost(host, { subject: "never" })),
  );
}
