import { createHash } from "node:crypto";
import type { Health, NodeConfig } from "./options.ts";
import type { NodeMode } from "../core/fleet-view.ts";
import type { Logger as Log } from "pino";
import { formatAddress, type Address } from "./connect.ts";
import { Probe } from "./probe.ts";
import type { Traffic } from "./traffic.ts";

export interface FleetOptions {
  readonly nodes: readonly NodeConfig[];
  readonly health: Health;
  readonly log: Log;
  readonly traffic: Traffic;
}

export interface NodeStatus {
  readonly name: string;
  readonly state: "down" | "syncing" | "up" | "blocked" | "draining" | "drained";
  readonly reason: string;
  readonly home: boolean;
  readonly address: string;
}

interface Member {
  readonly name: string;
  readonly probe: Probe;
  mode: NodeMode;
  life: number;
  /** Names the join in progress, so that the result of an earlier one is ignored. */
  join: number;
}

/** Decides which nodes serve and which is the home, and tells the side that carries clients. */
export class Fleet {
  #options: FleetOptions;
  #members: Member[] = [];
  #home: Member | undefined;

  constructor(options: FleetOptions) {
    this.#options = options;
  }

  async start(): Promise<void> {
    this.#members = this.#options.nodes.map((node) => {
      const probe = new Probe(
        node,
        () => this.#options.health.downAfterMs,
        () => this.#probed(member),
      );
      const member: Member = { name: node.name, probe, mode: "down", life: 0, join: 0 };
      return member;
    });
    this.#publish();
  }

  async stop(): Promise<void> {
    await Promise.all(this.#members.map(({ probe }) => probe.stop()));
  }

  async reconfigure(nodes: readonly NodeConfig[], health: Health): Promise<void> {
    if (JSON.stringify(nodes) !== JSON.stringify(this.#options.nodes)) {
      throw new Error("changing the nodes needs a restart");
    }
    this.#options = { ...this.#options, health };
  }

  address(name: string): Address {
    return this.#member(name).probe.address;
  }

  suspect(name: string): void {
    this.#member(name).probe.probeNow();
  }

  repair(name: string, reason: string): void {
    const member = this.#member(name);
    this.#options.log.warn({ node: name, reason }, "node disagrees with the home");
    if (member.mode === "up" && member !== this.#home) member.mode = "joining";
    queueMicrotask(() => (member.mode === "joining" ? this.#join(member) : this.#publish()));
  }

  ready(): boolean {
    return this.#home !== undefined;
  }

  nodes(): NodeStatus[] {
    return this.#members.map((member) => ({
      name: member.name,
      state: member.mode === "joining" ? "syncing" : member.mode,
      reason: member.mode === "down" ? member.probe.reason : "",
      home: member === this.#home,
      address: formatAddress(member.probe.address),
    }));
  }

  #member(name: string): Member {
    const member = this.#members.find((other) => other.name === name);
    if (!member) throw new Error(`no node is named "${name}"`);
    return member;
  }

  #probed(member: Member): void {
    const { alive, life, reason } = member.probe;
    if (alive === false) {
      this.#options.log.warn({ node: member.name, reason }, "node is down");
      member.mode = "down";
    } else if (alive && life !== member.life) {
      member.life = life;
      member.mode = "joining";
      this.#join(member);
      return;
    }
    this.#publish();
  }

  #join(member: Member): void {
    const join = ++member.join;
    this.#publish();
    void this.#options.traffic.attached(member.name).then(() => {
      if (join !== member.join || member.mode !== "joining") return;
      member.mode = "up";
      this.#options.log.info({ node: member.name }, "node is up");
      this.#publish();
    });
  }

  #publish(): void {
    const members = this.#members;
    if (this.#home?.mode !== "up") {
      const starting = members.every(({ join }) => join <= 1) && !this.#home;
      const first = members.find(({ probe }) => probe.alive !== false);
      const up = members.filter(({ mode }) => mode === "up");
      this.#home = starting
        ? up.find((member) => member === first)
        : up.toSorted((a, b) => (a.name < b.name ? -1 : 1))[0];
    }
    this.#options.traffic.setFleet({
      home: this.#home?.name,
      reason: this.#home ? "" : members.map(({ name, probe }) => `node ${name}: ${probe.reason}`).join("; "),
      nodes: members.map(({ name, mode, probe }) => ({
        name,
        id: createHash("sha256").update(name).digest("hex").slice(0, 8),
        mode,
        generation: probe.generation,
      })),
    });
  }
}
