import type { Command } from "commander";
import type { Finding } from "../check/finding.ts";
import type { Dependents } from "../core/publish/uses.ts";
import { UserError } from "../support/errors.ts";
import { type AdminOptions, adminCommand, callAdmin, show } from "./admin-client.ts";
import { linesOf } from "./check.ts";
import { example } from "./options.ts";

export function addLeave(program: Command): void {
  adminCommand(program, "leave")
    .summary("list what still depends on Warren, and remove it from the nodes")
    .description(
      "List the clients that would fail straight against the home, with what each must change, and what " +
        "Warren keeps on the nodes. With --yes, once every proxy has stopped, remove all of that which can go.",
    )
    .option("-c, --config <file>", "the YAML config; without it, only clients are listed")
    .option("--yes", "remove Warren's own objects from the nodes")
    .addHelpText("after", example("warren leave --config warren.yaml"))
    .action(async (options: AdminOptions & { config?: string; yes?: boolean }, command: Command) => {
      if (options.yes && !options.config) throw new UserError("--yes needs --config, which names the nodes");
      const { describeDependents, leaveNodes } = await import("../check/leave.ts");
      const { loadConfig } = await import("../config/config.ts");
      const config = options.config === undefined ? undefined : await loadConfig(options.config);
      if (config?.adminToken) process.env["WARREN_ADMIN_TOKEN"] ??= config.adminToken;
      const isGiven = command.getOptionValueSource("admin") !== "default";
      const admin = config && !isGiven ? config.admin : options.admin;
      const findings = await callAdmin<Dependents>({ ...options, admin }, "GET", "/api/dependents").then(
        (dependents) => {
          if (options.yes) throw new UserError("a proxy is still running: stop every proxy first");
          return describeDependents(dependents);
        },
        (error: unknown): Finding[] => {
          if (!config || !(error instanceof UserError)) throw error;
          const message = `only a running proxy knows them, and ${error.message}`;
          return options.yes ? [] : [{ subject: "clients", level: "warning", message }];
        },
      );
      if (config) findings.push(...(await leaveNodes(config, options.yes === true)));
      show(options, findings, ...linesOf(findings));
    });
}
