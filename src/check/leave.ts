/** `warren leave`: who still needs Warren, what it keeps on the nodes, and the removal of that. */

import { Dialer } from "../certs/dialer.ts";
import { readContents, toMaterial } from "../certs/material.ts";
import type { Config } from "../config/config.ts";
import type { Dependent, Dependents } from "../core/publish/uses.ts";
import { queueIn, type Row, type Snapshot } from "../fleet/definitions/definitions.ts";
import { dialectOf, liftsLimit } from "../fleet/definitions/dialects.ts";
import { Reader } from "../fleet/definitions/reader.ts";
import { isOwnExchange, isOwnParameter, isOwnQueue, PEER_QUEUE_PREFIX } from "../fleet/own.ts";
import { Management, path } from "../fleet/rabbit/management.ts";
import { SYSTEM } from "../fleet/rabbit/system.ts";
import { UserError } from "../support/errors.ts";
import { type Need, needsOf } from "../translation/needs.ts";
import { asDeclared, ORIGINAL } from "../translation/queues.ts";
import { type Finding, MAX_LISTED, Report } from "./finding.ts";

interface Own {
  readonly label: string;
  readonly path: string;
  readonly isProxy: boolean;
}

const quote = (text = ""): string => JSON.stringify(text);
const inVhost = (what: string, { name, vhost }: Pick<Row, "name" | "vhost">): string =>
  `${what} ${quote(name)} in vhost ${quote(vhost)}`;

export function describeDependents({ isPartial, rows }: Dependents): Finding[] {
  const report = new Report("clients");
  const clients = new Map<string, Dependent[]>();
  for (const row of rows) {
    const { user, name, product, vhost } = row;
    const connection = name === undefined ? "unnamed" : `connection ${quote(name)}`;
    const who = `user ${quote(user)}, ${connection}${product ? ` (${product})` : ""}, in vhost ${quote(vhost)}`;
    (clients.get(who) ?? clients.set(who, []).get(who)!).push(row);
  }
  for (const [who, needs] of clients) {
    const lines = needs.map(({ queue, change }) =>
      queue === undefined ? change : `queue ${quote(queue)}: ${change}`,
    );
    report.add(
      "warning",
      `${who}, depends on Warren`,
      [...new Set([...lines, ...sparing(needs)])],
      MAX_LISTED,
    );
  }
  if (isPartial)
    report.add("warning", "some may be missing: a proxy did not answer, or has seen too many to keep");
  else if (clients.size === 0)
    report.add("ok", "none that the proxies have seen since they started depends on Warren");
  return report.findings;
}

function sparing(needs: readonly Need[]): string[] {
  return needs.flatMap(({ change, setting }) =>
    setting ? [`instead of "${change}", on the broker: ${setting}`] : [],
  );
}

/** With `removes`, nothing is removed from any node while a proxy is connected to one. */
export async function leaveNodes({ nodes, nodeTls }: Config, removes: boolean): Promise<Finding[]> {
  const material = nodeTls && toMaterial(nodeTls, await readContents(nodeTls), "client");
  const dialer = new Dialer(() => material);
  const apis = nodes.map((node) => new Management(SYSTEM, { ...node, dialer }));
  try {
    const owned = await Promise.all(apis.map(listOwn));
    const served = nodes.find((_, at) => owned[at]!.some(({ isProxy }) => isProxy));
    if (removes && served)
      throw new UserError(`a proxy is still connected to node ${served.name}: stop every proxy first`);
    const findings: Finding[] = [];
    for (const [at, management] of apis.entries()) {
      const report = new Report(`node ${nodes[at]!.name}`);
      if (nodes.length > 1)
        report.add("warning", "it is one of several nodes: drain all but one before clients leave");
      describeNode(await Reader.once(SYSTEM.clock, management), report);
      for (const own of removes ? owned[at]! : []) await management.call("DELETE", own.path);
      const labels = owned[at]!.map(({ label }) => label);
      const done = removes ? "these were removed" : "--yes removes these, once every proxy has stopped";
      report.add("ok", labels.length > 0 ? done : "Warren keeps nothing on it that can be removed", labels);
      findings.push(...report.findings);
    }
    return findings;
  } finally {
    for (const management of apis) management.close();
  }
}

async function listOwn(management: Management): Promise<Own[]> {
  const own: Own[] = [];
  for (const [kind, isOwn] of [
    ["queue", isOwnQueue],
    ["exchange", isOwnExchange],
  ] as const) {
    for (const row of await management.list<Row>(`/${kind}s?disable_stats=true&columns=vhost,name`)) {
      if (!isOwn(row.name)) continue;
      const isProxy = row.name.startsWith(PEER_QUEUE_PREFIX);
      own.push({ label: inVhost(kind, row), path: `/${kind}s${path`/${row.vhost}/${row.name}`}`, isProxy });
    }
  }
  for (const { name } of await management.list<Row>("/global-parameters?columns=name")) {
    if (isOwnParameter(name))
      own.push({
        label: `global parameter ${quote(name)}`,
        path: path`/global-parameters/${name}`,
        isProxy: false,
      });
  }
  return own;
}

function describeNode(snapshot: Snapshot, report: Report): void {
  const marked = Array.from(snapshot.queues.values(), ({ row }) => row).filter((row) => !row["exclusive"]);
  const needs = marked.flatMap((row) =>
    needsOf(asDeclared(queueIn(row)), dialectOf(snapshot)).map((need) => ({ ...need, row })),
  );
  const lines = needs.map(({ row, change }) => `${inVhost("queue", row)}: ${change}`);
  const some = (
    level: Finding["level"],
    message: string,
    details: readonly string[],
    most?: number,
  ): void => {
    if (details.length > 0) report.add(level, message, details, most);
  };
  some(
    "warning",
    "without Warren, the original declares of these queues fail",
    [...lines, ...new Set(sparing(needs))],
    MAX_LISTED,
  );
  some(
    "ok",
    `the argument ${ORIGINAL} stays on these queues, as no argument can be removed. RabbitMQ ignores it, but its API shows it`,
    marked.filter((row) => ORIGINAL in row.arguments).map((row) => inVhost("queue", row)),
  );
  some(
    "ok",
    "these stay, and are yours: without them a quorum queue drops a message after 20 deliveries. They outrank your " +
      "other operator policies on quorum queues, so make later changes to those in them too",
    [...snapshot.parameters.values()].filter(liftsLimit).map(({ row }) => inVhost("operator policy", row)),
    MAX_LISTED,
  );
  report.add(
    "ok",
    "queued messages keep Warren's stamp in their cluster_id property, which consumers will see and can ignore",
  );
}
