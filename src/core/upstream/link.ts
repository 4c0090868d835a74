import { FRAME_OVERHEAD, PROTOCOL_HEADER } from "../../amqp/frames.ts";
import { type Method, type MethodName, decodeMethod, encodeMethod, idOf } from "../../amqp/methods.ts";
import { CommandReader, type CommandSink } from "../../amqp/reader.ts";
import { type CloseReason, NORMAL_CLOSE, Refusal, reason } from "../../amqp/refusal.ts";
import { translateMethod } from "../../translation/methods.ts";
import type { Context } from "../context.ts";
import type { Origin, Peer } from "../host.ts";
import { isAtLeast } from "../../translation/dialect.ts";
import { Intake } from "../budget.ts";
import type { Copies } from "../stamps/copies.ts";
import type { Broker } from "./brokers.ts";
import { Lane, type LaneOwner } from "./lane.ts";
import { LeaderWatch } from "./leader-watch.ts";
import {
  BACKGROUND_LOGINS,
  DOUBT_PING_MS,
  FAREWELL_MS,
  HANDSHAKE_MS,
  LINK_FRAME_MAX,
  LINK_HEARTBEAT_S,
  LOOK_MS,
  SILENT_CLOSE_MS,
  SMALLEST_FRAME_MAX,
  STALL_PUBLISHES,
} from "../limits.ts";
import { givesUp } from "./loss.ts";
import type { Node, Nodes } from "./node.ts";
import { type Outbox, Wire } from "../wire.ts";

export interface LinkHub extends Context, Pick<Nodes, "home" | "isLone"> {
  readonly outbox: Outbox;
  readonly copies: Copies;
  /** The home's, as last seen. */
  serverProperties: Buffer | undefined;
}

/** Who a link logs in as. */
export interface LinkLogin {
  /** Equal for two clients exactly when one may take over the other's link. */
  readonly key: string;
  startOk(proxy?: string): Method<"connection.start-ok">;
}

/** What a client has agreed after its login. */
export interface Session {
  readonly vhost: string;
  readonly frameMax: number;
  readonly heartbeatMs: number;
}

export interface LinkOwner {
  readonly login: LinkLogin | undefined;
  readonly session: Session | undefined;
  readonly origin?: Origin;
  /** Whether another link would do as well as this one. */
  canDoWithout(link: Link): boolean;
  /** It moved a stage on, was blocked or unblocked, or has an answer to `update-secret`. */
  linkChanged(link: Link): void;
  /** Called before its lanes end. `reason` is the node's, if it gave one. */
  linkLost(link: Link, reason: CloseReason | undefined, cause: string): void;
  /** Called after its lanes have ended. */
  wake(): void;
  /** It has read a chunk, and may have filled the client's output. */
  linkRead(): void;
  broken(error: unknown): void;
}

type Stage =
  "connecting" | "greeted" | "authenticating" | "authenticated" | "opening" | "open" | "closing" | "gone";

/** The stage in which each of a node's handshake methods is due. */
const HANDSHAKE_STAGES: Partial<Record<MethodName, Stage>> = {
  "connection.start": "connecting",
  "connection.tune": "authenticating",
  "connection.open-ok": "opening",
};

/** A node may send a header frame of any size that another client was allowed to publish. */
const LARGEST_FRAME_BYTES = 128 * 1024 * 1024;

/** One client's connection to one node. Its handshake goes as far as the client's own has. */
export class Link implements Peer, CommandSink {
  readonly node: Node;
  readonly broker: Broker;
  readonly wire: Wire;
  readonly intake: Intake;
  readonly reader: CommandReader = new CommandReader(this, LARGEST_FRAME_BYTES, Infinity);
  owner: LinkOwner;
  stage: Stage = "connecting";
  tune: Method<"connection.tune"> | undefined;
  frameMax = 0;
  /** The node's reason, while an alarm keeps it from reading this link. */
  blocked: string | undefined;
  /** The client cannot do without it: it carries a publish that could not go elsewhere, or owes an answer. */
  isNeeded = false;
  /** The node closed it over something the client sent, which a replay might send again. */
  poisoned = false;
  /** It has had a consumer, a delivery or an exclusive queue, which its broker may keep for it. */
  holdsQueues = false;
  /** It was given up for its silence, so its broker may still be running. */
  wasSilent = false;
  secretsPending = 0;
  /** Read from the real clock before the node saw the credentials. */
  loginAtMs = 0;
  private readonly hub: LinkHub;
  private readonly lanes = new Map<number, Lane>();
  private side: Lane | undefined;
  private sideUsedAtMs = 0;
  private loginBytes = 0;
  /** The run of its broker that it is known to lead to. */
  private run: number;
  private doubt: { readonly sinceMs: number; ping?: Lane | undefined; pingAtMs: number } | undefined;
  private deadlineMs: number;
  /** It counts among its node's logins under way. */
  private loggingIn: boolean;

