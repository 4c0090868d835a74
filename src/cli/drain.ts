import { setTimeout as sleep } from "node:timers/promises";
import { type Command, Option } from "commander";
import type { BrokerDrained } from "../fleet/brokers/drain.ts";
import { linesOf } from "../fleet/brokers/report.ts";
import type { NodeStatus } from "../fleet/fleet.ts";
import type { DrainProgress } from "../fleet/drain-progress.ts";
import { UserError } from "../support/errors.ts";
import { printable } from "../support/text.ts";
import { adminCommand, type AdminOptions, callAdmin, nodePath, show } from "./admin-client.ts";
import { example } from "./options.ts";

const POLL_MS = 500;
const QUEUES_SHOWN = 3;
/** The proxy gives up by itself once nothing moves. */
const BROKER_TIMEOUT_MS = 3_600_000;

interface DrainOptions extends AdminOptions {
  readonly move?: boolean;
  readonly carryDelays?: boolean;
  readonly leaveOutsiders?: boolean;
  readonly vhost?: string;
  readonly to?: string;
  readonly broker?: string;
}

export function brokerOption(description: string): Option {
  return new Option("--broker <host:port>", description).conflicts([
    "vhost",
    "to",
    "move",
    "carryDelays",
    "leaveOutsiders",
  ]);
}

export function brokerPath(name: string, verb: string, broker: string): string {
  return nodePath(name, `${verb}?${String(new URLSearchParams({ broker }))}`);
}

async function drainBroker(options: AdminOptions, name: string, broker: string): Promise<void> {
  const drained = await callAdmin<BrokerDrained>(
    options,
    "POST",
    brokerPath(name, "drain", broker),
    BROKER_TIMEOUT_MS,
  );
  const lines = linesOf(drained).map((line) => `  ${line}`);
  const verdict = lines.length > 0 ? "can be stopped, but:" : "can be stopped, and no client will be closed.";
  show(options, drained, `Broker ${broker} ${verdict}`, ...lines);
  if (drained.silent.length > 0) process.exitCode = 1;
}

export function addDrain(program: Command): void {
  adminCommand(program, "drain")
    .summary("hand a node's publishes over in order, and wait until it is empty")
    .description(
      "Hand a node's publishes over in order, and return when it is empty. Ctrl-C leaves it draining.",
    )
    .argument("<node>")
    .option("--move", "carry messages that no one consumes to the same queues on the new node")
    .option(
      "--carry-delays",
      "as --move, and also carry those that wait to be dead-lettered, which makes them late",
    )
    .option("--leave-outsiders", "do not wait for clients that bypass Warren, which then get nothing")
    .option("--vhost <name>", "drain only this vhost")
    .option("--to <node>", "the node that takes over")
    .addOption(
      brokerOption("move clients off this broker of the node's cluster, and return when it can be stopped"),
    )
    .addHelpText(
      "after",
      example(
        "warren drain a",
        "warren drain a --move",
        "warren drain old --vhost billing --to new --move",
        "warren drain main --broker rabbit-1:5672",
      ),
    )
    .action(async (name: string, options: DrainOptions) => {
      if (options.broker !== undefined) return drainBroker(options, name, options.broker);
      const { vhost, to, move, carryDelays, leaveOutsiders } = options;
      const settings = { vhost, to, move, carryDelays, leaveOutsiders };
      const progress = (node: NodeStatus): DrainProgress | undefined =>
        vhost === undefined
          ? node.drain
          : node.vhostDrains.find((each) => each.vhost === vhost && !each.returning);
      const node = await runAndFollow(options, name, "drain", settings, (now) => {
        if (vhost === undefined ? !now.draining : !progress(now))
          throw new UserError(`node ${name} was undrained before it was empty`);
        if (progress(now)?.missing) throw new UserError(printable(progress(now)!.problem!));
        if (vhost === undefined && now.home) return "still the home, until another node is up";
        if (now.state === "down" || now.state === "syncing")
          return `is ${now.state} (${now.reason}); waiting for it`;
        return progress(now)?.drained ? undefined : describe(progress(now));
      });
      const moved = progress(node)?.moved ? ` ${progress(node)!.moved} messages were moved.` : "";
      const done =
        vhost === undefined
          ? "is drained and can be switched off"
          : `holds nothing more of vhost ${JSON.stringify(vhost)}`;
      show(options, node, `Node ${name} ${done}.${moved}`);
    });
}

/** Gives a command, and then prints each new line of progress until there is none. */
export async function runAndFollow(
  options: AdminOptions,
  name: string,
  verb: string,
  settings: Record<string, string | boolean | undefined>,
  progressOf: (node: NodeStatus) => string | undefined,
): Promise<NodeStatus> {
  const given = Object.entries(settings).flatMap<[string, string]>(([key, value]) =>
    value === undefined ? [] : [[key, String(value)]],
  );
  const path = nodePath(name, given.length > 0 ? `${verb}?${String(new URLSearchParams(given))}` : verb);
  let node: NodeStatus | undefined = await callAdmin<NodeStatus>(options, "POST", path);
  for (let shown, line = progressOf(node); line !== undefined; line = progressOf(node)) {
    // Standard output is kept for the result.
    if (line !== shown) console.error(printable(`${name}: ${line}`));
    shown = line;
    await sleep(POLL_MS);
    node = (await callAdmin<NodeStatus[]>(options, "GET", "/api/nodes")).find((other) => other.name === name);
    if (!node) throw new UserError(`node ${name} was removed from the config`);
  }
  return node;
}

function describe(drain: DrainProgress | undefined): string {
  if (!drain) return "counting its messages";
  if (drain.problem) return drain.problem;
  if (drain.queues.length === 0)
    return drain.handedOver ? "empty; making sure that it stays so" : "handing its publishes over";
  const queues = drain.queues
    .slice(0, QUEUES_SHOWN)
    .map(({ vhost, name, ready, unacked, counted, note, remedy }) => {
      const counts = counted ? `${ready} ready, ${unacked} unacked` : "not answering";
      const why = note ? ` (${note}${remedy ? `: ${remedy}` : ""})` : "";
      return `${JSON.stringify(name)}${vhost === "/" ? "" : ` in ${JSON.stringify(vhost)}`} ${counts}${why}`;
    });
  return `${drain.messages} messages left${drain.moved > 0 ? `, ${drain.moved} moved` : ""}: ${queues.join("; ")}`;
}
