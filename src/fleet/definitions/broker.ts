import { type Broker, isAtLeast } from "../../translation/dialect.ts";
import type { Management } from "../rabbit/management.ts";

interface Overview {
  readonly rabbitmq_version?: string;
  readonly default_queue_type?: string;
  readonly is_op_policy_updating_enabled?: boolean;
}

interface Feature {
  readonly name: string;
  readonly deprecation_phase: string;
  /** Older versions give only the phase, whatever their configuration says. */
  readonly state?: string;
}

/** Only those that translation has an answer to. */
const FEATURES = [
  "classic_queue_mirroring",
  "global_qos",
  "queue_master_locator",
  "transient_nonexcl_queues",
];

export async function readBroker(management: Pick<Management, "get">): Promise<Broker> {
  const overview = await management.get<Overview>(
    "/overview?columns=rabbitmq_version,default_queue_type,is_op_policy_updating_enabled",
  );
  const { rabbitmq_version: version = "", default_queue_type: type = "undefined" } = overview ?? {};
  const broker = { version, denied: [], defaultType: type === "undefined" ? "classic" : type };
  if (!isAtLeast(broker, 3, 13)) return broker;
  const features = (await management.get<Feature[]>("/deprecated-features")) ?? [];
  const denied = FEATURES.filter((name) => features.some((each) => each.name === name && isDenied(each)));
  if (overview?.is_op_policy_updating_enabled === false) denied.push("operator_policy_changes");
  return { ...broker, denied };
}

function isDenied({ name, deprecation_phase: phase, state }: Feature): boolean {
  if (state !== undefined) return state !== "permitted";
  // A denied global qos is ignored without a word, and Warren can always enforce it instead.
  return phase !== "permitted_by_default" || name === "global_qos";
}
