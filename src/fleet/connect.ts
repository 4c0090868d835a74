import { connect, type ChannelModel } from "amqplib";
import type { NodeConfig } from "./options.ts";

export type Address = NodeConfig["addresses"][number];

export interface Dial {
  readonly node: NodeConfig;
  readonly address: Address;
  readonly vhost?: string;
  /** Shown in RabbitMQ's list of connections. */
  readonly purpose: string;
  /** Destroys the socket, during the handshake or at any time after it. The caller owns the deadline. */
  readonly signal: AbortSignal;
}

/** Every AMQP connection that the fleet makes under its own login starts here. */
export async function connectAmqp({ node, address, vhost, purpose, signal }: Dial): Promise<ChannelModel> {
  const socketOptions = { noDelay: true, signal, clientProperties: { connection_name: `warren ${purpose}` } };
  const connection = await connect(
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
  // The same error also arrives with "close", and through every call that was waiting.
  connection.on("error", () => {});
  return connection;
}

export function formatAddress({ host, port }: Address): string {
  return `${host.includes(":") ? `[${host}]` : host}:${port}`;
}

export function messageOf(error: unknown): string {
  if (error instanceof AggregateError && error.errors.length > 0) return messageOf(error.errors[0]);
  return error instanceof Error ? error.message : String(error);
}
