/** The nodes, what befalls them, and as much of the real fleet as the core depends on. */

import type { FleetView, NodeMode } from "../../src/core/fleet-view.ts";
import { ModelNode } from "./model-node.ts";
import type { World } from "./world.ts";

interface Member {
  node: ModelNode;
  mode: NodeMode;
  generation: number;
  /** Its probe has broken, whatever the node has done since. */
  failed: boolean;
}

interface Watchers {
  show(view: FleetView): void;
  isAttached(node: string): boolean;
  /** Some client's method is under way. */
  isChanging(): boolean;
  /** A client with exclusive queues may now have to be closed. */
  linksLost(): void;
}

export class ModelFleet {
  readonly members: Member[];
  private home: Member | undefined;
  private homeHasMoved = false;
  private viewIsStale = false;

  constructor(
    private readonly world: World,
    private readonly watchers: Watchers,
  ) {
    // The home of the moment sets the client's frame size, so another node's may be smaller.
    this.members = ["a", "b", "c"].slice(0, world.random.pick([1, 2, 3, 3, 3])).map((name) => {
      const node = new ModelNode(world, name, name === "c" ? 4096 : 8192);
      return { node, mode: "up", generation: 0, failed: false };
    });
    this.home = this.members[0];
  }

  member(name: string) {
    return this.members.find(({ node }) => node.name === name)!;
  }

  get view(): FleetView {
    const nodes = this.members.map(({ node: { name }, mode, generation }) => ({
      name,
      id: name,
      mode,
      generation,
    }));
    return { home: this.home?.node.name, reason: "simulated", nodes };
  }

  repair(name: string, why: string) {
    const { world } = this;
    world.note(`repair ${name}: ${why}`);
    world.check(!world.steady, `node ${name} needs repair with no fault: ${why}`);
    const member = this.member(name);
    if (member.mode === "up") member.mode = "joining";
    world.upsets++;
    world.moves++;
    this.viewIsStale = true;
  }

  private publishView() {
    const { world, members, home: previous } = this;
    if (this.home?.mode !== "up") this.home = members.find(({ mode }) => mode === "up");
    if (!this.home) {
      // After an outage there is no one to match, so the first node back serves at once.
      this.home = members.find(({ mode }) => mode !== "down");
      world.routesAlike = false;
      world.moves++;
    }
    if (this.home) this.home.mode = "up";
    else this.watchers.linksLost();
    this.homeHasMoved ||= this.home !== previous;
    const { view } = this;
    world.note(
      `fleet: home ${view.home}, ${view.nodes.map(({ name, mode }) => `${name} ${mode}`).join(", ")}`,
    );
    world.upsets++;
    this.viewIsStale = false;
    this.watchers.show(view);
  }

  /** One round of what the real fleet does. True if the view changed. */
  watch() {
    let changed = this.viewIsStale;
    for (const member of this.members) {
      const { node, mode } = member;
      const alive = node.running && !node.frozen;
      if (mode !== "down" && (!alive || member.failed)) member.mode = "down";
      else if (mode === "down" && alive)
        Object.assign(member, { mode: "joining", generation: member.generation + 1, failed: false });
      else if (mode === "joining" && !this.viewIsStale) this.join(member);
      if (mode !== "down" && member.mode === "down") node.failures++;
      changed ||= mode !== member.mode;
    }
    if (changed) this.publishView();
    return changed;
  }

  private join(member: Member) {
    const { world, home } = this;
    const { node } = member;
    // What is unread from before it was marked down would land after the sync.
    if ([...node.connections].some(({ endpoint }) => endpoint.finished)) return;
    // A new home may have yet to get a change that this node already has, and that the match would undo.
    if (home && node.match(home.node) && this.homeHasMoved && this.watchers.isChanging())
      world.routesAlike = world.steady = false;
    if (!this.watchers.isAttached(node.name)) return;
    member.mode = "up";
    world.moves++;
  }

  /** Drains a node while another serves, or undrains it. */
  drain(member: Member = this.world.random.pick(this.members)) {
    const isSpare =
      member.mode === "up" && this.members.some((other) => other !== member && other.mode === "up");
    if (!isSpare && member.mode !== "draining") return;
    member.mode = isSpare ? "draining" : "joining";
    this.world.moves++;
    this.world.reach("drain");
    this.publishView();
  }

  fault() {
    const { world } = this;
    const member = world.random.pick(this.members);
    const { node } = member;
    if (!node.running) return;
    const [name, apply] = world.random.weighted<[string, () => void]>([
      [3, ["killed", () => (node.stop(false), (member.failed = true))]],
      [1, ["stopped", () => (node.stop(true), (member.failed = true))]],
      [3, ["frozen", () => (node.frozen = true)]],
      [1.5, ["under an alarm", () => this.raiseAlarm(node)]],
      [2, ["cut off from one link", () => this.cutLink(node)]],
      [1.5, ["refusing new logins", () => ((node.refusesLogins = true), this.cutLink(node))]],
      [4, ["timing a consumer out", () => this.timeOut(node)]],
    ]);
    world.note(`FAULT: node ${node.name} is ${name}`);
    world.steady = false;
    world.upsets++;
    apply();
  }

  private raiseAlarm(node: ModelNode) {
    node.alarm = this.world.hadAlarm = true;
    // A change need not wait for the publishes that it stops.
    this.world.routesAlike = false;
  }

  private cutLink(node: ModelNode) {
    const { random } = this.world;
    const connection = random.pick([...node.connections]);
    if (!connection) return;
    const { endpoint } = connection;
    connection.wasCut = true;
    this.watchers.linksLost();
    // The node may read the rest of the old link after the start of the new one.
    this.world.routesAlike = false;
    endpoint.truncate(random);
    endpoint.other.truncate(random);
  }

  private timeOut(node: ModelNode) {
    const channel = this.world.random.pick(node.channels.filter(({ unacked }) => unacked.size > 0));
    if (!node.frozen) channel?.timeOut();
  }

  heal({ node, failed, mode }: Member) {
    // A broker takes seconds to start, and its probe breaks at once.
    if (failed && mode !== "down") this.watch();
    if (!node.running || node.frozen || node.alarm) this.world.note(`node ${node.name} heals`);
    node.running = true;
    node.frozen = node.refusesLogins = false;
    node.clearAlarm();
  }
}
