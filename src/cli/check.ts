import type { Command } from "commander";
import type { Finding } from "../check/finding.ts";
import { printable } from "../support/text.ts";
import { example } from "./options.ts";

const MARKS = { ok: "ok  ", warning: "WARN", problem: "FAIL" } as const;

export function addCheck(program: Command): void {
  program
    .command("check")
    .summary("check a config and try its nodes")
    .description(
      "Validate a config, then try each node's AMQP port, management API, login, permissions, version " +
        "and drift. For a node that has not joined, list what would be copied and translated. " +
        "It changes nothing, and exits with 1 if anything fails.",
    )
    .requiredOption("-c, --config <file>", "the YAML config")
    .option("--offline", "check only the config and its files")
    .option("--json", "print JSON")
    .addHelpText("after", example("warren check --config warren.yaml"))
    .action(async (options: { config: string; offline?: boolean; json?: boolean }) => {
      const { checkConfig } = await import("../check/check.ts");
      const findings = await checkConfig(options.config, options.offline === true);
      console.log(
        options.json ? JSON.stringify(findings, null, 2) : report(findings).map(printable).join("\n"),
      );
      if (findings.some(({ level }) => level === "problem")) process.exitCode = 1;
    });
}

function report(findings: readonly Finding[]): string[] {
  const lines = [...new Set(findings.map(({ subject }) => subject))].flatMap((subject) => [
    subject,
    ...findings
      .filter((finding) => finding.subject === subject)
      .flatMap(({ level, message, details = [] }) => [
        `  ${MARKS[level]}  ${message}`,
        ...details.map((detail) => `          ${detail}`),
      ]),
  ]);
  const tally = (["problem", "warning"] as const).map((level) => {
    const total = findings.filter((finding) => finding.level === level).length;
    return `${total || "no"} ${level}${total === 1 ? "" : "s"}`;
  });
  return [...lines, "", `Found ${tally.join(" and ")}.`];
}
