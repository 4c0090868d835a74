import type { Method } from "../../amqp/methods.ts";
import { type CloseReason, reason } from "../../amqp/refusal.ts";
import { toText } from "../../amqp/text.ts";
import type { Origin } from "../host.ts";
import { Attachment, hasExpired, isNodeFailure } from "./attachment.ts";
import type { Task } from "./call.ts";
import type { Lane, LaneOwner } from "./lane.ts";
import {
  ATTACH_MS,
  ATTACH_RETRY_MS,
  BACKGROUND_LOGINS,
  DENIED_FEATURES,
  ELECTION_RETRY_MS,
  LINK_BREAKS,
  LINK_RETRY_MS,
  LOCKOUT_MS,
  LOGIN_SYNC_MS,
  NEW_NODE_RETRY_MS,
} from "../limits.ts";
import { Link, type LinkHub, type LinkLogin, type LinkOwner, type Session } from "./link.ts";
import type { LinkPool } from "./link-pool.ts";
import { type LockedOutClient, Lockout } from "./lockout.ts";
import type { Node, Nodes } from "./node.ts";

export interface LinksHub extends LinkHub, Nodes {
  readonly pool: LinkPool;
  /** The index of the node that last took a `by: message` publish. */
  rotation: number;
}

export interface LinkedClient extends LockedOutClient {
  readonly login: LinkLogin | undefined;
  readonly session: Session | undefined;
  readonly origin: Origin;
  readonly openedAtMs: number;
  readonly writable: boolean;
  readonly needsEveryLink: boolean;
  readonly channelCount: number;
  readonly owned: {
    readonly hasExclusive: boolean;
    readonly diesWithLink: boolean;
    readonly diesWithBroker: boolean;
    restore(link: Link): Task<CloseReason | undefined>;
  };
  describe(): object;
  wake(): void;
  applyPressure(): void;
  dropCommands(): void;
  close(closeReason: CloseReason): void;
  dismiss(closeReason: CloseReason): void;
  broken(error: unknown): void;
}

/** A client's links: opens them, rebuilds them, and decides whether a loss is the client's business. */
export class Links implements LinkOwner {
  private readonly client: LinkedClient;
  private readonly hub: LinksHub;
  private readonly attachments = new Map<Node, Attachment>();
  /** Nodes that have accepted its login at some time. */
  private readonly acceptedBy = new Set<Node>();
  private released = false;

  constructor(hub: LinksHub, client: LinkedClient) {
    this.client = client;
    this.hub = hub;
  }

  get login(): LinkLogin | undefined {
    return this.client.login;
  }

  get session(): Session | undefined {
    return this.client.session;
  }

  get origin(): Origin {
    return this.client.origin;
  }

  all(): Link[] {
    const links: Link[] = [];
    for (const { link } of this.attachments.values()) if (link) links.push(link);
    return links;
  }

  usable(node: Node): Link | undefined {
    const attachment = this.attachments.get(node);
    return attachment?.usable ? attachment.link : undefined;
  }

  /** Its link to a node at whatever stage, which it starts if it may. */
  ensure(node: Node, urgent: boolean): Link | undefined {
    if (node.mode === "down" || this.released) return undefined;
    let attachment = this.attachments.get(node);
    if (!attachment) this.attachments.set(node, (attachment = new Attachment()));
    if (attachment.link || attachment.final || this.hub.nowMs < attachment.retryAtMs) return attachment.link;
    // After a failure only a new link shows that the node is alive.
    attachment.link = attachment.failingSinceMs === undefined ? this.hub.pool.take(node, this) : undefined;
    if (attachment.link) this.opened(attachment, attachment.link);
    else if (urgent || node.logins < BACKGROUND_LOGINS)
      attachment.link = new Link(this.hub, node, this, attachment.lastBroker);
    else node.awaitingLogin.add(this);
    if (attachment.link) node.awaitingLogin.delete(this);
    return attachment.link;
  }

  openLane(node: Node, channel: LaneOwner & { readonly number: number }, urgent: boolean): Lane | undefined {
    this.ensure(node, urgent);
    const link = this.usable(node);
    const lane = link?.openLane(channel.number, channel);
    if (!lane) link?.closeSideLane();
    if (link && !lane && !link.hasClosingLane && link.laneCount <= this.client.channelCount) {
      const text = `node ${node.name} allows only ${link.laneCount} channels`;
      this.giveUp(node, reason("NOT_ALLOWED", text));
    }
    return lane;
  }

