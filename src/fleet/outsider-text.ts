/** What an outsider is, and how it is named everywhere. It runs in the browser too. */

import { abridge } from "../support/text.ts";

/** The protocol of the broker's own shovels and federation links. */
export const INTERNAL = "Direct 0-9-1";
const QUEUES_NAMED = 3;

/** The connections of one user at one address. */
export interface Outsider {
  readonly vhost: string;
  readonly protocol: string;
  readonly user: string;
  /** A shovel or a federation link that runs in the broker itself has its name here. */
  readonly address: string;
  readonly connections: number;
  /** Those that it consumes. */
  readonly queues: readonly string[];
  /** RabbitMQ counts this only for some protocols. */
  readonly publishes: boolean;
}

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
