import { once } from "node:events";
import type { AddressInfo, Server } from "node:net";
import { type Address, formatAddress } from "./address.ts";
import { codeOf, messageOf, UserError } from "./errors.ts";

/** Holds a whole fleet of clients reconnecting at once. The kernel caps it at `somaxconn`. */
const BACKLOG = 4096;

const REASONS: Readonly<Record<string, string>> = {
  EADDRINUSE: "the port is already in use",
  EACCES: "this user may not open that port",
  EADDRNOTAVAIL: "this machine has no such address",
  ENOTFOUND: "the host name does not resolve",
  EAI_AGAIN: "the host name does not resolve",
};

/** Resolves to the address that was bound, which tells the real port when 0 was asked for. */
export async function listen(server: Server, address: Address): Promise<Address> {
  try {
    await once(server.listen({ host: address.host, port: address.port, backlog: BACKLOG }), "listening");
  } catch (error) {
    const reason = REASONS[codeOf(error) ?? ""] ?? messageOf(error);
    throw new UserError(`cannot listen on ${formatAddress(address)}: ${reason}`, { cause: error });
  }
  const bound = server.address() as AddressInfo;
  return { host: bound.address, port: bound.port };
}