  /** Whether a link to the node is worth waiting for. */
  isComing(node: Node): boolean {
    const attachment = this.attachments.get(node);
    if (this.refusalBy(node) !== undefined) return false;
    return node.mode !== "down" && !this.released && !attachment?.final && !attachment?.lockout;
  }

  /** Why a new node cannot serve this client. It stands until another attempt has had time to fail. */
  refusalBy(node: Node): string | undefined {
    const attachment = node.isNew ? this.attachments.get(node) : undefined;
    if (!attachment) return undefined;
    const { refusal, failingSinceMs = Infinity, problem } = attachment;
    if (refusal && this.hub.nowMs - refusal.atMs < 2 * NEW_NODE_RETRY_MS) return refusal.text;
    return this.hub.nowMs - failingSinceMs > NEW_NODE_RETRY_MS ? problem : undefined;
  }

  /** Why there will be no link to the node. The client has been closed with it. */
  gaveUpOn(node: Node): CloseReason | undefined {
    return this.attachments.get(node)?.final;
  }

  isRestored(node: Node): boolean {
    return this.attachments.get(node)?.restored === true;
  }

  lockoutOn(node: Node): Lockout | undefined {
    return this.attachments.get(node)?.lockout;
  }

  /** Passes a new secret to every link, and tries it on the nodes that refused the old one. */
  updateSecret(method: Method<"connection.update-secret">): void {
    for (const link of this.all()) link.updateSecret(method);
    for (const attachment of this.attachments.values()) if (attachment.lockout) attachment.retryAtMs = 0;
  }

  /** Whether the nodes have accepted all but the last few secrets. One under an alarm reads nothing. */
  secretsAccepted(allBut: number): boolean {
    return this.all().every(
      ({ secretsPending, blocked, node }) =>
        secretsPending <= allBut || (blocked !== undefined && node !== this.hub.home),
    );
  }

  anyForPublishes(): Node | undefined {
    return this.hub.nodes.find((node) => node.takesPublishes && this.usable(node) && !this.gaveUpOn(node));
  }

  private isClear(node: Node): boolean {
    if (node.mode !== "up") return false;
    const attachment = this.attachments.get(node);
    return !attachment || (attachment.failingSinceMs === undefined && attachment.link?.blocked === undefined);
  }

  /** The node with least unconfirmed work, ties in rotation. It keeps an earlier choice that still holds. */
  leastBusy(chosen: Node | undefined, allowed: (node: Node) => boolean): Node | undefined {
    if (chosen && this.isClear(chosen) && allowed(chosen)) return chosen;
    const { hub } = this;
    const { nodes } = hub;
    let best = -1;
    for (let step = 1; step <= nodes.length; step++) {
      const index = (hub.rotation + step) % nodes.length;
      const node = nodes[index]!;
      if ((best < 0 || node.unconfirmed < nodes[best]!.unconfirmed) && this.isClear(node) && allowed(node))
        best = index;
    }
    if (best < 0) return undefined;
    hub.rotation = best;
    return nodes[best];
  }

  /** A blocked link is the client's concern unless its publishes can go elsewhere. */
  blockedReason(): string | undefined {
    for (const { link } of this.attachments.values()) {
      if (link?.blocked === undefined) continue;
      if (link.isNeeded || !this.hub.nodes.some((node) => this.isClear(node))) return link.blocked;
    }
    return undefined;
  }

  setPaused(paused: boolean): void {
    // A link that is still being set up delivers nothing, and a joining node waits for it.
    for (const { link, usable } of this.attachments.values()) link?.wire.setPaused(paused && usable);
  }

  linkChanged(link: Link): void {
    const attachment = this.attachments.get(link.node)!;
    if (link.stage === "open" && !attachment.restored && !attachment.restoring && !attachment.usable) {
      this.opened(attachment, link);
    }
    this.wake();
  }

  private opened(attachment: Attachment, link: Link): void {
    if (attachment.lockout) attachment.failingSinceMs = undefined;
    attachment.lockout = undefined;
    attachment.silentLogins = 0;
    this.acceptedBy.add(link.node);
    const { owned } = this.client;
    const { isNew, brokers } = link.node;
    if (attachment.broke && !isNew && (brokers.isCluster ? owned.diesWithBroker : owned.diesWithLink)) {
      const kinds = brokers.isCluster
        ? "exclusive, auto-delete and non-durable"
        : "exclusive and auto-delete";
      const lost = `which deleted this connection's ${kinds} queues there`;
      this.client.dismiss(reason("CONNECTION_FORCED", `the link to node ${link.node.name} broke, ${lost}`));
    }
    attachment.broke = false;
    this.failing(attachment, "it did not answer", 0);
    attachment.restoring = this.client.owned.restore(link);
    this.restore(attachment, link);
  }

