import type { Command } from "commander";
import type { Adoption } from "../fleet/fleet.ts";
import { UserError } from "../support/errors.ts";
import { adminCommand, type AdminOptions, callAdmin, nodePath, show } from "./admin-client.ts";
import { example } from "./options.ts";

export function addAdopt(program: Command): void {
  adminCommand(program, "adopt")
    .summary("let a node with contents of its own join")
    .description("Let a node with contents of its own join, by making it like the home.")
    .argument("<node>")
    .option("--yes", "do it; without this, only list what would be removed")
    .addHelpText("after", example("warren adopt c", "warren adopt c --yes"))
    .action(async (name: string, options: AdminOptions & { yes?: boolean }) => {
      const adoption = await callAdmin<Adoption>(
        options,
        "POST",
        nodePath(name, options.yes ? "adopt?yes=true" : "adopt"),
      );
      const { adopted, removes } = adoption;
      const lead = adopted ? `Node ${name} is adopted. Sync removes` : `Adopting node ${name} would remove`;
      const list = [
        `${lead} or overwrite${adopted ? "s" : ""}:`,
        ...removes.map((what) => `  ${what}`),
        "A queue that holds messages is unbound and kept.",
      ];
      show(options, adoption, ...(removes.length > 0 ? list : [`${lead} nothing.`]));
      if (!adopted) throw new UserError(`nothing was changed: \`warren adopt ${name} --yes\` goes ahead`);
    });
}
