import { setTimeout as sleep } from "node:timers/promises";
import type { Command } from "commander";
import type { NodeStatus } from "../fleet/fleet.ts";
import { UserError } from "../support/errors.ts";
import { printable } from "../support/text.ts";
import { adminCommand, type AdminOptions, callAdmin, nodePath, show } from "./admin-client.ts";
import { example } from "./options.ts";

const POLL_MS = 500;
const QUEUES_SHOWN = 3;

export function addDrain(program: Command): void {
  adminCommand(program, "drain")
    .summary("stop publishes to a node and wait until it is empty")
    .description("Stop publishes to a node, and return when it is empty. Ctrl-C leaves it draining.")
    .argument("<node>")
    .option("--move", "carry messages that no one consumes to the same queues on the home")
    .addHelpText("after", example("warren drain a", "warren drain a --move"))
    .action(async (name: string, options: AdminOptions & { move?: boolean }) => {
      const path = nodePath(name, options.move ? "drain?move=true" : "drain");
      let node: NodeStatus | undefined = await callAdmin<NodeStatus>(options, "POST", path);
      for (let shown = ""; node.state !== "drained";) {
        const line = progressOf(node, options.move === true);
        // Standard output is kept for the result.
        if (line !== shown) console.error(printable(line));
        shown = line;
        await sleep(POLL_MS);
        node = (await callAdmin<NodeStatus[]>(options, "GET", "/api/nodes")).find(
          (other) => other.name === name,
        );
        if (!node) throw new UserError(`node ${name} was removed from the config`);
        if (!node.draining) throw new UserError(`node ${name} was undrained before it was empty`);
      }
      const moved = node.drain?.moved ? ` ${node.drain.moved} messages were moved to the home.` : "";
      show(options, node, `Node ${name} is drained and can be switched off.${moved}`);
    });
}

function progressOf({ name, state, reason, drain, home }: NodeStatus, moving: boolean): string {
  if (home) return `${name}: still the home, until another node is up`;
  if (state !== "draining") return `${name}: takes no publishes, but is ${state} (${reason}); waiting for it`;
  if (!drain) return `${name}: takes no publishes; counting its messages`;
  if (drain.problem) return `${name}: ${drain.problem}`;
  if (drain.queues.length === 0) return `${name}: empty; making sure that it stays so`;
  const queues = drain.queues
    .slice(0, QUEUES_SHOWN)
    .map(({ vhost, name: queue, ready, unacked, counted, note }) => {
      const counts = counted ? `${ready} ready, ${unacked} unacked` : "not answering";
      return `${JSON.stringify(queue)}${vhost === "/" ? "" : ` in ${JSON.stringify(vhost)}`} ${counts}${note ? ` (${note})` : ""}`;
    });
  const end = moving ? `${drain.moved} moved` : "--move carries what no one consumes";
  return `${name}: ${drain.messages} messages left: ${queues.join("; ")}; ${end}`;
}
