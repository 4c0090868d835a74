/** Decides which connections reach the core, and from whom they come. */

import { BlockList, type Server, type Socket, createServer, isIPv6 } from "node:net";
import type { Config } from "../config/config.ts";
import type { Client } from "../core/client/client.ts";
import type { Origin } from "../core/host.ts";
import type { Hub } from "../core/hub.ts";
import { HANDSHAKE_MS } from "../core/limits.ts";
import { type Address, formatAddress } from "../support/address.ts";
import type { Log } from "../support/log.ts";
import { Passthrough } from "./passthrough.ts";
import { ONLY_PROCESS, type ProxyProcess } from "./processes/process.ts";
import { readProxyHeader } from "./proxy-protocol.ts";
import { feed, SocketTransport } from "./sockets.ts";

/** A flood of refusals makes one line for each cause in this time. */
const LOG_INTERVAL_MS = 10_000;

const REFUSALS = {
  limit: "limits.connections is reached",
  rate: "limits.connectionsPerSecond is reached",
  proxy_header_missing: "its address is in proxyProtocol.from, and it sent no PROXY header",
  proxy_header_malformed: "its PROXY header is malformed",
  proxy_header_unlisted: "it sent a PROXY header, and its address is not in proxyProtocol.from",
} as const;

export type Refusal = keyof typeof REFUSALS;

/** Takes a socket whose first bytes have come and are still unread. */
export type Serve = (socket: Socket, origin: Origin) => void;

type GateConfig = Pick<Config, "limits" | "proxyProtocol">;

/** What all of a proxy's listeners share: the limits on connections, and the balancers that are believed. */
export class Gate {
  /** Sockets that are open, whether or not they have spoken. */
  open = 0;
  readonly refused = Object.fromEntries(Object.keys(REFUSALS).map((cause) => [cause, 0])) as Record<
    Refusal,
    number
  >;
  private readonly log: Log;
  private readonly process: Pick<ProxyProcess, "connectionsElsewhere">;
  private readonly loggedAtMs = new Map<Refusal, number>();
  private limits!: Config["limits"];
  private balancers: BlockList | undefined;
  /** A token bucket that holds one second's worth, and at least one: a worker's share may be less. */
  private allowance = { connections: Infinity, atMs: 0 };

  constructor(config: GateConfig, log: Log, process: Gate["process"] = ONLY_PROCESS) {
    this.log = log;
    this.process = process;
    this.configure(config);
  }

  /** Applies to connections that come later. None that is open is closed. */
  configure({ limits, proxyProtocol }: GateConfig): void {
    this.limits = limits;
    this.balancers = proxyProtocol && networkList(proxyProtocol.from);
  }

  createServer(serve: Serve): Server {
    return createServer({ noDelay: true }, (socket) => {
      socket.on("error", () => {});
      const { remoteAddress: host, remotePort: port } = socket;
      // A health check may have reset the connection already.
      if (host === undefined || port === undefined) return void socket.destroy();
      const peer = originOf({ host, port });
      const open = this.open + this.process.connectionsElsewhere;
      if (open >= this.limits.connections) return this.refuse(socket, peer, "limit");
      this.open++;
      socket.once("close", () => this.open--);
      this.awaitClient(socket, peer, this.balancers?.check(host, familyOf(host)) ?? false, serve);
    });
  }

  /** A health check ends before a client's first byte, so it is not logged and spends none of the rate. */
  private awaitClient(socket: Socket, peer: Origin, isBalancer: boolean, serve: Serve): void {
    let origin = isBalancer ? undefined : peer;
    let received: Buffer = Buffer.alloc(0);
    const deadline = setTimeout(() => socket.destroy(), HANDSHAKE_MS);
    socket.once("close", () => clearTimeout(deadline));

    const onReadable = (): void => {
      const chunk = socket.read() as Buffer | null;
      if (!chunk) return;
      received = Buffer.concat([received, chunk]);
      if (!origin) {
        const header = readProxyHeader(received);
        if (header === "incomplete") return;
        if (header === "absent") return this.refuse(socket, peer, "proxy_header_missing");
        if (header === "malformed") return this.refuse(socket, peer, "proxy_header_malformed");
        const source = header.source ? originOf(header.source) : { ...peer, loopback: false };
        // Another machine's loopback is not this one's.
        origin = { ...source, loopback: source.loopback && peer.loopback };
        received = received.subarray(header.sizeBytes);
        if (received.length === 0) return;
      } else if (!isBalancer && typeof readProxyHeader(received) === "object") {
        return this.refuse(socket, peer, "proxy_header_unlisted");
      }
      if (!this.spendAllowance()) return this.refuse(socket, origin, "rate");
      clearTimeout(deadline);
      socket.off("readable", onReadable).unshift(received);
      received = Buffer.alloc(0);
      serve(socket, origin);
    };
    socket.on("readable", onReadable);
  }

  private spendAllowance(): boolean {
    const perSecond = this.limits.connectionsPerSecond;
    if (perSecond === undefined) return true;
    const atMs = performance.now();
    const earned = ((atMs - this.allowance.atMs) / 1000) * perSecond;
    const connections = Math.min(Math.max(perSecond, 1), this.allowance.connections + earned);
    if (connections < 1) return false;
    this.allowance = { connections: connections - 1, atMs };
    return true;
  }

  private refuse(socket: Socket, { address }: Origin, cause: Refusal): void {
    socket.destroy();
    const total = ++this.refused[cause];
    const nowMs = performance.now();
    if (nowMs - (this.loggedAtMs.get(cause) ?? -Infinity) < LOG_INTERVAL_MS) return;
    this.loggedAtMs.set(cause, nowMs);
    this.log.warn({ address, reason: REFUSALS[cause], total }, "connection refused");
  }
}

/** Hands a connected socket to the core. */
export function admit(hub: Hub, socket: Socket, origin: Origin): Client {
  const transport = new SocketTransport(socket);
  const client = hub.accept(transport, origin);
  transport.bind(client);
  client.passOn = (first) => new Passthrough(hub, client, socket, first);
  feed(socket, client);
  return client;
}

function originOf({ host, port }: Address): Origin {
  const plain = host.replace(/^::ffff:(?=\d+\.)/, "");
  return {
    address: formatAddress({ host: plain, port }),
    loopback: plain === "::1" || plain.startsWith("127."),
  };
}

function familyOf(host: string): "ipv4" | "ipv6" {
  return isIPv6(host) ? "ipv6" : "ipv4";
}

function networkList(networks: readonly string[]): BlockList {
  const list = new BlockList();
  for (const network of networks) {
    const [host = "", prefix] = network.split("/");
    if (prefix === undefined) list.addAddress(host, familyOf(host));
    else list.addSubnet(host, Number(prefix), familyOf(host));
  }
  return list;
}