  constructor(hub: LinkHub, node: Node, owner: LinkOwner, avoided?: Broker) {
    this.hub = hub;
    this.node = node;
    this.owner = owner;
    this.deadlineMs = hub.nowMs + (node.brokers.silenceMs ?? HANDSHAKE_MS);
    this.broker = node.brokers.choose(avoided);
    this.broker.links++;
    this.run = this.broker.run;
    this.loggingIn = owner.session !== undefined;
    if (this.loggingIn) node.logins++;
    node.links++;
    hub.stats.linksOpened++;
    const route = { broker: this.broker.address, origin: owner.origin };
    this.wire = new Wire(hub.host.connect(node.name, this, route), hub.outbox, hub.budget.inbound.backlog);
    this.intake = new Intake(hub.budget, hub.budget.outbound, this.reader, this.wire);
    this.wire.raw(PROTOCOL_HEADER);
  }

  get allLanes(): Lane[] {
    return [...this.lanes.values()];
  }

  get laneCount(): number {
    return this.lanes.size;
  }

  /** Whether a lane number is about to come free. */
  get hasClosingLane(): boolean {
    return this.allLanes.some((lane) => lane.state === "closing");
  }

  /** Whether a node may have taken a message from a queue for it, and would not put that back. */
  get awaitsUnacked(): boolean {
    return this.allLanes.some((lane) => lane.awaitsUnacked);
  }

  get isInDoubt(): boolean {
    return !this.broker.isUsable || this.broker.run !== this.run;
  }

  /** Takes the client's own number where it can, which spares rewriting frames. Undefined if none is free. */
  openLane(preferred: number, owner: LaneOwner): Lane | undefined {
    const most = this.tune!.channelMax || 0xffff;
    if (this.lanes.size >= most) return undefined;
    let number = Math.min(preferred, most);
    while (this.lanes.has(number)) number = number === 1 ? most : number - 1;
    const lane = new Lane(this, number, owner);
    if (this.node.brokers.areElecting(this.hub.nowMs)) lane.watch = new LeaderWatch(this.hub, lane, true);
    this.lanes.set(number, lane);
    return lane;
  }

  /** An alarm, its own broker's silence, or a client that is behind in reading explains a lane's silence too. */
  replaceStuckLanes(): void {
    const isExcused =
      this.stage !== "open" || this.blocked !== undefined || this.isInDoubt || this.wire.paused;
    const lanes = this.allLanes;
    const stuck = lanes.filter((lane) => this.watchOf(lane).isStuck(isExcused));
    if (stuck.length > 0) this.node.brokers.foundLeaderless(this.hub.nowMs);
    // A broker stops reading a whole connection once one channel has fallen a few hundred publishes behind.
    if (stuck.every(({ publishes }) => publishes.size <= STALL_PUBLISHES))
      for (const lane of stuck) lane.replace();
    else if (this.owner.canDoWithout(this) && lanes.every((lane) => lane.isReplaceable))
      this.drop("it waits for a queue's leader that has fallen silent");
  }

  /** False while a consumer of that queue might be sent to a leader that has fallen silent. */
  mayConsume(lane: Lane, queue: string): boolean {
    const { brokers } = this.node;
    const isSettled = !brokers.isSoonAfter(brokers.silentAtMs, this.hub.nowMs);
    return isSettled || this.stage !== "open" || this.watchOf(lane).mayConsume(queue);
  }

  private watchOf(lane: Lane): LeaderWatch {
    return (lane.watch ??= new LeaderWatch(this.hub, lane, false));
  }

  /** A client's method in the form that this node needs. */
  translate(method: Method): Method {
    const { node, hub, owner } = this;
    return translateMethod(
      method,
      owner.session?.vhost ?? "",
      node.habits.dialect,
      (hub.home ?? node).habits.dialect,
    );
  }

  /** A lane for questions whose refusal must close nothing else. It stays while it is in use. */
  sideLane(): Lane | undefined {
    this.sideUsedAtMs = this.hub.nowMs;
    if (this.side?.state !== "open") this.side = this.openLane(0xffff, { wake() {} });
    return this.side;
  }

  /** The owner is woken once its number is free. */
  closeSideLane(): void {
    this.side?.close({ wake: () => this.owner.wake() });
    this.side = undefined;
  }

  release(lane: Lane): void {
    this.lanes.delete(lane.number);
  }

