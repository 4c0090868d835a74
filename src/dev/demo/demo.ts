/** `warren dev --demo`: the traffic, and the calls with which the dashboard breaks and mends nodes. */

import { Hono } from "hono";
import type { Fleet } from "../../fleet/fleet.ts";
import type { Rabbit } from "../rabbit.ts";
import { messageOf } from "../../support/errors.ts";
import type { Counts } from "./ledger.ts";
import { DemoTraffic, MESSAGES_PER_SECOND } from "./traffic.ts";

const WATCH_INTERVAL_MS = 250;
/** Sends that begin within this time of a fault count toward its slowest confirm. */
const AFTERMATH_MS = 3000;

/** What has been done to a node's process. Warren is never told, and has to find out. */
export type Condition = "running" | "frozen" | "killed" | "starting";

export interface Fault {
  readonly node: string;
  readonly condition: "killed" | "frozen";
  /** Absent until a send has been confirmed since. */
  slowestConfirmMs?: number;
}

export interface DemoStatus extends Counts {
  readonly firstWaiting: number;
  readonly perSecond: number;
  readonly suppressed: number;
  /** Then `nodes` are the brokers of the fleet's only node. */
  readonly cluster: boolean;
  readonly nodes: readonly { readonly name: string; readonly condition: Condition }[];
  readonly lastFault: Fault | undefined;
}

export class Demo {
  /** To be served behind the admin guard. */
  readonly routes = new Hono();
  private readonly nodes: readonly Rabbit[];
  private readonly cluster: boolean;
  private readonly traffic = new DemoTraffic();
  private readonly conditions = new Map<Rabbit, "frozen" | "starting">();
  private lastFault: Fault | undefined;
  private watcher: NodeJS.Timeout | undefined;

  constructor(nodes: readonly Rabbit[], cluster: boolean) {
    this.cluster = cluster;
    this.nodes = nodes;
    this.routes.get("/", (context) => context.json(this.status()));
    const actions = {
      kill: (node: Rabbit) => this.kill(node),
      freeze: (node: Rabbit) => this.freeze(node),
      revive: (node: Rabbit) => this.revive(node),
    };
    for (const [verb, act] of Object.entries(actions)) {
      this.routes.post(`/:name/${verb}`, async (context) => {
        const node = nodes.find(({ name }) => name === context.req.param("name"));
        if (!node) return context.json({ error: "there is no such node" }, 404);
        if (this.conditionOf(node) === "starting") {
          return context.json({ error: `node ${node.name} is still starting` }, 409);
        }
        return act(node).then(
          () => context.json(this.status()),
          (error: unknown) => context.json({ error: messageOf(error) }, 500),
        );
      });
    }
  }

  async start(url: string, fleet: Fleet): Promise<void> {
    await this.traffic.start(url, this.cluster ? "quorum" : "classic");
    this.watcher = setInterval(() => {
      const isAway = fleet
        .nodes()
        .some(
          ({ state, brokers }) =>
            state === "down" || state === "syncing" || brokers.some(({ alive }) => !alive),
        );
      if (isAway) this.traffic.ledger.interrupt(performance.now());
    }, WATCH_INTERVAL_MS);
  }

  async stop(): Promise<void> {
    clearInterval(this.watcher);
    await this.traffic.stop();
  }

  private status(): DemoStatus {
    return {
      ...this.traffic.ledger.counts(),
      firstWaiting: this.traffic.ledger.firstWaiting,
      perSecond: MESSAGES_PER_SECOND,
      suppressed: this.traffic.suppressed,
      cluster: this.cluster,
      nodes: this.nodes.map((node) => ({ name: node.name, condition: this.conditionOf(node) })),
      lastFault: this.lastFault,
    };
  }

  private conditionOf(node: Rabbit): Condition {
    const condition = this.conditions.get(node);
    return condition === "starting" || node.running ? (condition ?? "running") : "killed";
  }

  private async kill(node: Rabbit): Promise<void> {
    this.measure({ node: node.name, condition: "killed" });
    await node.kill();
  }

  private async freeze(node: Rabbit): Promise<void> {
    if (this.conditionOf(node) !== "running") return;
    this.measure({ node: node.name, condition: "frozen" });
    this.conditions.set(node, "frozen");
    node.freeze();
  }

  private async revive(node: Rabbit): Promise<void> {
    node.thaw();
    this.conditions.set(node, "starting");
    await node.start().finally(() => this.conditions.delete(node));
  }

  private measure(fault: Fault): void {
    const untilMs = performance.now() + AFTERMATH_MS;
    this.lastFault = fault;
    this.traffic.onConfirm = (elapsedMs) => {
      if (performance.now() - elapsedMs > untilMs) return;
      fault.slowestConfirmMs = Math.max(fault.slowestConfirmMs ?? 0, Math.round(elapsedMs));
    };
  }
}
