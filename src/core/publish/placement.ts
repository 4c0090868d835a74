import { findHeader, priorityOf } from "../../amqp/content.ts";
import { ARGUMENTS_OFFSET } from "../../amqp/frames.ts";
import { stringOf } from "../../amqp/tables.ts";
import { holdsAt, shortStringAt, toText } from "../../amqp/text.ts";
import { globToRegExp } from "../../support/glob.ts";
import type { Catalog } from "./catalog.ts";
import type { SpreadRule } from "../fleet-view.ts";
import { exchangeRoute, queueRoute } from "../layout.ts";

export const KEY_HEADER = "x-warren-key";
/** Where a publish's exchange name begins. Its routing key follows. */
export const EXCHANGE_OFFSET: number = ARGUMENTS_OFFSET + 2;

/** Its group's destination, whichever node has least to do, or the node that a hash belongs to. */
export type Placement = "destination" | "any" | number;

export interface Rule {
  matches(vhost: string, exchange: string, routingKey: string): boolean;
  readonly by: SpreadRule["by"];
}

export function compileRule(rule: SpreadRule): Rule {
  const globs = [rule.vhost, rule.exchange, rule.routingKey].map((glob) => globToRegExp(glob));
  return {
    by: rule.by,
    matches: (...names) => names.every((name, index) => globs[index]!.test(toText(name))),
  };
}

/** FNV-1a. Every proxy, of every version, must give one key the same hash. */
export function hashOf(wire: string): number {
  let hash = 0x811c9dc5;
  for (let index = 0; index < wire.length; index++)
    hash = Math.imul(hash ^ wire.charCodeAt(index), 0x01000193);
  return hash | 0;
}

function scramble(value: number): number {
  let bits = Math.imul(value ^ (value >>> 16), 0x85ebca6b);
  bits = Math.imul(bits ^ (bits >>> 13), 0xc2b2ae35);
  return bits ^ (bits >>> 16);
}

/** A hash belongs to the node that scores highest. When a node joins or leaves, only its own keys move. */
export function scoreOf(hash: number, nodeSeed: number): number {
  return scramble(scramble(hash) ^ nodeSeed);
}

/** Places one channel's publishes. It remembers the last route, since a channel mostly repeats it. */
export class Placer {
  /** What the layout knows the last publish by. */
  route = "";
  private readonly catalog: Catalog;
  private readonly vhost: string;
  private readonly clientSpreads: boolean;
  /** The exchange and routing key as they lie in the frame, lengths included. */
  private names = "";
  private rules: readonly Rule[] = [];
  private catalogVersion = -1;
  private hasPriority = false;
  /** Spread, it would miss a subscriber that only one node has. */
  private reachesOutsider = false;
  private placement: Placement = "destination";

  constructor(catalog: Catalog, vhost: string, clientSpreads: boolean) {
    this.catalog = catalog;
    this.vhost = vhost;
    this.clientSpreads = clientSpreads;
  }

  /** `needsRoute` has it bring `route` up to date even if the placement does not depend on that. */
  place(rules: readonly Rule[], bytes: Buffer, start: number, needsRoute: boolean): Placement {
    const key = findHeader(bytes, start, KEY_HEADER);
    const dependsOnRoute = key ? this.catalog.hasOutsidersQueues : rules.length > 0 || this.clientSpreads;
    if (!needsRoute && !dependsOnRoute) return key ? hashOf(stringOf(key)) : "destination";
    this.read(rules, bytes, start);
    return key && !this.reachesOutsider ? hashOf(stringOf(key)) : this.placement;
  }

  /** The publish's route, or undefined if its headers name more queues than that shows. */
  reach(rules: readonly Rule[], { bytes, start }: { bytes: Buffer; start: number }): string | undefined {
    this.read(rules, bytes, start);
    const isToQueue = bytes[start + EXCHANGE_OFFSET] === 0;
    return isToQueue && (findHeader(bytes, start, "CC") || findHeader(bytes, start, "BCC"))
      ? undefined
      : this.route;
  }

  private read(rules: readonly Rule[], bytes: Buffer, start: number): void {
    const at = start + EXCHANGE_OFFSET;
    const hasPriority = this.clientSpreads && priorityOf(bytes, start) > 0;
    if (
      rules === this.rules &&
      hasPriority === this.hasPriority &&
      this.catalog.version === this.catalogVersion &&
      holdsAt(bytes, at, this.names)
    )
      return;
    const exchange = shortStringAt(bytes, at);
    const routingKey = shortStringAt(bytes, at + 1 + exchange.length);
    this.names = bytes.toString("latin1", at, at + 2 + exchange.length + routingKey.length);
    this.route = exchange === "" ? queueRoute(routingKey) : exchangeRoute(exchange);
    this.rules = rules;
    this.hasPriority = hasPriority;
    this.catalogVersion = this.catalog.version;
    this.reachesOutsider =
      this.catalog.hasOutsidersQueues &&
      this.catalog.reachesAny("outsider", this.vhost, exchange, routingKey);
    this.placement = this.reachesOutsider ? "destination" : this.decide(exchange, routingKey);
  }

  private decide(exchange: string, routingKey: string): Placement {
    const by = this.rules.find((rule) => rule.matches(this.vhost, exchange, routingKey))?.by;
    if (by) return by === "message" ? "any" : hashOf(by === "vhost" ? this.vhost : routingKey);
    return this.clientSpreads && this.catalog.canSpread(this.vhost, exchange, routingKey, this.hasPriority)
      ? "any"
      : "destination";
  }
}
