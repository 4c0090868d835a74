/** What one node's vhosts hold that works otherwise through Warren, whether or not anything moves. */

import { GENERATED_PREFIX } from "../core/publish/catalog.ts";
import { dialectOf, policyOf } from "../fleet/definitions/dialects.ts";
import { misfitOf } from "../fleet/definitions/queue-change.ts";
import { describeOutsider } from "../fleet/outsider-text.ts";
import { totalMessages } from "../fleet/rabbit/depths.ts";
import { isAtLeast } from "../translation/dialect.ts";
import { readPattern } from "../translation/policies.ts";
import { countOf, type Note } from "./finding.ts";
import type { Contents } from "./node.ts";

const RANDOM_PART = "JzTY20BRgKO-HjmUJj0wLg";
const DISCONNECTED = "consumer-disconnected-timeout";
const SDK_DELAY = /\.(delay|wait)\.\d+$/;
const HARMS_DELAYS = /^(message-ttl|expires|dead-letter-routing-key)$/;

export function* vhostNotes({ snapshot, depths, outsiders, brokerCount }: Contents): Iterable<Note> {
  const quorum = [...snapshot.queues.values()].filter(({ row }) => row.type === "quorum");
  const isTuned = quorum.length > 0 && quorum.every(({ row }) => DISCONNECTED in policyOf(snapshot, row));
  if (brokerCount > 1 && isAtLeast(dialectOf(snapshot).broker, 4, 3) && !isTuned) {
    const message = `when a broker dies, RabbitMQ 4.3 keeps what its consumers held for 60 s by default: lower consumer_disconnected_timeout in rabbitmq.conf, or the policy key ${DISCONNECTED}`;
    yield { level: "warning", message };
  }
  for (const { row } of snapshot.vhosts.values()) {
    const queues = depths.filter(({ vhost }) => vhost === row.name);
    const message = `it holds ${countOf(queues.length, "queue")} and ${countOf(totalMessages(queues), "message")}`;
    yield { level: "ok", vhost: row.name, message };
  }
  for (const outsider of outsiders) {
    const message = "these bypass Warren, so their publishes stay here and a drain waits for them";
    yield { level: "ok", vhost: outsider.vhost, message, detail: describeOutsider(outsider) };
  }
  for (const { row } of snapshot.permissions.values()) {
    const narrow = ["configure", "write", "read"].filter(
      (key) =>
        allows(row[key], `amq.gen-${RANDOM_PART}`) && !allows(row[key], GENERATED_PREFIX + RANDOM_PART),
    );
    if (narrow.length === 0) continue;
    const message =
      "these users may use amq.gen-* queues, which Warren names warren.gen-*: add ^warren\\.gen- to their permissions";
    yield {
      level: "warning",
      vhost: row.vhost,
      message,
      detail: `user ${JSON.stringify(row.user)}: ${narrow.join(", ")}`,
    };
  }
  for (const { row } of snapshot.queues.values()) {
    const harmful = SDK_DELAY.test(row.name)
      ? Object.keys(policyOf(snapshot, row)).filter((key) => HARMS_DELAYS.test(key))
      : [];
    if (harmful.length > 0) {
      const message =
        "policies may cut short, misroute or delete the SDK's delays: leave these queues out of their patterns";
      const detail = `queue ${JSON.stringify(row.name)}: ${harmful.join(", ")}`;
      yield { level: "warning", vhost: row.vhost, message, detail };
    }
    const misfit = misfitOf(snapshot, row);
    if (!misfit) continue;
    const message =
      "these became quorum queues, and would now stay classic: delete each once it is empty, and its next declare makes it classic";
    yield {
      level: "warning",
      vhost: row.vhost,
      message,
      detail: `queue ${JSON.stringify(row.name)}: ${misfit}`,
    };
  }
}

/** A pattern that only PCRE can read is searched for the name's first word instead. */
function allows(pattern: unknown, name: string): boolean {
  const readable = readPattern(String(pattern));
  return pattern !== "" && (readable?.test(name) ?? String(pattern).includes(name.split(".")[0]!));
}
