import { connect as connectTcp, type Socket } from "node:net";
import { connect as connectTls, type ConnectionOptions } from "node:tls";
import { connect, type ChannelModel } from "amqplib";
import { Dialer, socketOf } from "../../certs/dialer.ts";
import type { NodeAddress, NodeConfig } from "../../config/config.ts";
import { messageOf } from "../../support/errors.ts";
import { announceFrom, announceOnConnect } from "../../support/proxy-header.ts";

export interface Dial {
  readonly node: NodeConfig;
  readonly address: NodeAddress;
  readonly vhost?: string;
  /** Shown in RabbitMQ's list of connections. */
  readonly purpose: string;
  /** Destroys the socket, during the handshake or at any time after it. The caller owns the deadline. */
  readonly signal: AbortSignal;
}

const PUBLIC_CAS = new Dialer(() => undefined);

export function dialerOf(node: NodeConfig): Dialer {
  return node.dialer ?? PUBLIC_CAS;
}

/** The socket options of every AMQP connection that the fleet makes under its own login. */
function socketOptionsFor(node: NodeConfig, { host }: NodeAddress): ConnectionOptions & { noDelay: true } {
  return { noDelay: true, ...dialerOf(node).options(host) };
}

/** Nothing may be written to it while it is `connecting`, since a PROXY header must come first. */
export function connectSocket(node: NodeConfig, address: NodeAddress): Socket {
  const tcp = connectOwn(node, address);
  if (!address.tls) return tcp;
  const socket = connectTls({ ...socketOptionsFor(node, address), host: address.host, socket: tcp });
  dialerOf(node).watch(socket);
  return socket;
}

function connectOwn(node: NodeConfig, { host, port }: NodeAddress): Socket {
  const tcp = connectTcp({ host, port, noDelay: true });
  if (node.proxyProtocol) announceOnConnect(tcp);
  return tcp;
}

export async function connectAmqp({ node, address, vhost, purpose, signal }: Dial): Promise<ChannelModel> {
  const socketOptions = {
    ...socketOptionsFor(node, address),
    signal,
    clientProperties: { connection_name: `warren ${purpose}` },
    ...(node.proxyProtocol && address.tls && { socket: connectOwn(node, address) }),
  };
  const dial = (): Promise<ChannelModel> =>
    connect(
      {
        protocol: address.tls ? "amqps" : "amqp",
        hostname: address.host,
        port: address.port,
        username: node.username,
        password: node.password,
        vhost: encodeURIComponent(vhost ?? node.vhost),
      },
      socketOptions,
    );
  const connection = await (node.proxyProtocol && !address.tls ? announceFrom(dial) : dial());
  // The same error also arrives with "close", and through every call that was waiting.
  connection.on("error", () => {});
  dialerOf(node).watch(socketOf(connection));
  return connection;
}

/** Runs `work` on a connection that ends with it, or when the time is up. */
export async function withAmqp<T>(
  dial: Omit<Dial, "signal">,
  timeoutMs: number,
  work: (connection: ChannelModel) => Promise<T>,
): Promise<T> {
  const abort = new AbortController();
  const deadline = setTimeout(() => abort.abort(), timeoutMs);
  let connection: ChannelModel | undefined;
  try {
    connection = await connectAmqp({ ...dial, signal: abort.signal });
    return await work(connection);
  } finally {
    await connection?.close().catch(() => {});
    clearTimeout(deadline);
    abort.abort();
  }
}

/** What to do about a login that a broker turned down, or undefined if the error is another. */
export function loginAdvice(error: unknown, node: NodeConfig, vhost = node.vhost): string | undefined {
  const text = messageOf(error);
  if (/Handshake terminated.*ACCESS.REFUSED/.test(text)) {
    return `refused the login of user "${node.username}": check the user and password in the node's url`;
  }
  if (!text.includes("Expected ConnectionOpenOk")) return undefined;
  return `refused user "${node.username}" on vhost "${vhost}": check that the vhost exists, and ${grantAdvice(node, vhost)}`;
}

export function grantAdvice({ username }: NodeConfig, vhost: string): string {
  return `run rabbitmqctl set_permissions -p ${shellWord(vhost)} ${shellWord(username)} '.*' '.*' '.*'`;
}

/** People paste advice into a shell. */
export function shellWord(text: string): string {
  return /^[\w./@-]+$/.test(text) ? text : `'${text.replaceAll("'", `'\\''`)}'`;
}
