/** `warren check`: whether a proxy would work with this config. It only reads, from files and from nodes. */

import { dateProblem, expiryMs } from "../certs/certificate.ts";
import { Dialer } from "../certs/dialer.ts";
import { type Material, readContents, type Role, toMaterial } from "../certs/material.ts";
import type { TlsOptions } from "../certs/options.ts";
import { readHeld } from "../certs/renew.ts";
import { type Config, loadConfig } from "../config/config.ts";
import { messageOf } from "../support/errors.ts";
import { isLoopback } from "../support/loopback.ts";
import { type Finding, Report } from "./finding.ts";
import { compareNodes } from "./fleet.ts";
import { checkLoopback } from "./loopback.ts";
import { checkNode } from "./node.ts";
import { vhostNotes } from "./vhosts.ts";

/** Throws a UserError if the file is not a valid config. */
export async function checkConfig(file: string, offline: boolean): Promise<Finding[]> {
  const config = await loadConfig(file);
  const { tls, nodeTls } = config;
  const report = new Report("config");
  report.add("ok", `${file} is valid`);
  checkAccess(config, report);
  await checkLoopback(config, offline, report);
  if (tls) await checkFiles("tls", { ...tls, ca: tls.clientCa }, "server", report);
  const material = nodeTls && (await checkFiles("nodeTls", nodeTls, "client", report));
  if (offline) return report.findings;
  if (nodeTls && !material) {
    report.add("warning", "the nodes were not tried: check again once the files of nodeTls are in place");
    return report.findings;
  }

  const dialer = new Dialer(() => material);
  const isLone = config.nodes.length === 1;
  const nodes = await Promise.all(config.nodes.map((node) => checkNode({ ...node, dialer }, isLone)));
  for (const { contents, report: own } of nodes) if (contents) own.addNotes(vhostNotes(contents));
  if (!isLone) compareNodes(nodes);
  return [report, ...nodes.map((node) => node.report)].flatMap(({ findings }) => findings);
}

function checkAccess({ admin, adminToken, proxyProtocol }: Config, report: Report): void {
  if (adminToken === undefined && !isLoopback(admin.host)) {
    report.add("warning", "admin is not loopback, so the dashboard and the API are off: set adminToken");
  }
  if (proxyProtocol?.from.some((network) => /\/0+$/.test(network))) {
    report.add("warning", "proxyProtocol.from lets any client claim any address: list only the balancers");
  }
}

async function checkFiles(
  key: string,
  options: TlsOptions,
  role: Role,
  report: Report,
): Promise<Material | undefined> {
  const { cert, renew } = options;
  try {
    if (renew && cert !== undefined && options.key !== undefined) {
      const held = await readHeld(cert, options.key);
      if (!held || expiryMs(held.leaf) <= Date.now()) {
        const state = held ? dateProblem(held.leaf) : "does not exist yet";
        report.add(
          held ? "warning" : "ok",
          `${key}.cert ${state}, and the proxy asks ${key}.renew for one as it starts`,
        );
        return undefined;
      }
    }
    const material = toMaterial(options, await readContents(options), role);
    const validity = material.leaf ? `, and the certificate is valid until ${material.leaf.validTo}` : "";
    report.add("ok", `the files of ${key} load${validity}`);
    return material;
  } catch (error) {
    report.add("problem", messageOf(error));
    return undefined;
  }
}
