/** The certificates whose expiry would stop traffic, one for each key of the config. */

import type { CertificateSummary } from "../certs/certificate.ts";
import type { CertificateStatus } from "../proxy/tls.ts";

const KEYS = {
  listener: { certificate: "tls.cert", authority: "tls.clientCa" },
  nodes: { certificate: "nodeTls.cert", authority: "nodeTls.ca" },
} as const;

export interface CertificateRow extends Pick<CertificateSummary, "identity" | "startsAt" | "expiresAt"> {
  /** Its key in the config. */
  readonly use: string;
  readonly renewsAt: string | null;
  /** Why new files are not in use, or why it was not renewed. */
  readonly problem: string | null;
}

export function certificateRows(statuses: readonly CertificateStatus[]): CertificateRow[] {
  return statuses.flatMap(({ use, certificate, authorities, renewsAt, reloadError, renewalError }) => {
    const rows: CertificateRow[] = [];
    // The files are loaded as one set, so its problem is shown once.
    const add = (key: string, { identity, startsAt, expiresAt }: CertificateSummary): void => {
      const own = rows.length === 0 ? { renewsAt, problem: reloadError ?? renewalError } : undefined;
      rows.push({ use: key, identity, startsAt, expiresAt, renewsAt: null, problem: null, ...own });
    };
    if (certificate) add(KEYS[use].certificate, certificate);
    // After a rotation an old CA may stay in the file and expire, which matters only while it has clients.
    const byExpiry = authorities.toSorted((a, b) => Date.parse(a.expiresAt) - Date.parse(b.expiresAt));
    const authority = byExpiry.find(({ clients }) => clients) ?? byExpiry.at(-1);
    if (authority) add(KEYS[use].authority, authority);
    return rows;
  });
}
