/**
 * A broker takes every connection to its loopback address for a local one, whatever a PROXY header says.
 * Which users it keeps for local connections cannot be read from it, so only the operator can tell Warren.
 */

import { lookup } from "node:dns/promises";
import type { Config, NodeConfig } from "../config/config.ts";
import { isLoopback } from "../support/loopback.ts";
import type { Report } from "./finding.ts";

export async function checkLoopback(config: Config, offline: boolean, report: Report): Promise<void> {
  const { listen, tls, managementListen, proxyProtocol, nodes } = config;
  const isOpen = [listen, tls?.listen, managementListen].some(
    (address) => address && !isLoopback(address.host),
  );
  if (config.listsLoopbackUsers || !(isOpen || proxyProtocol)) return;
  for (const node of nodes) {
    if (!(await isOnLoopback(node, offline))) continue;
    report.add(
      "problem",
      `node ${node.name} is reached over loopback, so it takes remote clients for local ones: set loopbackUsers ` +
        "to all the users that it allows only from localhost ([guest] by default), or give it another address",
    );
  }
}

async function isOnLoopback({ addresses, management }: NodeConfig, offline: boolean): Promise<boolean> {
  for (const host of [
    ...addresses.map((each) => each.host),
    ...management.map((url) => new URL(url).hostname),
  ]) {
    // A name that does not resolve is reported with its node.
    const found = offline ? [] : await lookup(host, { all: true }).catch(() => []);
    if ([host, ...found.map(({ address }) => address)].some(isLoopback)) return true;
  }
  return false;
}
