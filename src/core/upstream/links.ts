import type { Method } from "../../amqp/methods.ts";
import { type CloseReason, reason } from "../../amqp/refusal.ts";
import { toText } from "../../amqp/text.ts";
import type { Origin } from "../host.ts";
import { Attachment } from "./attachment.ts";
import type { Task } from "./call.ts";
import type { Lane, LaneOwner } from "./lane.ts";
import {
  ATTACH_MS,
  ATTACH_RETRY_MS,
  BACKGROUND_LOGINS,
  DENIED_FEATURES,
  ELECTION_RETRY_MS,
  HEAD_START_MS,
  LINK_BREAKS,
  LINK_RETRY_MS,
  LOCKOUT_MS,
  LOGIN_SYNC_MS,
  NEW_NODE_RETRY_MS,
} from "../limits.ts";
import { Link, type LinkHub, type LinkLogin, type LinkOwner, type Session } from "./link.ts";
import type { LinkPool } from "./link-pool.ts";
import { type LockedOutClient, Lockout } from "./lockout.ts";
import { outcomeOf } from "./loss.ts";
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
  readonly isGone: boolean;
  readonly needsEveryLink: boolean;
  readonly channelCount: number;
  readonly owned: {
    readonly hasExclusive: boolean;
    readonly diesWithLink: boolean;
    lostWith(failure: "link" | "broker" | "node"): string | undefined;
    restore(link: Link, isRebuilt: boolean): Task<CloseReason | undefined>;
  };
  riskOfLeaving(link: Link): string | undefined;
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
  /** Channels wait meanwhile, lest a new publish overtake one that the next link has yet to give back. */
  isDropping = false;
  /** Until then, clients that were closed when its link broke may be declaring their temporary queues again. */
  headStartUntilMs = 0;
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
    if (attachment.failingSinceMs !== undefined && this.hub.isOut && node.nextTryAtMs !== undefined) {
      if (this.hub.nowMs < node.nextTryAtMs) return undefined;
      node.nextTryAtMs = this.hub.nowMs + LINK_RETRY_MS;
    }
    // After a failure only a new link shows that the node is alive.
    attachment.link = attachment.failingSinceMs === undefined ? this.hub.pool.take(node, this) : undefined;
    if (attachment.link) this.opened(attachment, attachment.link);
    else if (urgent || this.hub.isLone || node.logins < BACKGROUND_LOGINS)
      attachment.link = new Link(this.hub, node, this, attachment.lastBroker);
    else node.awaitingLogin.add(this);
    if (attachment.link) node.awaitingLogin.delete(this);
    return attachment.link;
  }

  /** Goes on with another open link to the same node. The caller sees to the old one. */
  replace(link: Link): void {
    this.attachments.get(link.node)!.link = link;
    link.owner = this;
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

  /** Its last attempt at a link has failed. */
  isFailing(node: Node): boolean {
    return this.attachments.get(node)?.failingSinceMs !== undefined;
  }

  canDoWithout(link: Link): boolean {
    const { client } = this;
    return (
      !client.owned.lostWith(link.node.brokers.isCluster ? "broker" : "node") && !client.riskOfLeaving(link)
    );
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
    this.tellOfLoss(link.node, attachment);
    if (attachment.broke && this.hub.isLone) this.headStartUntilMs = this.hub.nowMs + HEAD_START_MS;
    const waitMs = attachment.broke && this.wasAway(link.node, attachment) ? HEAD_START_MS : 0;
    attachment.restoring = this.after(waitMs, this.client.owned.restore(link, attachment.broke));
    attachment.broke = false;
    attachment.cost = undefined;
    attachment.absences = link.node.absences;
    this.failing(attachment, "it did not answer", 0);
    this.restore(attachment, link);
  }

  private *after<Result>(waitMs: number, task: Task<Result>): Task<Result> {
    const untilMs = this.hub.nowMs + waitMs;
    while (this.hub.nowMs < untilMs) yield;
    return yield* task;
  }

  private wasAway(node: Node, { absences }: Attachment): boolean {
    return this.hub.isLone && (this.hub.isOut || absences !== node.absences);
  }

  /** A broken link is hidden only from a client that would then be right in all that it believes. */
  private tellOfLoss(node: Node, attachment: Attachment): void {
    if (!attachment.broke || node.isNew || !this.client.writable) return;
    const wasAway = this.wasAway(node, attachment);
    const lost =
      this.client.owned.lostWith(wasAway ? "node" : node.brokers.isCluster ? "broker" : "link") ??
      attachment.cost;
    if (lost)
      this.client.dismiss(reason("CONNECTION_FORCED", `the link to node ${node.name} broke, which ${lost}`));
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
    const isSilent = !closeReason && link.stage === "authenticating" && !link.isInDoubt;
    const isDenied = !!closeReason && node.habits.learnFrom(closeReason.replyText);
    const outcome = outcomeOf({
      closeReason,
      wasOpen,
      metElection,
      keepsSilent: isSilent && ++attachment.silentLogins > 1,
      wasDenied: isDenied && attachment.denials++ < DENIED_FEATURES,
      wasRenewing: link.secretsPending > 0,
      isNewNode: node.isNew,
      isHome: node === hub.home,
      isLone: hub.isLone,
      isConnected: client.openedAtMs < Infinity,
    });
    const hasOtherBroker = node.brokers.isCluster && attachment.failingSinceMs === undefined;
    const isPrompt = (wasOpen && !closeReason) || link.isInDoubt || hasOtherBroker;
    const retryInMs = outcome === "failure" && isPrompt ? 0 : LINK_RETRY_MS;
    this.failing(attachment, toText(cause), hub.isOut && !wasOpen ? LINK_RETRY_MS : retryInMs);
    if (hub.isLone && link.stage === "connecting") node.nextTryAtMs ??= hub.nowMs + LINK_RETRY_MS;
    if (link.awaitsUnacked) attachment.cost = "may have lost the message of a basic.get with no_ack";
    else if (link.wasSilent && node.brokers.isCluster) attachment.cost ??= client.riskOfLeaving(link);

    switch (outcome) {
      case "failure":
        attachment.lastBroker = link.broker;
        hub.host.suspect(node.name);
        if (wasOpen) this.countBreak(node, attachment, metElection, cause);
        break;
      case "rebuild":
        attachment.broke = true;
        break;
      case "keep-out":
        return this.keepOut(node, closeReason!);
      case "lock-out":
        return this.lockOut(node, attachment, cause);
      case "shut-out":
        this.lockOut(node, attachment, cause);
        return client.dismiss(attachment.lockout!.closeReason("is the only one"));
      case "refusal":
        return this.giveUp(node, closeReason!);
      case "fault":
        link.poisoned = true;
        attachment.final = closeReason;
        client.dropCommands();
        return client.close(closeReason!);
      case "close":
        return client.close(closeReason!);
    }
    // Among several nodes, the fleet may yet say that this one has failed, and the others have the client's queues.
    if (hub.isLone) this.tellOfLoss(node, attachment);
  }

  private countBreak(node: Node, attachment: Attachment, metElection: boolean, cause: string): void {
    const { nowMs } = this.hub;
    if (node.brokers.isCluster) node.brokers.lostAtMs = nowMs;
    attachment.broke = true;
    attachment.breaks = nowMs - attachment.brokeAtMs < ATTACH_MS ? attachment.breaks + 1 : 1;
    if (attachment.breaks === 1) attachment.brokeAtMs = nowMs;
    // Every broker would say the same until there is a leader, and the tries must outlast that.
    if (metElection) attachment.retryAtMs = nowMs + attachment.breaks * ELECTION_RETRY_MS;
    if (attachment.breaks < LINK_BREAKS) return;
    this.giveUp(node, reason("CONNECTION_FORCED", `the link to node ${node.name} keeps breaking: ${cause}`));
  }

  /** The only node has gone away, or is back. The time between is for `health.holdFor` to limit. */
  outageChanged(): void {
    for (const [node, attachment] of this.attachments) {
      if (attachment.failingSinceMs === undefined || attachment.lockout) continue;
      attachment.failingSinceMs = attachment.retryAtMs = this.hub.nowMs;
      this.tellOfLoss(node, attachment);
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
    this.isDropping = true;
    try {
      for (const link of links) link?.drop("node failed");
    } finally {
      this.isDropping = false;
    }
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
      // Under an alarm its broker reads no cancel. A new link takes the last publishes without holding up its queues.
      if (
        client.isGone &&
        hub.isLone &&
        attachment.link?.holdsQueues &&
        attachment.link.blocked !== undefined
      )
        attachment.link.drop("its client has gone");
      // Closing a lane deletes the auto-delete queues that it consumes.
      if (node.brokers.mayHaveStuckLanes(hub.nowMs) && !client.owned.diesWithLink)
        attachment.link?.replaceStuckLanes();
      if (attachment.failingSinceMs === undefined || attachment.final || this.released) continue;
      if (attachment.lockout) {
        // One that has left cannot be told to publish again, so its login is tried for as long as a node is waited for.
        const waits = !client.writable && hub.nowMs - attachment.failingSinceMs < hub.settings.holdForMs;
        attachment.final = waits ? undefined : attachment.lockout.verdict();
        if (attachment.final) client.dismiss(attachment.final);
      } else if (
        !node.isNew &&
        !(hub.isLone && hub.isOut) &&
        hub.nowMs - attachment.failingSinceMs >= ATTACH_MS
      ) {
        const text = `cannot attach to node ${node.name}: ${attachment.problem}`;
        this.giveUp(node, reason("CONNECTION_FORCED", text));
      } else if (attachment.link?.stage === "open" && hub.nowMs >= attachment.retryAtMs) {
        attachment.restoring ??= client.owned.restore(attachment.link, false);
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