  private restore(attachment: Attachment, link: Link): void {
    const task = attachment.restoring!;
    // Taken out while it runs: a generator cannot be entered twice.
    attachment.restoring = undefined;
    const { done, value: refusal } = task.next();
    if (!done) {
      attachment.restoring = task;
    } else if (refusal) {
      // Often the node has not yet noticed that the previous link is dead. The client need not wait for a follower.
      attachment.usable = link.node !== this.hub.home;
      this.failing(attachment, toText(refusal.replyText), ATTACH_RETRY_MS);
      this.hub.disagree(link.node, `it refused a client's exclusive queue: ${attachment.problem}`);
    } else {
      attachment.usable = attachment.restored = true;
      attachment.failingSinceMs = undefined;
    }
  }

  /** A lost lane has taken an exclusive queue with it, on a node that is not the home. */
  restoreAgain(node: Node): void {
    const attachment = this.attachments.get(node);
    if (!attachment?.restored || node === this.hub.home) return;
    attachment.restored = false;
    this.failing(attachment, "it deleted an auto-delete queue", 0);
    this.hub.disagree(node, "it deleted a client's auto-delete queue");
  }

  private failing(attachment: Attachment, problem: string, retryInMs: number): void {
    attachment.problem = problem;
    attachment.failingSinceMs ??= this.hub.nowMs;
    attachment.retryAtMs = this.hub.nowMs + retryInMs;
  }

  private giveUp(node: Node, closeReason: CloseReason): void {
    if (node.isNew) return this.keepOut(node, closeReason);
    this.attachments.get(node)!.final = closeReason;
    this.client.close(closeReason);
  }

  /** A node that has never joined holds nothing of the client's, so it is the node that must wait. */
  private keepOut(node: Node, { replyText }: CloseReason): void {
    const attachment = this.attachments.get(node)!;
    const text = toText(replyText);
    if (text !== attachment.refusal?.text) this.hub.disagree(node, `it refused a client: ${text}`);
    attachment.refusal = { text, atMs: this.hub.nowMs };
    attachment.retryAtMs = this.hub.nowMs + NEW_NODE_RETRY_MS;
  }

  linkLost(link: Link, closeReason: CloseReason | undefined, cause: string): void {
    const { hub, client } = this;
    const { node } = link;
    const attachment = this.attachments.get(node);
    if (attachment?.link !== link) return;
    attachment.link = attachment.restoring = undefined;
    attachment.usable = attachment.restored = false;
    if (this.released) return;
    const wasOpen = link.stage === "open";
    const metElection = wasOpen && !!closeReason && node.brokers.blamesElection(closeReason, hub.nowMs);
    const isFailure = !closeReason || metElection || isNodeFailure(closeReason, wasOpen);
    const hasOtherBroker = isFailure && node.brokers.isCluster && attachment.failingSinceMs === undefined;
    this.failing(attachment, toText(cause), hasOtherBroker || (wasOpen && !closeReason) ? 0 : LINK_RETRY_MS);

    // It greets and then falls silent each time, as when its authentication backend hangs.
    const isSilent = !closeReason && link.stage === "authenticating" && ++attachment.silentLogins > 1;
    if (isSilent && !node.isNew && client.openedAtMs < Infinity) {
      this.lockOut(node, attachment, cause);
    } else if (isFailure) {
      attachment.lastBroker = link.broker;
      if (wasOpen && node.brokers.isCluster) node.brokers.lostAtMs = hub.nowMs;
      hub.host.suspect(node.name);
      if (!wasOpen) return;
      attachment.broke = true;
      attachment.breaks = hub.nowMs - attachment.brokeAtMs < ATTACH_MS ? attachment.breaks + 1 : 1;
      if (attachment.breaks === 1) attachment.brokeAtMs = hub.nowMs;
      // Every broker would say the same until there is a leader, and the tries must outlast that.
      if (metElection) attachment.retryAtMs = hub.nowMs + attachment.breaks * ELECTION_RETRY_MS;
      if (attachment.breaks < LINK_BREAKS) return;
      this.giveUp(
        node,
        reason("CONNECTION_FORCED", `the link to node ${node.name} keeps breaking: ${cause}`),
      );
    } else if (node.habits.learnFrom(closeReason.replyText) && attachment.denials++ < DENIED_FEATURES) {
      // The next link is asked in a form that the node permits.
      attachment.broke = true;
    } else if (node.isNew) {
      this.keepOut(node, closeReason);
    } else if (wasOpen && hasExpired(closeReason) && link.secretsPending > 0) {
      // The client renewed its token in time, and the node had not read that yet.
      attachment.broke = true;
    } else if (wasOpen) {
      link.poisoned = closeReason.replyCode !== 320 && !hasExpired(closeReason);
      if (link.poisoned) {
        // A new link would only be asked the same thing again.
        attachment.final = closeReason;
        client.dropCommands();
      }
      client.close(closeReason);
    } else if (node === hub.home && client.openedAtMs === Infinity) {
      this.giveUp(node, closeReason);
    } else {
      this.lockOut(node, attachment, closeReason.replyText);
    }
  }

