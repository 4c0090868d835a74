/**
 * The table of forms that a declared queue takes on a node. Clients' declares, sync and `warren check` all
 * go through `translateQueue`.
 *
 * A translated queue carries its original declare in an argument, which RabbitMQ stores and never compares.
 * So the original lasts exactly as long as the queue, and outlives every proxy and every other node.
 */

import { z } from "zod";
import { canLift, liftIn } from "./delivery-limit.ts";
import { type Arguments, type Broker, type Dialect, type Held, isAtLeast, vhostOf } from "./dialect.ts";
import { differingKey, noticeable, settingsOf, without } from "./policies.ts";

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

/** What the home's broker says of a queue that it has. */
export interface Known {
  readonly type: string;
  readonly policy: Arguments;
}

/**
 * The settings that a quorum queue is known to treat as a classic one does, as named in a policy, and for which
 * values. Each has a scene in test/translation/same.ts that runs on both. Any other keeps a queue classic.
 */
export const SAME: Readonly<Record<string, (value: unknown) => boolean>> = {
  "dead-letter-exchange": () => true,
  "dead-letter-routing-key": () => true,
  "max-length": (value) => Number(value) > 0,
  "max-length-bytes": (value) => Number(value) > 0,
  "message-ttl": (value) => Number(value) > 0,
  overflow: (value) => value === "drop-head",
  "single-active-consumer": () => true,
};

/** Arguments that only say how a classic queue is stored. A quorum queue refuses them. */
const TUNING = ["x-queue-mode", "x-queue-version", "x-queue-master-locator"];

/** When a broker refuses an argument even on a classic queue. */
const REFUSED: Readonly<Record<string, (broker: Broker, value: unknown) => boolean>> = {
  "x-consumer-timeout": (broker) => isAtLeast(broker, 4, 3),
  "x-queue-master-locator": (broker) => broker.denied.includes("queue_master_locator"),
  "x-queue-version": (broker, value) => isAtLeast(broker, 4, 3) && value === 1,
};

/** The value of `ORIGINAL`, as JSON: how the declare differed from the queue. It is a stored format. */
const original = z.object({
  type: z.string(),
  /** The declare named its type. */
  named: z.literal(true).optional(),
  durable: z.literal(false).optional(),
  leftOut: z.record(z.string(), z.unknown()).optional(),
  added: z.array(z.string()).optional(),
});
type Original = z.infer<typeof original>;

/** Why no broker would make it a quorum queue. */
function refusalOf({ exclusive, autoDelete, durable, arguments: given }: Queue): string | undefined {
  if (exclusive || autoDelete) return `it is ${exclusive ? "exclusive" : "auto-delete"}`;
  if (!durable) return "it is transient";
  return "x-max-priority" in given ? "it has priorities" : undefined;
}

/** Why it might behave otherwise as a quorum queue. `policy` is what governs it as a classic one. */
export function obstacleOf(queue: Queue, policy: Arguments): string | undefined {
  const unknownIn = (settings: Arguments, prefix: string): string | undefined => {
    const known = new Map(Object.entries(SAME).map(([key, isSame]) => [prefix + key, isSame]));
    const key = Object.keys(settings).find((each) => !known.get(each)?.(settings[each]));
    return key && (known.has(key) ? `${key} of ${String(settings[key])}` : key);
  };
  const [argument, key] = [
    unknownIn(without(queue.arguments, [TYPE, ORIGINAL, ...TUNING]), "x-"),
    unknownIn(noticeable(policy), ""),
  ];
  const setting = argument ? `its ${argument}` : key && `its policy's ${key}`;
  return refusalOf(queue) ?? (setting && `${setting} is not known to work the same on a quorum queue`);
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
  const vhost = vhostOf(home, queue.vhost);
  const held = vhost.queues.get(queue.name);
  if (refusalOf(queue)) return "classic";
  if (held && (held.isTranslated || held.type === "classic" || held.type === vhost.defaultType))
    return held.declaredType;
  const isClassic =
    meansClassic(home, queue.vhost) ||
    TUNING.some((key) => key in queue.arguments) ||
    // A vhost that was moved may have only queues that stayed classic, and those may all have expired.
    (liftIn(vhost) && obstacleOf(queue, settingsOf(vhost.policies, "classic", queue.name)));
  return isClassic ? "classic" : vhost.defaultType;
}

/** The type that a classic queue gets on a node. One that is already there keeps its type. */
function convert(
  queue: Queue,
  node: Dialect,
  home: Dialect,
  known?: Known,
): Pick<Translation, "type" | "obstacle"> {
  const { defaultType, policies, queues } = vhostOf(node, queue.vhost);
  const held = queues.get(queue.name);
  if (held?.type === "quorum" && held.declaredType === "classic" && !refusalOf(queue))
    return { type: "quorum", obstacle: undefined };
  if (defaultType !== "quorum" || !meansClassic(home, queue.vhost))
    return { type: "classic", obstacle: undefined };
  const policy = known?.policy ?? settingsOf(vhostOf(home, queue.vhost).policies, "classic", queue.name);
  const changed = differingKey(policy, settingsOf(policies, "quorum", queue.name));
  const obstacle =
    obstacleOf(queue, policy) ??
    (changed && `the policies would give a quorum queue another ${changed}`) ??
    (canLift(node, queue.vhost)
      ? undefined
      : "the node takes no operator policy, which lifts the delivery limit") ??
    (held?.type === "classic" ? "the node already has it as a classic queue" : undefined);
  return { type: obstacle ? "classic" : "quorum", obstacle };
}

