/** What is concluded about a certificate. It runs in the browser too. */

import type { CertificateRow } from "./certificates.ts";

/** A share of its life, so that a certificate for an hour and one for a year both warn in good time. */
const WARN_SHARE = 0.1;

export function certificateWarning(row: CertificateRow, nowMs: number): string | undefined {
  const { use, startsAt, expiresAt, problem } = row;
  const leftMs = Date.parse(expiresAt) - nowMs;
  if (leftMs <= 0) return `the certificate in ${use} has expired`;
  if (problem) return `the certificate in ${use} cannot be replaced`;
  const isNear = leftMs < WARN_SHARE * (Date.parse(expiresAt) - Date.parse(startsAt));
  return isNear ? `the certificate in ${use} expires soon` : undefined;
}
