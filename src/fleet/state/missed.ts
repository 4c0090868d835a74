/** What a node missed: how a change is written down, which repeats merge, and in what order they are replayed. Pure. */

import { createHash } from "node:crypto";
import { decodeMethod, encodeMethod, type Method } from "../../amqp/methods.ts";
import type { Item, Kind } from "../definitions/definitions.ts";
import type { Entry } from "../peers/shared.ts";

export type TopologyMethod = Method<
  | "queue.declare"
  | "queue.bind"
  | "queue.unbind"
  | "exchange.declare"
  | "exchange.bind"
  | "exchange.unbind"
  | "exchange.delete"
>;

/** Vhosts and names are in wire form. */
export type Change =
  /** `frame` is the method's own bytes, in base64. */
  | { readonly kind: "method"; readonly vhost: string; readonly frame: string }
  /** A queue was deleted, or with no `queue` a vhost. Its replay destroys no message. */
  | { readonly kind: "deletion"; readonly vhost: string; readonly queue?: string | undefined }
  | DefinitionChange;

/**
 * Any other definition. It may hold a secret, and any `policymaker` can read the shared values. So only a digest of its
 * content is written down, and a replay copies it from a node that has it. With no digest, it was removed.
 */
export interface DefinitionChange {
  readonly kind: "definition";
  readonly of: Kind;
  readonly key: string;
  readonly digest: string | undefined;
  /** What it may replace, so that it cannot undo another history's removal. `ABSENT` is one such. */
  readonly over: readonly string[];
}

export interface Missed {
  readonly change: Change;
}

export const ABSENT = "";

function componentOf({ of, key }: Pick<DefinitionChange, "of" | "key">): string | undefined {
  return of === "parameters" ? (JSON.parse(key) as string[])[1] : undefined;
}

export function isPolicy(change: Pick<DefinitionChange, "of" | "key">): boolean {
  return change.of === "policies" || componentOf(change) === "operator_policy";
}

export function startsShovel(change: DefinitionChange): boolean {
  return componentOf(change) === "shovel" && change.digest !== undefined;
}

export function digestOf(item: Item | undefined): string {
  return item ? hash(item.content) : ABSENT;
}

/** Names one definition with one content. */
export function writtenKey(kind: string, key: string, digest: string): string {
  return hash(JSON.stringify([kind, key, digest]));
}

function hash(content: string | Buffer): string {
  return createHash("sha256").update(content).digest("base64url").slice(0, 16);
}

export function methodChange(vhost: string, method: TopologyMethod): Change {
  return { kind: "method", vhost, frame: encodeMethod(0, method).toString("base64") };
}

export function methodOf({ frame }: { readonly frame: string }): TopologyMethod {
  return decodeMethod(Buffer.from(frame, "base64"), 0) as TopologyMethod;
}

export function keyOfDefinition(kind: Kind, key: string): string {
  return JSON.stringify(["definition", kind, key]);
}

/** A change takes the place of an earlier one with its key. A declare and a delete each have their own. */
export function keyOfChange(change: Change): string {
  if (change.kind === "definition") return keyOfDefinition(change.of, change.key);
  if (change.kind === "deletion") {
    const { vhost, queue } = change;
    return JSON.stringify(queue === undefined ? ["vhost.delete", vhost] : ["queue.delete", vhost, queue]);
  }
  const method = methodOf(change);
  if (!("routingKey" in method))
    return JSON.stringify([method.name, change.vhost, "queue" in method ? method.queue : method.exchange]);
  const [source, kind, destination] = endsOf(method);
  const rest = [method.routingKey, hash(method.arguments)];
  return JSON.stringify(["binding", change.vhost, source, kind, destination, ...rest]);
}

function endsOf(
  binding: Method<"queue.bind" | "queue.unbind" | "exchange.bind" | "exchange.unbind">,
): [source: string, kind: string, destination: string] {
  return "source" in binding
    ? [binding.source, "exchange", binding.destination]
    : [binding.exchange, "queue", binding.queue];
}

/** The queues and exchanges that a key names, each as `[kind, vhost, name]`. */
export function objectsIn(key: string): [kind: string, vhost: string, name: string][] {
  const [what = "", vhost = "", name = "", kind = "", destination = ""] = JSON.parse(key) as string[];
  if (what === "binding")
    return [
      ["exchange", vhost, name],
      [kind, vhost, destination],
    ];
  return /^(queue|exchange)\./.test(what) ? [[what.split(".")[0]!, vhost, name]] : [];
}

/** The keys of the deletes that would take with them what this key makes. */
export function deletesOf(key: string): string[] {
  if (/^\["\w+\.delete"/.test(key)) return [];
  return objectsIn(key).flatMap(([kind, vhost, name]) => [
    JSON.stringify([`${kind}.delete`, vhost, name]),
    JSON.stringify(["vhost.delete", vhost]),
  ]);
}

/** Removals, then declares, then bindings, each in the order made. So a repeat need not keep its first place. */
export function inReplayOrder<Owed extends { key: string; entry: Entry }>(owed: readonly Owed[]): Owed[] {
  const rank = (key: string): number =>
    deletesOf(key).length === 0 ? 0 : key.startsWith('["binding"') ? 2 : 1;
  return owed
    .map((each) => ({ each, rank: rank(each.key) }))
    .sort((a, b) => a.rank - b.rank || a.each.entry.stamp - b.each.entry.stamp)
    .map(({ each }) => each);
}