  receive(chunk: Buffer, length: number = chunk.length): void {
    this.wire.heard = true;
    this.hub.pacer.readBytes += length;
    try {
      this.reader.push(chunk, 0, length);
      this.intake.update();
      this.owner.linkRead();
    } catch (error) {
      if (!(error instanceof Refusal)) this.owner.broken(error);
      this.closed(
        error instanceof Refusal ? `it does not speak AMQP 0-9-1 (${error.message})` : "internal error",
      );
    }
  }

  /** The client waits for an answer on it. */
  awaited(): void {
    if (this.blocked !== undefined) this.isNeeded = true;
  }

  answered(lane: Lane): void {
    this.hub.pacer.arrived(lane.pace, 1);
  }

  drained(): void {
    this.wire.recount();
  }

  oversized(): void {}

  command(channel: number, bytes: Buffer, start: number, end: number): void {
    if (channel === 0) this.connectionMethod(decodeMethod(bytes, start));
    else this.lanes.get(channel)?.command(bytes, start, end);
  }

  private connectionMethod(method: Method): void {
    const expected = HANDSHAKE_STAGES[method.name] ?? this.stage;
    if (expected !== this.stage) return this.closed(`it sent ${method.name} out of turn`);
    switch (method.name) {
      case "connection.close":
        this.wire.method(0, { name: "connection.close-ok" });
        this.wire.end();
        return this.lose(method, method.replyText);
      case "connection.close-ok":
        return this.closed("closed");
      case "connection.start":
        // The home may have moved since this link was opened for a first client, which waits for its greeting.
        if (this.node === this.hub.home || !this.hub.serverProperties)
          this.hub.serverProperties = method.properties;
        this.node.habits.greeted(method.properties);
        this.node.nextTryAtMs = undefined;
        this.stage = "greeted";
        // Behind a balancer, only the greeting had to come quickly.
        if (this.node.brokers.silenceMs !== undefined) this.deadlineMs = this.hub.nowMs + HANDSHAKE_MS;
        break;
      case "connection.tune":
        this.tune = method;
        this.stage = "authenticated";
        break;
      case "connection.open-ok":
        this.stage = "open";
        this.deadlineMs = Infinity;
        this.endLogin();
        break;
      case "connection.blocked":
        this.blocked = method.reason;
        break;
      case "connection.unblocked":
        this.blocked = undefined;
        this.isNeeded = false;
        break;
      case "connection.update-secret-ok":
        this.secretsPending--;
        break;
      default:
        return this.closed(`it sent ${method.name}, which Warren does not support`);
    }
    this.advance();
    this.owner.linkChanged(this);
  }

  /** Sends the next step of the handshake, if the client has supplied it. */
  advance(): void {
    const { login, session } = this.owner;
    if (this.stage === "greeted" && login) {
      this.loginAtMs = this.hub.host.clockMs();
      const startOk = encodeMethod(0, login.startOk(this.hub.host.id));
      this.loginBytes = startOk.length - FRAME_OVERHEAD;
      this.stage = "authenticating";
      // Later versions have a setting for it, so they are asked.
      const { broker } = this.node.habits.dialect;
      const isTooLarge = this.loginBytes > SMALLEST_FRAME_MAX && broker.version && !isAtLeast(broker, 3, 13);
      if (isTooLarge) this.refuseLargeLogin();
      else this.wire.raw(startOk);
    } else if (this.stage === "authenticated" && session) {
      // The client's own frame size, where the node allows it, lets bodies pass in their frames.
      const { channelMax, frameMax } = this.tune!;
      this.frameMax = Math.max(
        SMALLEST_FRAME_MAX,
        Math.min(Math.max(session.frameMax, LINK_FRAME_MAX), frameMax || Infinity),
      );
      // A peer is given up after two and a half heartbeats.
      const { silenceMs } = this.node.brokers;
      // The only node must not end a link sooner than it would the client's own connection.
      const usualMs = Math.max(LINK_HEARTBEAT_S * 1000, this.hub.isLone ? session.heartbeatMs : 0);
      const heartbeat = Math.ceil((silenceMs ?? usualMs) / 1000);
      this.wire.heartbeatMs = heartbeat * 1000;
      this.wire.method(0, {
        name: "connection.tune-ok",
        channelMax,
        frameMax: this.frameMax,
        heartbeat,
      });
      this.wire.method(0, { name: "connection.open", vhost: session.vhost, capabilities: "", insist: false });
      this.stage = "opening";
    }
  }

  /** A link whose login is under way may have sent the old secret, so it is built again. */
  updateSecret(method: Method<"connection.update-secret">): void {
    if (this.stage !== "open") return this.drop("its secret changed");
    this.secretsPending++;
    this.wire.method(0, method);
  }

