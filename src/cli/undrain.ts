import type { Command } from "commander";
import type { NodeStatus } from "../fleet/fleet.ts";
import { adminCommand, type AdminOptions, callAdmin, nodePath, show } from "./admin-client.ts";
import { example } from "./options.ts";

export function addUndrain(program: Command): void {
  adminCommand(program, "undrain")
    .summary("let a drained node take publishes again")
    .description("Let a drained node take publishes again.")
    .argument("<node>")
    .addHelpText("after", example("warren undrain a"))
    .action(async (name: string, options: AdminOptions) => {
      const node = await callAdmin<NodeStatus>(options, "POST", nodePath(name, "undrain"));
      show(
        options,
        node,
        `Node ${name} is undrained, and is ${node.state}${node.reason && `: ${node.reason}`}.`,
      );
    });
}
