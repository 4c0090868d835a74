import type { CertificateStatus } from "../proxy/tls.ts";

const NAMES = { listener: "tls", nodes: "nodeTls" } as const;

/** What `warren status` says of one set of files. */
export function certificateLines(status: CertificateStatus): string[] {
  const { use, certificate, renewsAt, authorities, reloadError, renewalError } = status;
  const expiry = (time: string): string => `${Date.parse(time) > Date.now() ? "expires" : "EXPIRED"} ${time}`;
  const renewal = renewsAt ? `, renews ${renewsAt}` : "";
  return [
    certificate && `certificate "${certificate.identity}" ${expiry(certificate.expiresAt)}${renewal}`,
    // A bundle of public CAs would fill the screen.
    ...authorities
      .filter(({ clients }) => authorities.length <= 4 || clients)
      .map(({ identity, expiresAt, clients }) => {
        return `CA "${identity}" ${expiry(expiresAt)}${clients === undefined ? "" : `, clients: ${clients}`}`;
      }),
    reloadError && `not reloaded: ${reloadError}`,
    renewalError && `not renewed: ${renewalError}`,
  ].flatMap((line) => (line ? [`${NAMES[use]}: ${line}`] : []));
}
