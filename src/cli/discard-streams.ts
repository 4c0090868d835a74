import type { Command } from "commander";
import type { Discard } from "../fleet/streams.ts";
import { UserError } from "../support/errors.ts";
import { adminCommand, type AdminOptions, callAdmin, nodePath, show } from "./admin-client.ts";
import { example } from "./options.ts";

export function addDiscardStreams(program: Command): void {
  adminCommand(program, "discard-streams")
    .summary("give up the streams of a node that is drained or down")
    .description(
      "Give up the messages in the streams of a node that is being drained or is down. The streams begin " +
        "again on another node, empty and from offset 0.",
    )
    .argument("<node>")
    .option("--yes", "do it; without this, only list what would be lost")
    .addHelpText("after", example("warren discard-streams a", "warren discard-streams a --yes"))
    .action(async (name: string, options: AdminOptions & { yes?: boolean }) => {
      const verb = options.yes ? "discard-streams?yes=true" : "discard-streams";
      const result = await callAdmin<Discard>(options, "POST", nodePath(name, verb));
      const lines = result.streams.map(
        (each) =>
          `  ${JSON.stringify(each.name)} in vhost ${JSON.stringify(each.vhost)}: ${each.messages} messages`,
      );
      const lead = `Node ${name} ${result.discarded ? "gave up" : "would give up"}`;
      show(
        options,
        result,
        lines.length > 0 ? `${lead}:` : `${lead} no messages that were counted.`,
        ...lines,
      );
      if (result.discarded) return;
      throw new UserError(`nothing was changed: \`warren discard-streams ${name} --yes\` goes ahead`);
    });
}
