/** How an outsider is named everywhere. It runs in the browser too. */

import { abridge } from "../support/text.ts";
import type { Outsider } from "./rabbit/outsiders.ts";

const QUEUES_NAMED = 3;

export function describeOutsider({ vhost, protocol, user, address, queues, publishes }: Outsider): string {
  const names = abridge(
    queues.map((name) => JSON.stringify(name)),
    QUEUES_NAMED,
  );
  const uses = [names.length > 0 && `consumes ${names.join(", ")}`, publishes && "publishes"].filter(Boolean);
  const who = `user ${JSON.stringify(user)} at ${address} in vhost ${JSON.stringify(vhost)}, over ${protocol}`;
  return uses.length > 0 ? `${who} (${uses.join("; ")})` : who;
}
