/**
 * The table of forms that a declared queue takes on a node. Clients' declares, sync and `warren check` all
 * go through `translateQueue`.
 *
 * A translated queue carries its original declare in an argument, which RabbitMQ stores and never compares.
 * So the original lasts exactly as long as the queue, and outlives every proxy and every other node.
 */

import { z } from "zod";
import { type Arguments, type Broker, type Dialect, type Held, isAtLeast, vhostOf } from "./dialect.ts";
import { lostAsQuorum, without } from "./policies.ts";

export const ORIGINAL = "x-warren-declared";
const TYPE = "x-queue-type";
const DELIVERY_LIMIT = "x-delivery-limit";

export interface Queue {
  readonly vhost: string;
  readonly name: string;
  readonly durable: boolean;
  readonly exclusive: boolean;
  readonly autoDelete: boolean;
  readonly arguments: Arguments;
}

export interface Translation {
  /** The queue that was given, if nothing changes. */
  readonly queue: Queue;
  readonly declaredType: string;
  readonly type: string;
  /** What kept it from becoming a quorum queue, on a node where others do. */
  readonly obstacle: string | undefined;
  readonly leftOut: readonly string[];
}

/** What a quorum queue refuses, or takes and does not do. */
const OBSTACLES: Readonly<Record<string, (queue: Queue) => boolean>> = {
  "it is exclusive": (queue) => queue.exclusive,
  "it is auto-delete": (queue) => queue.autoDelete,
  "it is transient": (queue) => !queue.durable,
  "it has priorities": (queue) => "x-max-priority" in queue.arguments,
  "it overflows by reject-publish-dlx": (queue) => queue.arguments["x-overflow"] === "reject-publish-dlx",
  "its message TTL is 0": (queue) => queue.arguments["x-message-ttl"] === 0,
};

/** Arguments that only tune a classic queue, and when a broker refuses them even on one. */
const TUNING: Readonly<Record<string, (broker: Broker, value: unknown) => boolean>> = {
  "x-queue-mode": (broker) => isAtLeast(broker, 4, 3),
  "x-queue-version": (broker, value) => isAtLeast(broker, 4, 3) && value === 1,
  "x-queue-master-locator": (broker) => broker.denied.includes("queue_master_locator"),
};

/** The value of `ORIGINAL`, as JSON: how the declare differed from the queue. It is a stored format. */
const original = z.object({
  type: z.string(),
  durable: z.literal(false).optional(),
  leftOut: z.record(z.string(), z.unknown()).optional(),
  added: z.array(z.string()).optional(),
});
type Original = z.infer<typeof original>;

function obstacleOf(queue: Queue): string | undefined {
  return Object.keys(OBSTACLES).find((text) => OBSTACLES[text]!(queue));
}

function tuningOf(queue: Queue): string[] {
  return Object.keys(TUNING).filter((key) => key in queue.arguments);
}

/** Whether a declare in this vhost that names no type means a classic queue. */
export function meansClassic(home: Dialect, vhost: string): boolean {
  const { defaultType, hasConverted } = vhostOf(home, vhost);
  return defaultType === "classic" || hasConverted;
}

/** The home settles this, so that a declare means one thing on every node. */
function declaredTypeOf(queue: Queue, home: Dialect): string {
  const named = queue.arguments[TYPE];
  if (named !== undefined) return typeof named === "string" ? named : "invalid";
  const { defaultType, queues } = vhostOf(home, queue.vhost);
  const held = queues.get(queue.name);
  if (!queue.durable || queue.exclusive || queue.autoDelete) return "classic";
  if (
    held &&
    (held.isKeptClassic || (held.type !== "classic" && (held.isTranslated || held.type === defaultType)))
  )
    return held.declaredType;
  const isClassic = meansClassic(home, queue.vhost) || obstacleOf(queue) || tuningOf(queue).length > 0;
  return isClassic ? "classic" : defaultType;
}

