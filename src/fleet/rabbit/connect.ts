import { connect as connectTcp, type Socket } from "node:net";
import { connect as connectTls } from "node:tls";
import { Dialer } from "../../certs/dialer.ts";
import type { NodeAddress, NodeConfig } from "../../config/config.ts";
import { announceOnConnect } from "../../support/proxy-header.ts";

const PUBLIC_CAS = new Dialer(() => undefined);

export function dialerOf(node: NodeConfig): Dialer {
  return node.dialer ?? PUBLIC_CAS;
}

/** Nothing may be written to it while it is `connecting`, since a PROXY header must come first. */
export function connectSocket(node: NodeConfig, address: NodeAddress): Socket {
  const tcp = connectOwn(node, address);
  if (!address.tls) return tcp;
  const socket = connectTls({ ...dialerOf(node).options(address.host), host: address.host, socket: tcp });
  dialerOf(node).watch(socket);
  return socket;
}

function connectOwn(node: NodeConfig, { host, port }: NodeAddress): Socket {
  const tcp = connectTcp({ host, port, noDelay: true });
  if (node.proxyProtocol) announceOnConnect(tcp);
  return tcp;
}

export function grantAdvice({ username }: NodeConfig, vhost: string): string {
  return `run rabbitmqctl set_permissions -p ${shellWord(vhost)} ${shellWord(username)} '.*' '.*' '.*'`;
}

/** People paste advice into a shell. */
export function shellWord(text: string): string {
  return /^[\w./@-]+$/.test(text) ? text : `'${text.replaceAll("'", `'\\''`)}'`;
}
