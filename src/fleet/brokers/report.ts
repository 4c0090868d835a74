import type { NamedClient } from "../../core/drain-orders.ts";
import { describeQueue } from "../move/site.ts";
import type { BrokerDrained } from "./drain.ts";

const client = ({ address, name }: NamedClient): string =>
  `client ${name ? `${JSON.stringify(name)} at ` : ""}${address}`;

/** All that a drain could not hide, a line each. */
export function linesOf({ closed, stayed, lost, broken, away, unacked, silent }: BrokerDrained): string[] {
  return [
    ...closed.map((each) => `${client(each)} was closed: ${each.why}`),
    ...stayed.map(
      (each) => `${client(each)} has not moved, and may be closed when the broker stops: ${each.why}`,
    ),
    ...broken.map((queue) => `${describeQueue(queue)} may have lost messages: ${queue.why}`),
    ...silent.map((host) => `a proxy at ${host} did not answer, so its clients have not moved`),
    ...lost.map((queue) => `${describeQueue(queue)} will go with the broker: ${queue.why}`),
    ...away.map(
      (queue) => `${describeQueue(queue)} is a durable classic queue, and will be away with the broker`,
    ),
    ...(unacked > 0
      ? [`clients still hold ${unacked} messages through it, which may be delivered again`]
      : []),
  ];
}
