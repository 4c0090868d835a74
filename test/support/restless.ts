/** For a proxy whose groups change nodes every second. */

import type { Warren } from "./warren.ts";

export const RESTLESS = {
  config: { balance: "auto" },
  nodeArgs: ["--import", new URL("restless-balancer.js", import.meta.url).href],
};

/** The moves that a proxy has logged, each with its vhost and its group's name. */
export function movesOf(warren: Warren) {
  return warren.logs.flatMap(({ msg }) => {
    const [, group, vhost] = /^the group of \w+ "(.*)" in vhost "(.*)" moved from node/.exec(msg) ?? [];
    return group === undefined ? [] : [{ vhost, group }];
  });
}
