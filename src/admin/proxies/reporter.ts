/** Says what this process is doing, to itself, to the other processes of its proxy, and to other proxies. */

import { hostname } from "node:os";
import type { RunningProxy } from "../../proxy/proxy.ts";
import { formatAddress } from "../../support/address.ts";
import { VERSION } from "../../support/version.ts";
import { ClientMeter, openClients } from "./clients.ts";
import { recordHistory } from "./history.ts";
import { type ProcessStatus, question, type Report, type Tick } from "./report.ts";

export function urlOf(proxy: RunningProxy): string {
  return `${proxy.config().listen ? "amqp" : "amqps"}://${formatAddress(proxy.address)}`;
}

export function reasonOf({ hub, fleet }: RunningProxy): string {
  return hub.stopping ? "the proxy is shutting down" : fleet.reason();
}

export class Reporter {
  readonly id: string;
  readonly history: readonly Tick[];
  readonly #proxy: RunningProxy;
  readonly #meter: ClientMeter;

  constructor(proxy: RunningProxy, signal: AbortSignal) {
    this.id = proxy.fleet.peers.self;
    this.#proxy = proxy;
    this.#meter = new ClientMeter(proxy.hub, signal);
    this.history = recordHistory(proxy.hub, signal);
  }

  report(asked: unknown): Report {
    const { historyMs, clients, dependents } = question.parse(asked);
    const {
      home,
      catalog: { uses },
    } = this.#proxy.hub;
    const timeMs = Date.now();
    return {
      id: this.id,
      timeMs,
      status: this.#status(),
      history: this.history.filter((tick) => tick.timeMs > timeMs - historyMs),
      clients: clients && this.#meter.list(clients),
      dependents: dependents && home ? { isPartial: uses.isPartial, rows: uses.dependents(home) } : undefined,
    };
  }

  #status(): ProcessStatus {
    const proxy = this.#proxy;
    const { pid, generation, worker } = proxy.process.identity;
    const nodes = proxy.fleet.nodes();
    const { published = 0, delivered = 0 } = this.history.at(-1) ?? {};
    return {
      name: `${hostname()}:${proxy.address.port}`,
      pid,
      generation,
      worker,
      retired: proxy.process.retired,
      refusedChange: proxy.process.refusedChange,
      version: VERSION,
      ready: proxy.ready(),
      reason: reasonOf(proxy),
      home: nodes.find(({ home }) => home)?.name,
      down: nodes.flatMap(({ name, state }) => (state === "down" ? [name] : [])),
      clients: openClients(proxy.hub).length,
      publishRate: published,
      deliveryRate: delivered,
    };
  }
}
