/** What Warren reads from a certificate. */

import { createHash, type X509Certificate } from "node:crypto";

export const SERVER_AUTH = "1.3.6.1.5.5.7.3.1";
export const CLIENT_AUTH = "1.3.6.1.5.5.7.3.2";

export interface CertificateSummary {
  readonly identity: string;
  /** Its DNS names and IP addresses. */
  readonly hosts: readonly string[];
  readonly issuer: string;
  readonly serial: string;
  /** SHA-256. */
  readonly fingerprint: string;
  /** ISO 8601, like every time in a status. */
  readonly startsAt: string;
  readonly expiresAt: string;
}

export function startMs(certificate: X509Certificate): number {
  return Date.parse(certificate.validFrom);
}

export function expiryMs(certificate: X509Certificate): number {
  return Date.parse(certificate.validTo);
}

export function lifetimeMsOf(certificate: X509Certificate): number {
  return expiryMs(certificate) - startMs(certificate);
}

export function isoTime(timeMs: number): string {
  return new Date(timeMs).toISOString();
}

/** Completes "the certificate ...", unless it is valid now. */
export function dateProblem(certificate: X509Certificate): string | undefined {
  if (Date.now() >= expiryMs(certificate)) return `expired at ${isoTime(expiryMs(certificate))}`;
  if (Date.now() < startMs(certificate)) return `is not valid until ${isoTime(startMs(certificate))}`;
  return undefined;
}

/** Node writes a name that has a comma or a quote as a JSON string, with the comma escaped. */
function altNames(certificate: X509Certificate, type: string): string[] {
  return (certificate.subjectAltName?.split(", ") ?? [])
    .filter((entry) => entry.startsWith(`${type}:`))
    .map((entry) => entry.slice(type.length + 1))
    .map((value) => (value.startsWith('"') ? (JSON.parse(value) as string) : value));
}

/** Every name that it could be known by, with its identity first. */
export function namesOf(certificate: X509Certificate): string[] {
  const common: string | string[] = certificate.toLegacyObject().subject?.CN ?? [];
  return [...[common].flat().reverse(), ...altNames(certificate, "URI"), ...altNames(certificate, "DNS")];
}

/** The common name. Without one, the first URI (as in SPIFFE), or else the first DNS name. */
export function identityOf(certificate: X509Certificate): string {
  return namesOf(certificate)[0] ?? "";
}

export function summarize(certificate: X509Certificate): CertificateSummary {
  return {
    identity: identityOf(certificate),
    hosts: [...altNames(certificate, "DNS"), ...altNames(certificate, "IP Address")],
    issuer: (certificate.issuer ?? "").replaceAll("\n", ", "),
    serial: certificate.serialNumber,
    fingerprint: certificate.fingerprint256,
    startsAt: isoTime(startMs(certificate)),
    expiresAt: isoTime(expiryMs(certificate)),
  };
}

export function hasSigned(issuer: X509Certificate, certificate: X509Certificate): boolean {
  return certificate.checkIssued(issuer) && certificate.verify(issuer.publicKey);
}

/** A CA is its name and key, so one that is signed again for longer stays the same CA. */
export function authorityId(certificate: X509Certificate): string {
  const key = certificate.publicKey.export({ type: "spki", format: "der" });
  return createHash("sha256")
    .update(key)
    .update(certificate.subject ?? "")
    .digest("base64");
}
