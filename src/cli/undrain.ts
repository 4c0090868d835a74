import type { Command } from "commander";
import { adminCommand, type AdminOptions, callAdmin, show } from "./admin-client.ts";
import { brokerOption, brokerPath, runAndFollow } from "./drain.ts";
import { example } from "./options.ts";

export function addUndrain(program: Command): void {
  adminCommand(program, "undrain")
    .summary("let a drained node take publishes again")
    .description(
      "Let a drained node take publishes again. A vhost moves back in order, the way that it left.",
    )
    .argument("<node>")
    .option("--vhost <name>", "undo only the drain of this vhost")
    .addOption(brokerOption("let new clients use this broker of the node's cluster again"))
    .addHelpText("after", example("warren undrain a", "warren undrain old --vhost billing"))
    .action(async (name: string, options: AdminOptions & { vhost?: string; broker?: string }) => {
      const { vhost, broker } = options;
      if (broker !== undefined) {
        const status = await callAdmin(options, "POST", brokerPath(name, "undrain", broker));
        return show(options, status, `Broker ${broker} takes new clients again.`);
      }
      const node = await runAndFollow(options, name, "undrain", { vhost }, ({ vhostDrains }) => {
        const back = vhostDrains.find((each) => each.returning && (vhost ?? each.vhost) === each.vhost);
        return (
          back &&
          `vhost ${JSON.stringify(back.vhost)} is moving back: ${back.problem ?? `${back.moved} messages moved`}`
        );
      });
      const what =
        vhost === undefined ? "is undrained" : `takes publishes of vhost ${JSON.stringify(vhost)} again`;
      const state =
        node.state === "syncing"
          ? "syncing. It takes publishes once `warren status` shows it up"
          : `${node.state}${node.reason && `: ${node.reason}`}`;
      show(options, node, `Node ${name} ${what}, and is ${state}.`);
    });
}
