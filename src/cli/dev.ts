import { join, resolve } from "node:path";
import { type Command, Option } from "commander";
import { dataDir } from "../dev/folders.ts";
import type { Address } from "../support/address.ts";
import { addressOption, example, integerOption } from "./options.ts";

const MAX_NODES = 16;

export interface DevOptions {
  readonly nodes: number;
  readonly listen: Address;
  readonly admin: Address;
  readonly dir: string;
  readonly cluster?: boolean;
  readonly demo?: boolean;
  readonly tls?: Address;
}

export function addDev(program: Command): void {
  const address = (flag: string, description: string, text: string): Option =>
    new Option(`${flag} <address>`, description).argParser(addressOption).default(addressOption(text), text);

  program
    .command("dev")
    .summary("run local RabbitMQ nodes, the proxy and the dashboard")
    .description(
      "Run real RabbitMQ nodes on this machine behind the proxy. Ctrl-C stops them; their data is kept.",
    )
    .option("--nodes <count>", "how many nodes", integerOption(1, MAX_NODES), 3)
    .addOption(
      new Option("--cluster", "run one node: a cluster of three brokers, for quorum queues").conflicts(
        "nodes",
      ),
    )
    .option("--demo", "send traffic, and add buttons that kill, freeze and revive nodes")
    .addOption(address("--listen", "where AMQP clients connect", "127.0.0.1:5672"))
    .addOption(
      new Option("--tls [address]", "also listen with mutual TLS, from a CA made for it")
        .preset("127.0.0.1:5671")
        .argParser(addressOption),
    )
    .addOption(
      address("--admin", "where the dashboard, the API and the metrics are served", "127.0.0.1:15680"),
    )
    .option(
      "--dir <folder>",
      "where the nodes keep their data",
      (text) => resolve(text),
      join(dataDir(), "dev"),
    )
    .addHelpText(
      "after",
      example(
        "warren dev --demo",
        "warren dev --cluster --demo",
        "warren dev --nodes 2 --listen 5673 --dir ./data",
      ),
    )
    .action(async (options: DevOptions) => (await import("./dev-run.ts")).runDev(options));
}
