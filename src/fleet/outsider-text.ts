/** How an outsider is named everywhere. It runs in the browser too. */

import { abridge } from "../support/text.ts";
import type { Outsider } from "./rabbit/outsiders.ts";

/** The protocol of the broker's own shovels and federation links. */
export const INTERNAL = "Direct 0-9-1";
const QUEUES_NAMED = 3;

export function describeOutsider({ vhost, protocol, user, address, queues, publishes }: Outsider): string {
  const names = abridge(
    queues.map((name) => JSON.stringify(name)),
    QUEUES_NAMED,
  );
  const uses = [names.length > 0 && `consumes ${names.join(", ")}`, publishes && "publishes"].filter(Boolean);
  const where = `in vhost ${JSON.stringify(vhost)}`;
  const who =
    protocol === INTERNAL
      ? `the broker's own ${JSON.stringify(address)} ${where}`
      : `user ${JSON.stringify(user)} at ${address} ${where}, over ${protocol}`;
  return uses.length > 0 ? `${who} (${uses.join("; ")})` : who;
}