export function translateQueue(queue: Queue, node: Dialect, home: Dialect, known?: Known): Translation {
  const { broker } = node;
  const { defaultType, queues } = vhostOf(node, queue.vhost);
  const held = queues.get(queue.name);
  const declaredType = known?.type ?? declaredTypeOf(queue, home);
  const { type, obstacle } =
    declaredType === "classic"
      ? convert(queue, node, home, known)
      : { type: declaredType, obstacle: undefined };
  const isConverted = type !== declaredType;

  const isRefused = (key: string): boolean =>
    held?.leftOut.includes(key) ||
    (Object.hasOwn(REFUSED, key) && REFUSED[key]!(broker, queue.arguments[key]));
  const leftOut = Object.keys(queue.arguments).filter((key) =>
    isConverted ? TUNING.includes(key) : type === "classic" && isRefused(key),
  );
  const isTransient = !queue.durable && !queue.exclusive && type === "classic";
  const makeDurable =
    isTransient && (held?.isMadeDurable === true || broker.denied.includes("transient_nonexcl_queues"));
  const addLimit = type === "quorum" && held?.hasLimitArgument && !(DELIVERY_LIMIT in queue.arguments);
  // It has its type from the home's default, which this node could not tell if it became the home.
  const followsHome =
    type !== "classic" && type !== defaultType && type === vhostOf(home, queue.vhost).defaultType;
  const isNamed = TYPE in queue.arguments;
  const isKept = obstacle !== undefined && !isNamed && !queue.exclusive;

  const isRecorded = isConverted || isKept || makeDurable || addLimit || followsHome || leftOut.length > 0;
  const namesType = isConverted || (!isNamed && type !== defaultType);
  const translation = { queue, declaredType, type, obstacle, leftOut };
  if (!isRecorded && !namesType) return translation;
  const record: Original = {
    type: declaredType,
    ...(isNamed && { named: true }),
    ...(makeDurable && { durable: false }),
    ...(leftOut.length > 0 && {
      leftOut: Object.fromEntries(leftOut.map((key) => [key, queue.arguments[key]])),
    }),
    ...(addLimit && { added: [DELIVERY_LIMIT] }),
  };
  const translated = {
    ...without(queue.arguments, leftOut),
    ...(namesType && { [TYPE]: type }),
    ...(addLimit && { [DELIVERY_LIMIT]: -1 }),
    ...(isRecorded && { [ORIGINAL]: JSON.stringify(record) }),
  };
  return {
    ...translation,
    queue: { ...queue, durable: queue.durable || makeDurable, arguments: translated },
  };
}

function originalIn({ [ORIGINAL]: text }: Arguments): Original | undefined {
  try {
    return typeof text === "string" ? original.parse(JSON.parse(text)) : undefined;
  } catch {
    return undefined;
  }
}

/** The declare behind a queue that a node lists. */
export function asDeclared<Listed extends Pick<Queue, "durable" | "arguments">>(listed: Listed): Listed {
  const record = originalIn(listed.arguments);
  if (!record) return listed;
  const kept = without(listed.arguments, [ORIGINAL, TYPE, ...(record.added ?? [])]);
  return {
    ...listed,
    durable: record.durable ?? listed.durable,
    arguments: { ...kept, ...record.leftOut, ...(record.named && { [TYPE]: record.type }) },
  };
}

/** As `asDeclared`, for a queue of this type, and it always names its own. */
export function restoreQueue(listed: Queue, type: string): Queue {
  const queue = asDeclared(listed);
  return { ...queue, arguments: { ...queue.arguments, [TYPE]: heldAs(listed, type).declaredType } };
}

export function heldAs(listed: Queue, type: string): Held {
  const record = originalIn(listed.arguments);
  return {
    type,
    declaredType: record?.type ?? type,
    isTranslated: record !== undefined,
    isMadeDurable: record?.durable === false,
    hasLimitArgument: record?.added?.includes(DELIVERY_LIMIT) === true,
    leftOut: Object.keys(record?.leftOut ?? {}),
  };
}

/** The types of a queue on the home, which may have been made since that was read. */
export function heldOrNew(vhost: string, name: string, home: Dialect): Pick<Held, "type" | "declaredType"> {
  const plain = { vhost, name, durable: true, exclusive: false, autoDelete: false, arguments: {} };
  return vhostOf(home, vhost).queues.get(name) ?? translateQueue(plain, home, home);
}

/** Whether a node may hold as a quorum queue what its clients take for a classic one. */
export function mayBeConverted(vhost: string, name: string, node: Dialect, home: Dialect): boolean {
  const { defaultType, queues } = vhostOf(node, vhost);
  const held = queues.get(name);
  return (held && held.type !== held.declaredType) || (defaultType === "quorum" && meansClassic(home, vhost));
}
