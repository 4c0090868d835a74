/** The certificates of `warren dev --tls`. Its CA is kept between runs, so a client trusts it once. */

import { join } from "node:path";
import { caFileOf, createAuthority, hasAuthority } from "../certs/authority.ts";
import { CertificateStore } from "../certs/store.ts";
import { shellWord } from "../fleet/rabbit/connect.ts";
import { type Address, formatAddress } from "../support/address.ts";

export interface DevTls {
  /** The config's `tls`. */
  readonly config: object;
  welcome(bound: Address): string[];
}

export async function prepareDevTls(devDir: string, listen: Address): Promise<DevTls> {
  const dir = join(devDir, "tls");
  const caDir = join(dir, "ca");
  if (!hasAuthority(caDir)) await createAuthority(caDir);
  const ca = caFileOf(caDir);
  const filesOf = (name: string): { cert: string; key: string } => ({
    cert: join(dir, `${name}.pem`),
    key: join(dir, `${name}.key`),
  });
  const client = filesOf("client");
  // Left open, so that the client's certificate is renewed for as long as this runs.
  await CertificateStore.open({ ...client, renew: { caDir, name: "client" } }, "client");
  const own = ["0.0.0.0", "::"].includes(listen.host) ? "localhost" : listen.host;
  return {
    config: {
      listen: formatAddress(listen),
      ...filesOf("server"),
      clientCa: ca,
      renew: { caDir, name: "warren-dev", hosts: [...new Set(["localhost", "127.0.0.1", "::1", own])] },
      logins: { client: { username: "guest", password: "guest" } },
    },
    welcome({ port }) {
      const url = `amqps://${formatAddress({ host: own, port })}`;
      return [
        `Mutual TLS is at ${url}, where the certificate "client" logs in as guest:`,
        `  warren send hello world --url ${url} \\`,
        `    --tls-ca ${shellWord(ca)} \\`,
        `    --tls-cert ${shellWord(client.cert)} --tls-key ${shellWord(client.key)}`,
        "",
      ];
    },
  };
}
