import type { Command } from "commander";
import { countOf, type Finding, verdictsOf } from "../check/finding.ts";
import { printable } from "../support/text.ts";
import { example } from "./options.ts";

const MARKS = { ok: "ok  ", warning: "WARN", problem: "FAIL" } as const;

export function addCheck(program: Command): void {
  program
    .command("check")
    .summary("check a config and try its nodes")
    .description(
      "Validate a config, then try each node's AMQP port, management API, login, permissions, version " +
        "and drift. Give a verdict for each vhost, and list what a move would copy, translate and change. " +
        "It changes nothing, and exits with 1 if anything fails.",
    )
    .requiredOption("-c, --config <file>", "the YAML config")
    .option("--offline", "check only the config and its files")
    .option("--json", "print JSON")
    .addHelpText("after", example("warren check --config warren.yaml"))
    .action(async (options: { config: string; offline?: boolean; json?: boolean }) => {
      const { checkConfig } = await import("../check/check.ts");
      const findings = await checkConfig(options.config, options.offline === true);
      const all = [...verdictsOf(findings), ...findings];
      const tally = (["problem", "warning"] as const).map((level) =>
        countOf(findings.filter((finding) => finding.level === level).length, level),
      );
      const lines = [...linesOf(all), "", `Found ${tally.join(" and ")}.`];
      console.log(options.json ? JSON.stringify(all, null, 2) : lines.map(printable).join("\n"));
      if (findings.some(({ level }) => level === "problem")) process.exitCode = 1;
    });
}

export function linesOf(findings: readonly Finding[]): string[] {
  return [...new Set(findings.map(({ subject }) => subject))].flatMap((subject) => [
    subject,
    ...findings
      .filter((finding) => finding.subject === subject)
      .flatMap(({ level, message, details = [] }) => [
        `  ${MARKS[level]}  ${message}`,
        ...details.map((detail) => `          ${detail}`),
      ]),
  ]);
}