/** The type that a classic queue gets on a node. One that is already there keeps its type. */
function convert(queue: Queue, node: Dialect, home: Dialect): Pick<Translation, "type" | "obstacle"> {
  const { defaultType, policies, queues } = vhostOf(node, queue.vhost);
  const held = queues.get(queue.name);
  const isConverted = held?.type === "quorum" && held.declaredType === "classic";
  if (!isConverted && !(defaultType === "quorum" && meansClassic(home, queue.vhost)))
    return { type: "classic", obstacle: undefined };
  const lost = isConverted ? undefined : lostAsQuorum(policies, queue.name);
  const obstacle =
    obstacleOf(queue) ??
    (lost && `a quorum queue would lose its policy's ${lost}`) ??
    (held?.isKeptClassic ? "the node already has it as a classic queue" : undefined);
  return { type: obstacle ? "classic" : "quorum", obstacle };
}

export function translateQueue(queue: Queue, node: Dialect, home: Dialect): Translation {
  const { broker } = node;
  const { defaultType, queues } = vhostOf(node, queue.vhost);
  const held = queues.get(queue.name);
  const declaredType = declaredTypeOf(queue, home);
  const { type, obstacle } =
    declaredType === "classic" ? convert(queue, node, home) : { type: declaredType, obstacle: undefined };
  const isConverted = type !== declaredType;

  const leftOut = tuningOf(queue).filter(
    (key) => isConverted || (type === "classic" && TUNING[key]!(broker, queue.arguments[key])),
  );
  const isTransient = !queue.durable && !queue.exclusive && type === "classic";
  const makeDurable =
    isTransient && (held?.isMadeDurable === true || broker.denied.includes("transient_nonexcl_queues"));
  // RabbitMQ 4 drops a message after 20 deliveries. A limit from a policy still outranks the -1.
  const liftLimit =
    type === "quorum" &&
    !(DELIVERY_LIMIT in queue.arguments) &&
    (held?.type === "quorum" ? held.isUnlimited : isConverted && isAtLeast(broker, 4));
  // It has its type from the home's default, which this node could not tell if it became the home.
  const followsHome =
    type !== "classic" && type !== defaultType && type === vhostOf(home, queue.vhost).defaultType;

  const isRecorded = isConverted || makeDurable || liftLimit || followsHome || leftOut.length > 0;
  const namesType = isConverted || (!(TYPE in queue.arguments) && type !== defaultType);
  const translation = { queue, declaredType, type, obstacle, leftOut };
  if (!isRecorded && !namesType) return translation;
  const record: Original = {
    type: declaredType,
    ...(makeDurable && { durable: false }),
    ...(leftOut.length > 0 && {
      leftOut: Object.fromEntries(leftOut.map((key) => [key, queue.arguments[key]])),
    }),
    ...(liftLimit && { added: [DELIVERY_LIMIT] }),
  };
  const translated = {
    ...without(queue.arguments, leftOut),
    ...(namesType && { [TYPE]: type }),
    ...(liftLimit && { [DELIVERY_LIMIT]: -1 }),
    ...(isRecorded && { [ORIGINAL]: JSON.stringify(record) }),
  };
  return {
    ...translation,
    queue: { ...queue, durable: queue.durable || makeDurable, arguments: translated },
  };
}

function originalIn({ arguments: { [ORIGINAL]: text } }: Queue): Original | undefined {
  try {
    return typeof text === "string" ? original.parse(JSON.parse(text)) : undefined;
  } catch {
    return undefined;
  }
}

/** The declare behind a queue of this type that a node lists. It always names its type. */
export function restoreQueue(listed: Queue, type: string): Queue {
  const record = originalIn(listed);
  const kept = without(listed.arguments, [ORIGINAL, ...(record?.added ?? [])]);
  return {
    ...listed,
    durable: record?.durable ?? listed.durable,
    arguments: { ...kept, ...record?.leftOut, [TYPE]: record?.type ?? type },
  };
}

export function heldAs(listed: Queue, type: string): Held {
  const record = originalIn(listed);
  return {
    type,
    declaredType: record?.type ?? type,
    isTranslated: record !== undefined,
    isMadeDurable: record?.durable === false,
    isUnlimited: record?.added?.includes(DELIVERY_LIMIT) === true,
    isKeptClassic: type === "classic" && record?.durable !== false && !obstacleOf(listed),
  };
}

/** Whether a node may hold as a quorum queue what its clients take for a classic one. */
export function mayBeConverted(vhost: string, name: string, node: Dialect, home: Dialect): boolean {
  const { defaultType, queues } = vhostOf(node, vhost);
  const held = queues.get(name);
  return (held && held.type !== held.declaredType) || (defaultType === "quorum" && meansClassic(home, vhost));
}