  private endLogin(): void {
    if (!this.loggingIn) return;
    this.loggingIn = false;
    this.node.logins--;
    // One that is woken may no longer need its turn.
    for (const next of this.node.awaitingLogin) {
      if (this.node.logins >= BACKGROUND_LOGINS) return;
      this.node.awaitingLogin.delete(next);
      next.wake();
    }
  }

  close(): void {
    if (this.stage === "closing") return;
    if (this.stage !== "open") return this.drop("closed");
    this.stage = "closing";
    this.deadlineMs = this.hub.nowMs + FAREWELL_MS;
    this.wire.setPaused(false);
    this.wire.method(0, { name: "connection.close", ...NORMAL_CLOSE });
  }

  tick(): void {
    if (this.side && this.hub.nowMs - this.sideUsedAtMs > 2 * LOOK_MS) this.closeSideLane();
    const isMute = !this.wire.tick(this.hub.nowMs);
    // Behind a balancer, short heartbeats stand in for the fleet's word on the broker.
    if (isMute && this.node.brokers.silenceMs === undefined) this.leaveSilent("it missed its heartbeats");
    else if ((isMute || this.isInDoubt) && this.stage !== "closing") this.weighDoubt();
    else if (this.hub.nowMs >= this.deadlineMs) this.drop("it did not answer in time");
    else this.doubt = undefined;
  }

  private weighDoubt(): void {
    const { broker, hub, wire, owner } = this;
    const { nowMs } = hub;
    const isOpen = this.stage === "open";
    const doubt = (this.doubt ??= { sinceMs: nowMs, pingAtMs: nowMs });
    // Under an alarm it would answer no ping.
    const heardAtMs = this.blocked === undefined ? wire.heardAtMs : nowMs;
    if (isOpen && broker.isUsable && broker.run !== this.run && heardAtMs > broker.changedAtMs)
      return void (this.run = broker.run);
    const isGivenUp = givesUp({
      isOpen,
      hasBetter: this.node.brokers.hasResponsive,
      backMs: broker.isUsable ? nowMs - broker.changedAtMs : undefined,
      silentMs: nowMs - Math.max(heardAtMs, doubt.sinceMs),
      isMovable: owner.canDoWithout(this),
      heartbeatMs: owner.session?.heartbeatMs ?? 0,
      holdForMs: hub.settings.holdForMs,
    });
    if (isGivenUp) return this.leaveSilent("its broker failed");
    if (!isOpen || nowMs < doubt.pingAtMs || doubt.ping?.state === "closing") return;
    doubt.pingAtMs = nowMs + DOUBT_PING_MS;
    (doubt.ping = this.openLane(0xffff, { wake() {} }))?.close();
  }

  private leaveSilent(cause: string): void {
    this.wasSilent = this.stage === "open";
    this.drop(cause);
  }

  /** The socket has ended. RabbitMQ hangs up on a login that is too large, and says why only in its log. */
  closed(cause: string): void {
    const isLarge = this.stage === "authenticating" && this.loginBytes > SMALLEST_FRAME_MAX;
    // It waits three seconds first, which a broker that dies just then does not.
    if (isLarge && this.hub.host.clockMs() - this.loginAtMs >= SILENT_CLOSE_MS) this.refuseLargeLogin();
    else this.drop(cause);
  }

  drop(cause: string): void {
    if (this.stage !== "gone") this.lose(undefined, cause);
  }

  private refuseLargeLogin(): void {
    const text =
      `the credentials and client properties take ${this.loginBytes} bytes, more than node ${this.node.name} ` +
      "reads at login (its initial_frame_max: 4096, or 8192 from RabbitMQ 4.1)";
    this.lose(reason("FRAME_ERROR", text, idOf("connection.start-ok")), text);
  }

  private lose(closeReason: CloseReason | undefined, cause: string): void {
    this.wire.destroy();
    this.reader.stop();
    this.intake.update();
    this.node.links--;
    this.broker.links--;
    for (const lane of this.lanes.values()) this.hub.copies.laneLost(lane);
    // Its broker may have died, with queues that were read through other brokers.
    if (this.stage === "open" && this.node.brokers.isCluster) this.hub.copies.nodeFailed(this.node.seed);
    const owner = this.owner;
    try {
      owner.linkLost(this, closeReason, cause);
      this.stage = "gone";
      for (const lane of this.lanes.values()) lane.end(undefined);
      owner.wake();
    } catch (error) {
      this.stage = "gone";
      owner.broken(error);
    }
    this.endLogin();
  }
}
