/** What the core needs from the fleet to suppress duplicates: its peers' word, and where shovels publish. */

import { unescape } from "node:querystring";
import { fromText } from "../amqp/text.ts";
import type { Answer, Copies, Question } from "../core/stamps/copies.ts";
import type { Fleet } from "../fleet/fleet.ts";
import type { Clock } from "../fleet/host.ts";
import type { Management } from "../fleet/rabbit/management.ts";

const TOPIC = "copies";
const RELAYS_EVERY_MS = 2000;
const FIRST_READ_MS = 5000;

export interface Parameter {
  readonly vhost: string;
  readonly component: string;
  readonly value?: { readonly "dest-uri"?: string | string[] };
}

/** The vhosts that these may publish to. A shovel's destination may be any broker, this one included. */
export function relayedVhosts(parameters: readonly Parameter[]): string[] {
  return parameters.flatMap(({ vhost, component, value }) => {
    if (component !== "shovel") return component.startsWith("federation") ? [vhost] : [];
    const paths = [value?.["dest-uri"] ?? []].flat().map((uri) => /^\w+:\/\/[^/?]*\/([^?]*)/.exec(uri)?.[1]);
    return [vhost, ...paths.map((path) => (path ? unescape(path) : "/"))];
  });
}

/** Returns the way to stop. */
export function suppressDuplicates(copies: Copies, fleet: Fleet, clock: Clock): () => void {
  const { peers } = fleet;
  peers.answer<Question>(TOPIC, (question) => copies.answer(question));
  copies.witnesses = {
    self: peers.self,
    present: () => peers.present(),
    ask(question, withinMs, done) {
      void peers
        .ask<Answer>(TOPIC, question, withinMs)
        .then(({ answers, silent }) => done([...answers.values()], silent.length === 0));
    },
  };

  // Each node is asked, since sync does not copy them all. One that cannot say keeps its last word.
  const byNode = new Map<string, string[]>();
  const reading = new Set<Management>();
  /** A node that returns has a new API object. Until when its first answer is waited for. */
  const awaitedUntilMs = new WeakMap<Management, number>();
  const read = (node: string, management: Management): void => {
    if (!awaitedUntilMs.has(management)) awaitedUntilMs.set(management, clock.nowMs() + FIRST_READ_MS);
    if (reading.has(management)) return;
    reading.add(management);
    void management
      .list<Parameter>("/parameters")
      .then((parameters) => {
        byNode.set(node, relayedVhosts(parameters));
        copies.setRelayed([...byNode.values()].flat().map(fromText));
      })
      .catch(() => {})
      .finally(() => {
        reading.delete(management);
        awaitedUntilMs.set(management, 0);
      });
  };
  copies.knowsRelays = () =>
    fleet.apis().every(({ node, management }) => {
      if (management && !awaitedUntilMs.has(management)) read(node, management);
      return !management || awaitedUntilMs.get(management)! < clock.nowMs();
    });
  const readAll = (): void => {
    cancel = clock.after(RELAYS_EVERY_MS, readAll);
    const apis = fleet.apis();
    for (const node of byNode.keys()) if (!apis.some((api) => api.node === node)) byNode.delete(node);
    for (const { node, management } of apis) if (management && copies.isOn) read(node, management);
  };
  let cancel = clock.after(RELAYS_EVERY_MS, readAll);
  return () => cancel();
}
