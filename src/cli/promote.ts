import type { Command } from "commander";
import type { NodeStatus } from "../fleet/fleet.ts";
import { adminCommand, type AdminOptions, callAdmin, nodePath, show } from "./admin-client.ts";
import { example } from "./options.ts";

export function addPromote(program: Command): void {
  adminCommand(program, "promote")
    .summary("make a node the home")
    .description("Make a node the home. If it is stale, sync undoes on the others what it never saw.")
    .argument("<node>")
    .addHelpText("after", example("warren promote b"))
    .action(async (name: string, options: AdminOptions) => {
      const node = await callAdmin<NodeStatus>(options, "POST", nodePath(name, "promote"));
      show(options, node, `Node ${name} is the home.`);
    });
}
