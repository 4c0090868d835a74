import type { NodeStatus } from "../fleet/fleet.ts";
import { adminCommand, type AdminOptions, callAdmin, nodePath, show } from "./admin-client.ts";
import { example } from "./options.ts";

export const promoteCommand = adminCommand("promote")
  .description("Make a node the home. If it is stale, sync undoes on the others what it never saw.")
  .argument("<node>")
  .addHelpText("after", example("warren promote b"))
  .action(async (name: string, options: AdminOptions) => {
    const node = await callAdmin<NodeStatus>(options, "POST", nodePath(name, "promote"));
    show(options, node, `Node ${name} is the home.`);
  });
