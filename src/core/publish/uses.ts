/** What clients have asked for that a node alone might not give them, for `warren leave`. It outlasts their connections. */

import type { Method } from "../../amqp/methods.ts";
import { toText } from "../../amqp/text.ts";
import { isAtLeast } from "../../translation/dialect.ts";
import { queueOf } from "../../translation/methods.ts";
import { type Need, needsOf } from "../../translation/needs.ts";
import { heldOrNew } from "../../translation/queues.ts";
import { LINK_FRAME_MAX } from "../limits.ts";
import type { Node } from "../upstream/node.ts";

/** Past this, the use that was seen longest ago is forgotten. */
const MAX_BYTES = 32 * 1024 * 1024;
/** What one costs besides its names and arguments. */
const USE_BYTES = 400;

interface Who {
  readonly user?: string;
  readonly vhost?: string;
  readonly name?: string;
  /** Its library, which tells unnamed clients of one user apart. */
  readonly product?: string;
}

export interface NamedClient {
  readonly vhost: string;
  readonly login: { property(name: string): string | undefined } | undefined;
  describe(): Who;
}

export interface Dependent extends Who, Need {
  readonly queue?: string | undefined;
}

export interface Dependents {
  /** Some may be missing. */
  readonly isPartial: boolean;
  readonly rows: readonly Dependent[];
}

type Use = Method<"queue.declare" | "queue.delete" | "basic.consume" | "basic.qos" | "connection.tune-ok">;

export class Uses {
  /** Some have been forgotten. */
  isPartial = false;
  private readonly uses = new Map<string, { who: string; vhost: string; method: Use; sizeBytes: number }>();
  private sizeBytes = 0;
  private readonly names = new WeakMap<NamedClient, string>();
  /** One client makes many queues that go with it, and their names say nothing. */
  private readonly isPassing: (vhost: string, queue: string) => boolean;

  constructor(isPassing: Uses["isPassing"]) {
    this.isPassing = isPassing;
  }

  note(client: NamedClient, method: Method): void {
    const what = this.keyOf(client.vhost, method);
    if (what === undefined) return;
    let who = this.names.get(client);
    if (who === undefined) {
      const { user, vhost, name } = client.describe();
      const product = client.login?.property("product")?.slice(0, 255);
      this.names.set(
        client,
        (who = JSON.stringify({ user, vhost, name, product: product && toText(product) })),
      );
    }
    const key = `${who}${method.name} ${what}`;
    // The arguments lie in a buffer that holds much else.
    const kept = "arguments" in method ? { ...method, arguments: Buffer.from(method.arguments) } : method;
    const sizeBytes = USE_BYTES + key.length + ("arguments" in method ? method.arguments.length : 0);
    this.forget(key);
    this.uses.set(key, { who, vhost: client.vhost, method: kept as Use, sizeBytes });
    this.sizeBytes += sizeBytes;
    while (this.sizeBytes > MAX_BYTES) {
      this.forget(this.uses.keys().next().value!);
      this.isPartial = true;
    }
  }

  private forget(key: string): void {
    this.sizeBytes -= this.uses.get(key)?.sizeBytes ?? 0;
    this.uses.delete(key);
  }

  private keyOf(vhost: string, method: Method): string | undefined {
    if (method.name === "basic.qos") return method.global && method.prefetchCount > 0 ? "" : undefined;
    if (method.name === "connection.tune-ok") return method.frameMax < LINK_FRAME_MAX ? "" : undefined;
    if (method.name === "queue.delete") return method.ifEmpty || method.ifUnused ? method.queue : undefined;
    if (method.name === "basic.consume")
      return this.isPassing(vhost, method.queue) ? undefined : method.queue;
    if (method.name !== "queue.declare" || method.passive) return undefined;
    const { durable, exclusive, autoDelete, queue } = method;
    return exclusive || autoDelete ? `${durable} ${exclusive} ${method.arguments.length}` : queue;
  }

  /** Who would fail straight on that node, and why. */
  dependents({ habits }: Node): Dependent[] {
    const { dialect } = habits;
    const formOf = (vhost: string, queue: string): ReturnType<typeof heldOrNew> =>
      heldOrNew(toText(vhost), toText(queue), dialect);
    const consumesQuorum = new Set<string>();
    for (const { who, vhost, method } of this.uses.values())
      if (method.name === "basic.consume" && formOf(vhost, method.queue).type === "quorum")
        consumesQuorum.add(who);

    const needs = (who: string, vhost: string, method: Use): Need[] => {
      if (method.name === "queue.declare") return needsOf(queueOf(method, vhost), dialect);
      if (method.name === "connection.tune-ok")
        return isAtLeast(dialect.broker, 4, 1)
          ? [{ change: `ask for a frame_max of at least ${LINK_FRAME_MAX}` }]
          : [];
      if (method.name === "basic.qos") {
        const change = "set its prefetch for each consumer, not with global qos";
        if (consumesQuorum.has(who)) return [{ change }];
        return habits.lacksGlobalQos
          ? [{ change, setting: "set deprecated_features.permit.global_qos = true" }]
          : [];
      }
      const { type, declaredType } = formOf(vhost, method.queue);
      if (type === declaredType) return [];
      if (method.name === "queue.delete") return [{ change: "delete it without if-empty or if-unused" }];
      return method.exclusive
        ? [{ change: "do without an exclusive consumer, which a quorum queue ignores" }]
        : [];
    };
    return [...this.uses.values()].flatMap(({ who, vhost, method }) =>
      needs(who, vhost, method).map((need) => ({
        ...(JSON.parse(who) as Who),
        queue: "queue" in method ? toText(method.queue) : undefined,
        ...need,
      })),
    );
  }
}
