/** The config that the command line of a sidecar stands for. */

import { resolve } from "node:path";
import { nodeUrls } from "../config/values.ts";
import type { ConfigSource } from "../proxy/processes/protocol.ts";
import { type Address, formatAddress } from "../support/address.ts";
import { UserError } from "../support/errors.ts";
import { type TlsFlags, tlsOf } from "./certs-flags.ts";

const WAYS = "set WARREN_PASSWORD, or give --password-file";

export interface SidecarFlags extends TlsFlags {
  readonly listen?: Address;
  readonly admin?: Address;
  readonly passwordFile?: string;
}

/** Secrets stay in the environment, which the text only refers to. An empty variable counts as unset. */
export function sidecarSource(urls: readonly string[], flags: SidecarFlags): ConfigSource {
  const parsed = urls.map((text, index) => {
    const [url] = nodeUrls.safeParse(text).data ?? [];
    if (url && !url.login?.password) return url;
    const fault = url
      ? "has a password, which every process could read"
      : "is not amqp[s]://USER@HOST[:PORT][/VHOST]";
    throw new UserError(`URL ${index + 1} ${fault}. For the password, ${WAYS}`);
  });
  const [user, ...otherUsers] = new Set(parsed.flatMap(({ login }) => login?.username ?? []));
  const [vhost = "/", ...otherVhosts] = new Set(parsed.flatMap((url) => url.vhost ?? []));
  if (otherUsers.length + otherVhosts.length > 0)
    throw new UserError("the URLs are the brokers of one cluster, so they must share one user and vhost");

  const { WARREN_PASSWORD: password, WARREN_ADMIN_TOKEN: token } = process.env;
  if (password && flags.passwordFile) throw new UserError("give either WARREN_PASSWORD or --password-file");
  if (user && !password && !flags.passwordFile) throw new UserError(`the user needs a password: ${WAYS}`);
  if (!user && (password || flags.passwordFile))
    throw new UserError("the password needs a user, as in amqp://USER@HOST");
  const nodeTls = tlsOf(flags);
  if (nodeTls && !parsed.some(({ address }) => address.tls))
    throw new UserError("the --tls flags need amqps:// URLs");

  const login = user ? `${encodeURIComponent(user)}${password ? ":${WARREN_PASSWORD}" : ""}@` : "";
  const url = parsed.map(
    ({ address }) =>
      `amqp${address.tls ? "s" : ""}://${login}${formatAddress(address)}/${encodeURIComponent(vhost)}`,
  );
  const config = {
    listen: flags.listen && formatAddress(flags.listen),
    admin: flags.admin && formatAddress(flags.admin),
    adminToken: token ? "${WARREN_ADMIN_TOKEN}" : undefined,
    nodes: [
      { name: "main", url, passwordFile: flags.passwordFile ? resolve(flags.passwordFile) : undefined },
    ],
    nodeTls,
    // It serves one application, and looks only for the copies that its own replays make.
    limits: { duplicateBytes: "4M" },
  };
  return { file: "the command line", text: JSON.stringify(config), isSidecar: true };
}
