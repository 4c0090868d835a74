/** What a move does to one queue. */

import { type Item, type Snapshot } from "../fleet/definitions/definitions.ts";
import { dialectOf, policyOf, translationOf } from "../fleet/definitions/dialects.ts";
import { changeIn } from "../fleet/definitions/queue-change.ts";
import { canLift } from "../translation/delivery-limit.ts";
import { isAtLeast, translates } from "../translation/dialect.ts";
import type { Note } from "./finding.ts";
import type { Contents } from "./node.ts";

export interface Move {
  readonly home: Contents;
  readonly node: Contents;
  /** The node's definitions once it has the home's vhosts and policies, which sync copies before queues. */
  readonly prepared: Snapshot;
}

export function* queueNotes(item: Item, { home, node, prepared }: Move): Iterable<Note> {
  const { row } = item;
  const note = (level: Note["level"], message: string, more?: string): Note => ({
    level,
    message,
    detail: `queue ${JSON.stringify(row.name)}${more ? `: ${more}` : ""}`,
  });
  const isLasting = row["exclusive"] !== true && row["auto_delete"] !== true;
  if (row.name.startsWith("amq.") && isLasting)
    yield note(
      "problem",
      "no node lets a queue that another broker named be declared: consume these, and delete them",
    );
  if (row["exclusive"] === true || row.name.startsWith("amq.")) return;
  const { queue, type, declaredType, obstacle, leftOut } = translationOf(item, home.snapshot, prepared);
  const [from, to] = [dialectOf(home.snapshot), dialectOf(prepared)];
  const policy = policyOf(home.snapshot, row);
  const setting = (key: string): unknown => row.arguments[`x-${key}`] ?? policy[key];

  const change = changeIn(item.key, home.snapshot, node.snapshot);
  if (change)
    yield note(
      "problem",
      `a move would change these queues, so they wait: ${change.remedy}`,
      `this node ${change.what}`,
    );
  if (type === "stream") {
    const isEmpty = home.depths.some(
      (each) => each.vhost === row.vhost && each.name === row.name && each.counted && each.ready === 0,
    );
    const message =
      "a stream's messages cannot move, and a drain does not end while it has any: read them, then run `warren discard-streams`";
    yield isEmpty
      ? note("warning", `these streams are empty now, but ${message}`)
      : note(translates(to, from) ? "problem" : "warning", message);
  }
  if (type !== declaredType && type !== row.type) {
    const changes = [
      "they get no delivery limit",
      "every message is written to disk",
      "a consumer with no prefetch gets 2,000 unacked at most",
      ...(isAtLeast(to.broker, 4, 3)
        ? ["messages come in order of priority, and one with none counts as 4"]
        : [
            "a requeued message goes to the back",
            ...(isAtLeast(to.broker, 4) ? ["a message of high priority overtakes others"] : []),
          ]),
    ];
    yield note(
      "warning",
      `classic queues become quorum queues (${changes.join("; ")}): to keep one classic, first make it so on this node`,
    );
    if (row.arguments["x-single-active-consumer"] === true)
      yield note(
        "warning",
        "a quorum queue with a single active consumer refuses basic.get: if a client polls these, first make them classic on this node",
      );
    if (home.exclusivelyConsumed.has(item.key))
      yield note(
        "warning",
        "a quorum queue does not keep others from an exclusive consumer's queue: first make these classic on this node",
      );
  }
  if (row.type === "quorum" && isAtLeast(to.broker, 4) && !isAtLeast(from.broker, 4)) {
    yield note("warning", "on RabbitMQ 4 these quorum queues hand out messages of high priority first");
    if (setting("delivery-limit") === undefined && !canLift(to, row.vhost))
      yield note(
        "problem",
        "it takes no operator policy, and would drop a message of these after 20 deliveries: set delivery-limit in a policy",
      );
  }
  if (type === "classic" && "ha-mode" in policy && isAtLeast(to.broker, 4))
    yield note(
      "warning",
      "queues stay classic and are no longer mirrored: each is away while its broker is down",
      obstacle,
    );
  else if (obstacle) yield note("ok", "queues stay classic", obstacle);
  if (queue.durable && row["durable"] === false)
    yield note(
      "warning",
      "it permits no transient queues, so these become durable: they outlast a restart of the broker",
    );
  if (leftOut.length > 0) yield note("ok", "arguments that it would refuse are left out", leftOut.join(", "));

  if (setting("dead-letter-exchange") === undefined) return;
  if (isAtLeast(to.broker, 3, 13))
    yield note(
      "warning",
      "a carried message's counts in x-death start again at 1: drain without --move if retries from these queues rely on them",
    );
  if (setting("message-ttl") !== undefined)
    yield note(
      "warning",
      "messages that wait to be dead-lettered are left to expire, so a drain can take this long unless it has --carry-delays",
      `${Number(setting("message-ttl")) / 1000} s`,
    );
  else if (row.type === "quorum")
    yield note(
      "warning",
      "a message's own expiration starts again if it is carried from these: drain without --move if they hold delays",
    );
}
