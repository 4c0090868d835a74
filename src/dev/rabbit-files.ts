/** The files and environment of one local broker. Everything it reads or writes is inside its folder. */

import { createHash, randomBytes } from "node:crypto";
import { mkdir, rm, writeFile } from "node:fs/promises";
import { join } from "node:path";

/** An administrator that, unlike `guest`, may connect from another network namespace. */
export const ADMIN = { username: "warren", password: "warren-secret" } as const;

export interface RabbitPorts {
  readonly amqp: number;
  readonly management: number;
  readonly distribution: number;
  readonly epmd: number;
}

export interface RabbitSettings {
  readonly erlangName: string;
  readonly dir: string;
  readonly host: string;
  readonly ports: RabbitPorts;
  readonly cookie: string;
  readonly plugins: readonly string[];
  readonly extraConfig: string | undefined;
  readonly proxyProtocol: boolean;
  readonly erlangFlags: string;
  /** The Erlang name of the broker whose cluster a new one joins. */
  readonly clusterSeed: string | undefined;
}

/** One scheduler that never spins, since many brokers share the machine. */
const EMULATOR = "+S 1:1 +SDcpu 1:1 +SDio 4 +sbwt none +sbwtdcpu none +sbwtdio none";
const LOOPBACK_DISTRIBUTION = "-kernel inet_dist_use_interface {127,0,0,1}";

export function rabbitEnvironment({
  erlangName,
  erlangFlags,
  dir,
  ports,
}: RabbitSettings): Record<string, string> {
  return {
    HOME: dir,
    LANG: "C.UTF-8",
    // Read by every emulator, including those that the broker starts.
    ERL_ZFLAGS: `${EMULATOR} ${LOOPBACK_DISTRIBUTION} -start_epmd false`,
    ERL_EPMD_ADDRESS: "127.0.0.1",
    ERL_EPMD_PORT: String(ports.epmd),
    ERL_CRASH_DUMP_SECONDS: "0",
    // Makes the script become the broker instead of its parent, so that signals reach the broker.
    RUNNING_UNDER_SYSTEMD: "true",
    RABBITMQ_NODENAME: erlangName,
    RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS: erlangFlags,
    RABBITMQ_DIST_PORT: String(ports.distribution),
    RABBITMQ_CONF_ENV_FILE: join(dir, "rabbitmq-env.conf"),
    RABBITMQ_CONFIG_FILE: join(dir, "rabbitmq.conf"),
    RABBITMQ_ADVANCED_CONFIG_FILE: join(dir, "advanced.config"),
    RABBITMQ_ENABLED_PLUGINS_FILE: join(dir, "enabled_plugins"),
    RABBITMQ_MNESIA_BASE: join(dir, "data"),
    RABBITMQ_LOG_BASE: dir,
    RABBITMQ_LOGS: join(dir, "rabbit.log"),
    RABBITMQ_PID_FILE: join(dir, "pid"),
    RABBITMQ_SCHEDULER_BIND_TYPE: "u",
    RABBITMQ_MAX_NUMBER_OF_PROCESSES: "262144",
    RABBITMQ_CTL_DIST_PORT_MIN: "0",
    RABBITMQ_CTL_DIST_PORT_MAX: "0",
  };
}

/** Logins are loaded only into a new broker: loading them again would undo changes made since. */
export async function writeRabbitFiles(settings: RabbitSettings, isNew: boolean): Promise<void> {
  const { dir, host, ports, cookie, plugins, extraConfig, clusterSeed } = settings;
  const write = (name: string, text: string): Promise<void> =>
    writeFile(join(dir, name), text, { mode: 0o600 });
  await mkdir(dir, { recursive: true, mode: 0o700 });

  const rabbit = [`{tcp_listeners, [{"${host}", ${ports.amqp}}]}`];
  if (settings.proxyProtocol) rabbit.push("{proxy_protocol, true}");
  if (clusterSeed) rabbit.push(`{cluster_nodes, {['${clusterSeed}'], disc}}`);
  else if (isNew) rabbit.push(`{load_definitions, "logins.json"}`);
  const management = `{tcp_config, [{ip, "${host}"}, {port, ${ports.management}}]}`;
  await write(
    "advanced.config",
    `[{rabbit, [${rabbit.join(", ")}]}, {rabbitmq_management, [${management}]}].\n`,
  );
  // Having a rabbitmq.conf at all makes the broker compile every plugin's schema as it starts.
  if (extraConfig === undefined) await rm(join(dir, "rabbitmq.conf"), { force: true });
  else await write("rabbitmq.conf", `${extraConfig}\n`);
  await write("enabled_plugins", `[${plugins.join(", ")}].\n`);
  await write(".erlang.cookie", cookie);
  await write("logins.json", JSON.stringify(logins()));
}

function logins(): object {
  const users = [{ username: "guest", password: "guest" }, ADMIN];
  return {
    vhosts: [{ name: "/" }],
    users: users.map(({ username, password }) => ({
      name: username,
      password_hash: passwordHash(password),
      hashing_algorithm: "rabbit_password_hashing_sha256",
      tags: "administrator",
    })),
    permissions: users.map(({ username }) => ({
      user: username,
      vhost: "/",
      configure: ".*",
      write: ".*",
      read: ".*",
    })),
  };
}

function passwordHash(password: string): string {
  const salt = randomBytes(4);
  return Buffer.concat([salt, createHash("sha256").update(salt).update(password).digest()]).toString(
    "base64",
  );
}
