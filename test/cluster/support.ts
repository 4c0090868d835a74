import { writeFileSync } from "node:fs";
import { join } from "node:path";
import { connect } from "amqplib";
import { Child } from "../../src/dev/child.ts";
import { obtainProgram } from "../../src/dev/debian-packages.ts";
import { afterTest } from "../fleet/harness.ts";
import { ADMIN, onCleanup, type Rabbit, reservePort, tempDir, until, type Warren } from "../support/index.ts";

/** A broker that rejoins a cluster on a loaded machine can keep the others busy for seconds. */
export const PATIENT = { downAfter: "10s", slowAfter: "10s" };

export async function usedBrokers(warren: Warren): Promise<boolean[]> {
  return (await warren.nodes())[0].brokers.map(({ alive }) => alive);
}

export function untilAllUsed(warren: Warren) {
  return until(async () => (await usedBrokers(warren)).every(Boolean));
}

export function untilBalanced(warren: Warren) {
  return until(() => warren.logs.some(({ msg }) => /is a cluster behind one address/.test(msg)));
}

/** A client whose links carry its name, and that keeps why it was closed. */
export async function namedClient(url: string, name: string) {
  const connection = await connect(url, { noDelay: true, clientProperties: { connection_name: name } });
  afterTest(() => connection.close().catch(() => {}));
  const channel = (await connection.createChannel()).on("error", () => {});
  const client = { name, channel, closed: undefined as string | undefined };
  connection.on("error", () => {}).on("close", (error) => (client.closed = String(error?.message)));
  return client;
}

/** The link of each client whose name starts so, once the cluster lists exactly that many. */
export function linksOf(broker: Rabbit, prefix: string, count: number) {
  return until(
    async () => {
      const rows = await broker.api<any[]>("GET", "/connections?columns=name,node,user_provided_name");
      const own = rows.filter((row) => row.user_provided_name?.startsWith(prefix));
      const links = own.map(({ name, node, user_provided_name: client }) => ({ client, node, socket: name }));
      return own.length === count && (links as { client: string; node: string; socket: string }[]);
    },
    { intervalMs: 250 },
  );
}

/** HAProxy, which checks each broker by its AMQP greeting. Resolves to its URL. */
export async function startBalancer(
  brokers: { name: string; port: number; options?: string }[],
  serverOptions = "",
) {
  const { path, env } = await obtainProgram("haproxy", ["haproxy"]);
  const [port, file] = [await reservePort(), join(tempDir(), "haproxy.cfg")];
  const lines = [
    "defaults\n  mode tcp\n  timeout connect 1s\n  timeout client 1h\n  timeout server 1h\n  maxconn 1000",
    "  retries 3\n  option redispatch 1",
    `listen amqp\n  bind 127.0.0.1:${port}\n  balance leastconn\n  option tcp-check`,
    "  tcp-check send-binary 414d515000000901\n  tcp-check expect string RabbitMQ",
    `  default-server check ${serverOptions}`,
    ...brokers.map(({ name, port: to, options = "" }) => `  server ${name} 127.0.0.1:${to} ${options}`),
  ];
  writeFileSync(file, `${lines.join("\n")}\n`);
  const child = new Child([path, "-db", "-f", file], { env: { ...process.env, ...env } });
  onCleanup(() => child.kill());
  return `amqp://${ADMIN.username}:${ADMIN.password}@127.0.0.1:${port}`;
}