  private lockOut(node: Node, attachment: Attachment, text: string): void {
    const { hub, client } = this;
    if (!attachment.lockout) {
      const fields = { ...client.describe(), node: node.name, reason: toText(text) };
      hub.host.log("warn", fields, "a node refuses a connected client's login");
    }
    // A user that the home has only just accepted may be on its way there.
    const mayBeSynced =
      hub.nowMs - client.openedAtMs < LOGIN_SYNC_MS &&
      !this.acceptedBy.has(node) &&
      !text.includes("connection limit");
    attachment.lockout ??= new Lockout(hub, client, node, mayBeSynced ? LOGIN_SYNC_MS : LOCKOUT_MS);
    attachment.lockout.text = text;
    attachment.retryAtMs = hub.nowMs + attachment.lockout.retryInMs;
  }

  /** These nodes have failed, moved or left the fleet. */
  drop(nodes: readonly Node[]): void {
    const links = nodes.map((node) => this.attachments.get(node)?.link);
    for (const node of nodes) {
      this.attachments.delete(node);
      node.awaitingLogin.delete(this);
    }
    for (const link of links) link?.drop("node failed");
  }

  /** Moves on whatever was waiting for a reply or a turn. */
  advance(): void {
    const { hub, client } = this;
    if (client.needsEveryLink) for (const node of hub.nodes) this.ensure(node, false);
    for (const attachment of this.attachments.values()) {
      if (attachment.restoring) this.restore(attachment, attachment.link!);
    }
  }

  tick(): void {
    const { hub, client } = this;
    let due = false;
    for (const [node, attachment] of this.attachments) {
      attachment.link?.tick();
      // Closing a lane deletes the auto-delete queues that it consumes.
      if (node.brokers.isCluster && !client.owned.diesWithLink)
        attachment.link?.replaceStuckLanes(!client.owned.diesWithBroker);
      if (attachment.failingSinceMs === undefined || attachment.final || this.released) continue;
      if (attachment.lockout) {
        // One that has left cannot be told to publish again, so its login is tried for as long as a node is waited for.
        const waits = !client.writable && hub.nowMs - attachment.failingSinceMs < hub.settings.holdForMs;
        attachment.final = waits ? undefined : attachment.lockout.verdict();
        if (attachment.final) client.dismiss(attachment.final);
      } else if (!node.isNew && hub.nowMs - attachment.failingSinceMs >= ATTACH_MS) {
        const text = `cannot attach to node ${node.name}: ${attachment.problem}`;
        this.giveUp(node, reason("CONNECTION_FORCED", text));
      } else if (attachment.link?.stage === "open" && hub.nowMs >= attachment.retryAtMs) {
        attachment.restoring ??= client.owned.restore(attachment.link);
      }
      due = true;
    }
    if (due || (this.attachments.size < hub.reachableCount && client.needsEveryLink)) client.wake();
  }

  /** The client is done: each link goes to the pool or closes. */
  release(reusable: boolean): void {
    if (this.released) return;
    this.released = true;
    const { login, session } = this;
    for (const [node, attachment] of this.attachments) {
      const { link } = attachment;
      node.awaitingLogin.delete(this);
      attachment.restoring = undefined;
      attachment.usable = false;
      if (link && reusable && login && session && this.hub.pool.offer(link, login, session))
        attachment.link = undefined;
      else link?.close();
    }
  }

  wake(): void {
    try {
      this.client.wake();
    } catch (error) {
      this.client.broken(error);
    }
  }

  linkRead(): void {
    this.client.applyPressure();
  }

  broken(error: unknown): void {
    this.client.broken(error);
  }
}
