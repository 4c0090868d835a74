import type { Command } from "commander";
import type { LoopFailure, NodeDrift, NodeStatus } from "../fleet/fleet.ts";
import type { CertificateStatus } from "../proxy/tls.ts";
import { adminCommand, type AdminOptions, callAdmin, show } from "./admin-client.ts";
import { certificateLines } from "./certs-status.ts";
import { example } from "./options.ts";

interface FleetStatus {
  readonly ready: boolean;
  readonly reason: string;
  readonly nodes: readonly NodeStatus[];
  readonly drift: readonly NodeDrift[];
  readonly failures: readonly LoopFailure[];
}

export function addStatus(program: Command): void {
  adminCommand(program, "status")
    .summary("show each node's state")
    .description("Show each node's state and which is the home. Exits with 1 if clients cannot be served.")
    .addHelpText("after", example("warren status", "warren status --admin proxy-1:15680 --json"))
    .action(async (options: AdminOptions) => {
      const { ready, reason, nodes, drift, failures } = await callAdmin<FleetStatus>(
        options,
        "GET",
        "/api/fleet",
      );
      const certificates = await callAdmin<CertificateStatus[]>(options, "GET", "/api/certificates");
      const rows = nodes.map((node) => [
        node.name,
        node.state +
          (node.home ? " (home)" : node.draining && !node.state.startsWith("drain") ? " (drained)" : ""),
        node.address,
        String(node.messages ?? "-"),
        node.reason,
      ]);
      show(
        options,
        nodes,
        ...table([["NODE", "STATE", "ADDRESS", "MESSAGES", "REASON"], ...rows]),
        ...certificates.flatMap(certificateLines),
        ...drift.flatMap(({ node, differences }) => differences.map((what) => `On node ${node}, ${what}`)),
        ...failures.flatMap(({ failing, message }) => (failing ? [`Degraded: ${message}`] : [])),
        ...(ready ? [] : [`Not serving: ${reason}`]),
      );
      if (!ready) process.exitCode = 1;
    });
}

function table(rows: readonly string[][]): string[] {
  const width = (column: number): number => Math.max(...rows.map((row) => row[column]!.length));
  return rows.map((row) =>
    row
      .map((cell, column) => cell.padEnd(width(column)))
      .join("  ")
      .trimEnd(),
  );
}
