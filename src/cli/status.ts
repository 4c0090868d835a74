import { type Command, Option } from "commander";
import { drainsOf } from "../admin/drain-facts.ts";
import type { Service } from "../admin/health.ts";
import { describeTarget, type Listing } from "../admin/listing.ts";
import { type CountedNode, drainMark, shownState, staleAgeMs } from "../admin/node-facts.ts";
import type { Overview } from "../admin/overview.ts";
import type { ClientRow, ProxyRow } from "../admin/proxies/proxies.ts";
import { processName, proxyState, proxyTrouble } from "../admin/proxy-facts.ts";
import type { NodeDrift } from "../fleet/fleet.ts";
import { describeOutsider } from "../fleet/outsider-text.ts";
import type { CertificateStatus } from "../proxy/tls.ts";
import { adminCommand, type AdminOptions, callAdmin, show } from "./admin-client.ts";
import { certificateLines } from "./certs-status.ts";
import { example } from "./options.ts";

interface FleetStatus {
  readonly ready: boolean;
  readonly reason: string;
  readonly nodes: readonly CountedNode[];
  readonly drift: readonly NodeDrift[];
}

const EXIT_CODES: Record<Service, number> = { served: 0, "not served": 1, degraded: 2 };

const SORTS = {
  publishes: "publishRate",
  deliveries: "deliveryRate",
  unacked: "unacked",
  unconfirmed: "unconfirmed",
  age: "ageMs",
};

export function addStatus(program: Command): void {
  const clients = new Option(
    "--clients [order]",
    "list the 100 clients, of all proxies, that are highest in this",
  )
    .choices(Object.keys(SORTS))
    .preset("publishes");
  adminCommand(program, "status")
    .summary("show each node and each proxy")
    .description(
      "Say what clients are getting, and show each node and each proxy. Exits with 1 if they are not served, and with 2 if service is degraded.",
    )
    .addOption(clients)
    .addHelpText(
      "after",
      example("warren status", "warren status --clients", "warren status --admin proxy-1:15680 --json"),
    )
    .action((options: AdminOptions & { clients?: keyof typeof SORTS }) =>
      options.clients ? showClients(options, SORTS[options.clients]) : showFleet(options),
    );
}

async function showFleet(options: AdminOptions): Promise<void> {
  const [{ ready, reason, nodes, drift }, { health, proxies = [], groups = [] }, certificates] =
    await Promise.all([
      callAdmin<FleetStatus>(options, "GET", "/api/fleet"),
      callAdmin<Partial<Overview>>(options, "GET", "/api/overview"),
      callAdmin<CertificateStatus[]>(options, "GET", "/api/certificates"),
    ]);
  show(
    options,
    nodes,
    // During an upgrade, the proxy may be one that makes no judgement.
    ...(health ? [`${health.title}: ${health.detail}`, ""] : ready ? [] : [`Not serving: ${reason}`, ""]),
    ...table([["NODE", "STATE", "ADDRESS", "MESSAGES", "REASON"], ...nodes.map(nodeRow)]),
    "",
    ...table([
      ["PROXY", "STATE", "VERSION", "CLIENTS", "PUBLISHES/S", "DELIVERIES/S", "NOTE"],
      ...proxies.map((row) => proxyRow(row, proxies)),
    ]),
    ...groupLines(groups),
    ...nodes.flatMap(drainLines),
    ...nodes.flatMap(outsiderLines),
    ...certificates.flatMap(certificateLines),
    ...drift.flatMap(({ node, differences }) => differences.map((what) => `On node ${node}, ${what}`)),
  );
  process.exitCode = EXIT_CODES[health?.service ?? (ready ? "served" : "not served")];
}

async function showClients(options: AdminOptions, sort: string): Promise<void> {
  const listing = await callAdmin<Listing<ClientRow>>(options, "GET", `/api/clients?sort=${sort}`);
  const { total, rows } = listing;
  // The names come last, since they may be of any length.
  const lines = table([
    [
      "PUBLISHES/S",
      "DELIVERIES/S",
      "UNACKED",
      "UNCONFIRMED",
      "PROXY",
      "ADDRESS",
      "USER",
      "VHOST",
      "PUBLISHES TO",
      "NAME",
    ],
    ...rows.map((row) => [
      ...[row.publishRate, row.deliveryRate, row.unacked, row.unconfirmed].map(String),
      row.proxy,
      row.connectionRate ? `${row.address} (${row.connectionRate} short connections a second)` : row.address,
      ...[row.user, row.vhost, row.publishesTo && describeTarget(row.publishesTo), row.name].map(
        (text) => text ?? "-",
      ),
    ]),
  ]);
  show(options, listing, ...lines, ...(total > rows.length ? [`and ${total - rows.length} more`] : []));
}

function nodeRow(node: CountedNode): string[] {
  const mark = node.home ? "home" : drainMark(node);
  const ageMs = staleAgeMs(node);
  return [
    node.name,
    mark ? `${shownState(node)} (${mark})` : shownState(node),
    node.address,
    `${node.messages ?? "-"}${ageMs === undefined ? "" : ` (${Math.round(ageMs / 1000)} s ago)`}`,
    node.reason,
  ];
}

function proxyRow(row: ProxyRow, all: readonly ProxyRow[]): string[] {
  const trouble = proxyTrouble(row, all);
  const figures = [row.clients, row.publishRate, row.deliveryRate].map(String);
  const notes = [processName(row, all), trouble && `it ${trouble}`];
  return [row.name, proxyState(row), row.version, ...figures, notes.filter(Boolean).join("; ")];
}

function groupLines(groups: Overview["groups"]): string[] {
  const rows = groups.map((group) => [
    group.name,
    group.vhost,
    group.node,
    String(Math.round(group.perSecond)),
    group.note ?? "",
  ]);
  return rows.length === 0
    ? []
    : ["", ...table([["GROUP", "VHOST", "NODE", "PUBLISHES/S", "NOTE"], ...rows])];
}

function drainLines(node: CountedNode): string[] {
  return drainsOf(node).flatMap(({ title, stage, problem, queues }) => [
    "",
    `The ${title}: ${stage}${problem ? ` · ${problem}` : ""}`,
    ...queues.map(({ vhost, name, ready, unacked, note, remedy }) => {
      const what = `${JSON.stringify(name)} in ${JSON.stringify(vhost)}, ${ready} ready and ${unacked} unacked`;
      return `  ${[what, note, remedy].filter(Boolean).join(": ")}`;
    }),
  ]);
}

/** During an upgrade, the proxy may be one that lists none. */
function outsiderLines({ name, outsiders = [] }: Partial<CountedNode>): string[] {
  const lines = outsiders.map((each) => `  ${describeOutsider(each)}`);
  return lines.length > 0 ? ["", `These bypass Warren on node ${name}:`, ...lines] : [];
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
