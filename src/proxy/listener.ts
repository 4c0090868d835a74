import { type Server, type Socket, createServer } from "node:net";
import type { Origin } from "../core/host.ts";
import type { Hub } from "../core/hub.ts";
import { formatAddress } from "../support/address.ts";
import { SocketTransport } from "./sockets.ts";

export function originOf(host: string, port: number): Origin {
  const plain = host.replace(/^::ffff:(?=\d+\.)/, "");
  return {
    address: formatAddress({ host: plain, port }),
    loopback: plain === "::1" || plain.startsWith("127."),
  };
}

/** Hands a connected socket to the core. */
export function admit(hub: Hub, socket: Socket, origin: Origin): void {
  const transport = new SocketTransport(socket);
  const client = hub.accept(transport, origin);
  transport.bind(client);
  socket.on("data", (chunk: Buffer) => client.receive(chunk));
}

export function createListener(hub: Hub): Server {
  return createServer({ noDelay: true }, (socket) => {
    const { remoteAddress, remotePort } = socket;
    // A health check may have reset the connection already.
    if (remoteAddress === undefined || remotePort === undefined) socket.destroy();
    else admit(hub, socket, originOf(remoteAddress, remotePort));
  });
}
