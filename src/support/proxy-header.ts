/** The PROXY protocol's text header, for a node that has `proxy_protocol` on. */

import { subscribe, unsubscribe } from "node:diagnostics_channel";
import { isIPv6, type Socket } from "node:net";
import type { Address } from "./address.ts";

export function proxyHeader(source: Address, targetPort: number): string {
  const host = source.host.replace(/%.*/, "");
  // The target must be of the source's family, which the node's own address may not be.
  const [family, target] = isIPv6(host) ? ["TCP6", "::"] : ["TCP4", "0.0.0.0"];
  // RabbitMQ refuses port 0, which a balancer may have named.
  return `PROXY ${family} ${host} ${target} ${source.port || 1} ${targetPort}\r\n`;
}

/**
 * Has a connecting socket send the header as it connects, ahead of a TLS handshake and of what its other
 * listeners write. RabbitMQ takes no header without a source, so with no `client` the socket names itself.
 */
export function announceOnConnect(socket: Socket, client?: Address): void {
  socket.prependOnceListener("connect", () => {
    const source = client ?? { host: socket.localAddress!, port: socket.localPort! };
    socket.write(proxyHeader(source, socket.remotePort!));
  });
}

/** For a library that makes its socket before `dial` returns, and has no way to hand it over. */
export function announceFrom<T>(dial: () => T): T {
  const onSocket = (message: unknown): void => announceOnConnect((message as { socket: Socket }).socket);
  subscribe("net.client.socket", onSocket);
  try {
    return dial();
  } finally {
    unsubscribe("net.client.socket", onSocket);
  }
}
