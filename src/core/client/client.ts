import { EMPTY, type Method, decodeMethod, idOf } from "../../amqp/methods.ts";
import { CommandReader, type CommandSink } from "../../amqp/reader.ts";
import { type CloseReason, Refusal, reason, refuse } from "../../amqp/refusal.ts";
import { toText } from "../../amqp/text.ts";
import { Account, Intake } from "../budget.ts";
import { Channel } from "../channel/channel.ts";
import { Closing } from "./closing.ts";
import { Handshake } from "./handshake.ts";
import type { Origin, Peer, Transport } from "../host.ts";
import type { ClientHub } from "./needs.ts";
import {
  HANDSHAKE_BYTES,
  OUTPUT_BYTES,
  STALLED_OUTPUT_BYTES,
  TIGHT_OUTPUT_BYTES,
  YOUNG_CLIENT_MS,
} from "../limits.ts";
import type { Broker } from "../upstream/brokers.ts";
import type { Link, Session } from "../upstream/link.ts";
import { Links } from "../upstream/links.ts";
import type { Login } from "./login.ts";
import type { Node } from "../upstream/node.ts";
import { OwnedTopology } from "./owned-topology.ts";
import { riskOfLeaving } from "./silence.ts";
import type { Target } from "../publish/publisher.ts";
import { Wire } from "../wire.ts";

/** One AMQP connection to the proxy. It outlives its socket until its publishes are confirmed. */
export class Client implements Peer, CommandSink {
  readonly hub: ClientHub;
  readonly origin: Origin;
  readonly wire: Wire;
  readonly reader: CommandReader;
  readonly account: Account;
  readonly links: Links;
  readonly owned: OwnedTopology = new OwnedTopology(this);
  /** Every channel that still has work, whether or not it still has its number. */
  readonly channels = new Set<Channel>();
  handshake: Handshake | undefined;
  /** Takes over the socket of a client that speaks AMQP 1.0, which then never leaves its handshake here. */
  passOn: ((first: Buffer) => void) | undefined;
  /** Where its bytes then go. */
  passesTo: Broker | undefined;
  login: Login | undefined;
  session: Session | undefined;
  vhost = "";
  frameMax = 0;
  channelMax = 0;
  /** It set the property `warren-spread`. */
  spreads = false;
  openedAtMs = Infinity;
  published = 0;
  /** Of its first publish since a reader cleared this. */
  target: Target | undefined;
  delivered = 0;
  /** It is about to be closed, and no publish is taken that it would send again. */
  refusesPublishes = false;
  /** It is behind in reading, so its links are not read either. */
  linksPaused = false;
  /** While there is one, its commands wait. */
  pausedBy: object | undefined;
  /** It was taken off a broker that is still drained. */
  hasMoved = false;
  /** Why the proxy or a node closed it. */
  closeReason: CloseReason | undefined;
  private readonly intake: Intake;
  private readonly numbered = new Map<number, Channel>();
  private readonly closing: Closing;
  /** It takes no more commands, and its channels are finishing. */
  private leaving = false;
  private reusableLinks = true;
  private toldBlocked = false;
  private secretsOwed = 0;

  constructor(hub: ClientHub, transport: Transport, origin: Origin) {
    this.hub = hub;
    this.origin = origin;
    this.wire = new Wire(transport, hub.outbox, hub.budget.outbound.backlog);
    this.reader = new CommandReader(this, HANDSHAKE_BYTES, hub.settings.messageBytes);
    this.account = new Account(hub.budget);
    this.intake = new Intake(hub.budget, hub.budget.inbound, this.reader, this.wire);
    this.closing = new Closing(this);
    this.links = new Links(hub, this);
    this.handshake = new Handshake(this);
  }

  get writable(): boolean {
    return this.closing.writable;
  }

  get isRunning(): boolean {
    return !this.handshake && !this.leaving && this.closing.stage === "open";
  }

  /** No node can serve it. */
  get isStranded(): boolean {
    const { isOut, home } = this.hub;
    return isOut && !(home && this.links.usable(home));
  }

  /** No node has confirmed some of its publishes, or been sent them. */
  get hasPendingPublishes(): boolean {
    return [...this.channels].some((channel) => channel.hasPendingPublishes);
  }

  get isGone(): boolean {
    return !this.closing.readable;
  }

  riskOfLeaving(link: Link): string | undefined {
    return riskOfLeaving(this.hub.catalog, this.vhost, this.consumedQueues, link);
  }

  get isYoung(): boolean {
    return this.hub.nowMs - this.openedAtMs < YOUNG_CLIENT_MS;
  }

  get needsEveryLink(): boolean {
    return this.isRunning && (!this.isYoung || this.owned.hasExclusive);
  }

  /** Past its allowance, it is not read. */
  get heldBytes(): number {
    return this.account.held.bytes;
  }

  get storedBytes(): number {
    return this.account.stored.bytes;
  }

  /** All that is in memory for it and that pausing it would not free. */
  get retainedBytes(): number {
    const arriving = this.links.all().reduce((sum, { intake }) => sum + intake.bytes, 0);
    return this.storedBytes + this.intake.bytes + arriving + this.wire.backlog.bytes;
  }

  describe(): { address: string; user?: string; vhost?: string; name?: string } {
    const name = this.login?.property("connection_name");
    return {
      address: this.origin.address,
      ...(this.login && { user: toText(this.login.username) }),
      ...(this.session && { vhost: toText(this.vhost) }),
      ...(name !== undefined && { name: toText(name.slice(0, 255)) }),
    };
  }

  get channelCount(): number {
    return this.channels.size;
  }

  guard(work: () => void): void {
    this.hub.guard(this, work);
  }

  can(capability: string): boolean {
    return this.login!.can(capability);
  }

  accepted(method: Method): void {
    this.hub.accepted(this, method);
  }

  consumerEnded(queue: string): void {
    this.owned.consumerEnded(queue);
  }

  dropCommands(): void {
    for (const channel of this.channels) channel.dropCommands();
  }

  get consumedQueues(): string[] {
    return [...this.channels].flatMap(({ consumers }) =>
      [...consumers.byTag.values()].map(({ queue }) => queue),
    );
  }

  consumes(queue: string): boolean {
    return this.hub.queues.isConsumedBy(this, queue);
  }

  /** Why a new node cannot serve it. */
  refusalBy(node: Node): string | undefined {
    if (!this.isRunning || !node.isNew) return undefined;
    const parts = [this.links, ...Array.from(this.channels, ({ consumers }) => consumers)];
    return parts.map((part) => part.refusalBy(node)).find((text) => text !== undefined);
  }

  isAttached(node: Node): boolean {
    if (!this.isRunning || this.refusalBy(node) !== undefined) return true;
    if (this.links.lockoutOn(node)) return !this.owned.hasExclusive;
    if (this.needsEveryLink && !this.links.isRestored(node)) return false;
    return [...this.channels].every((channel) => channel.consumers.isAttached(node));
  }

  receive(chunk: Buffer): void {
    if (!this.closing.readable) return;
    this.wire.heard = true;
    this.hub.pacer.readBytes += chunk.length;
    try {
      this.reader.push(chunk, this.handshake?.stage === "header" ? this.handshake.readHeader(chunk) : 0);
      this.account.endRead();
      if (this.handshake) this.handshake.checkSize();
      else this.intake.update();
      this.applyPressure();
    } catch (error) {
      // What follows cannot be framed, so a close-ok would go unnoticed.
      this.reader.stop();
      this.broken(error);
      this.hangUp();
    }
  }

  command(number: number, bytes: Buffer, start: number, end: number): void {
    try {
      if (this.handshake) return this.handshake.command(number, bytes, start, end);
      const channel = this.numbered.get(number);
      if (channel) channel.command(bytes, start, end);
      else if (number === 0) this.connectionMethod(decodeMethod(bytes, start));
      else if (!this.leaving) this.openChannel(number, decodeMethod(bytes, start));
    } catch (error) {
      this.broken(error);
    }
  }

  oversized(number: number, sizeBytes: number): void {
    const channel = this.numbered.get(number);
    if (channel) channel.oversized(sizeBytes);
    else this.close(reason("CHANNEL_ERROR", "expected 'channel.open'", idOf("basic.publish")));
  }

  opened(): void {
    const { early } = this.handshake!;
    this.handshake = undefined;
    this.openedAtMs = this.hub.nowMs;
    this.spreads = this.login!.property("warren-spread") === "true";
    this.pausedBy = this.hub.drains.roundIn(this.vhost);
    this.hub.stats.clientsOpened++;
    const { frameMax, channelMax } = this;
    this.hub.catalog.uses.note(this, { name: "connection.tune-ok", frameMax, channelMax, heartbeat: 0 });
    this.wire.method(0, { name: "connection.open-ok", knownHosts: "" });
    for (const { channel, bytes } of early) this.command(channel, bytes, 0, bytes.length);
  }

  private connectionMethod(method: Method): void {
    if (method.name === "connection.close") {
      this.closing.requested();
    } else if (this.closing.stage !== "open") {
      if (method.name === "connection.close-ok") this.closing.heard();
    } else if (method.name === "connection.update-secret") {
      this.updateSecret(method);
    } else {
      refuse("CHANNEL_ERROR", "unexpected method in connection state running", idOf(method.name));
    }
  }

  private updateSecret(method: Method<"connection.update-secret">): void {
    this.login!.setPassword(method.secret.toString("latin1"));
    this.reusableLinks = false;
    this.links.updateSecret(method);
    this.secretsOwed++;
    this.wake();
  }

  private openChannel(number: number, method: Method): void {
    const id = idOf(method.name);
    // The late answer to a close that crossed the client's own.
    if (method.name === "channel.close-ok") return;
    if (method.name !== "channel.open") refuse("CHANNEL_ERROR", "expected 'channel.open'", id);
    const open = this.numbered.size;
    if (open >= this.channelMax) {
      const text = `number of channels opened (${open}) has reached the negotiated channel_max (${this.channelMax})`;
      refuse("NOT_ALLOWED", text, id);
    }
    const channel = new Channel(this.hub, this, number);
    channel.writable = this.writable;
    this.numbered.set(number, channel);
    this.channels.add(channel);
    channel.reply({ name: "channel.open-ok", channelId: EMPTY });
  }

  freeNumber(channel: Channel): void {
    if (this.numbered.get(channel.number) === channel) this.numbered.delete(channel.number);
  }

  channelEnded(channel: Channel): void {
    this.channels.delete(channel);
    if (this.channels.size === 0) for (const link of this.links.all()) link.closeSideLane();
    if (this.leaving) this.depart();
  }

  hold(sizeBytes: number): void {
    this.account.held.add(sizeBytes);
  }

  release(sizeBytes: number): void {
    this.hold(-sizeBytes);
  }

  /** Stops reading whichever side is ahead of the other, and resumes at half the limit. */
  applyPressure(): void {
    const { wire } = this;
    const { budget, clients } = this.hub;
    wire.recount();
    budget.admit();
    const backlogBytes = wire.backlogBytes;
    const share = wire.paused ? 0.5 : 1;
    const isAhead =
      this.heldBytes > budget.allowanceBytes(clients.size) * share ||
      backlogBytes > STALLED_OUTPUT_BYTES * share;
    wire.setPaused(isAhead && !this.leaving);
    const usualBytes = budget.isTight ? TIGHT_OUTPUT_BYTES : OUTPUT_BYTES;
    const mostBytes = wire.paused && this.heldBytes > 0 ? STALLED_OUTPUT_BYTES : usualBytes;
    const isBehind = backlogBytes > mostBytes;
    if (isBehind || this.linksPaused) this.links.setPaused(isBehind);
    this.linksPaused = isBehind;
  }

  drained(): void {
    this.applyPressure();
  }

  /** Moves on everything that may have been waiting for a link or for the fleet. */
  wake(): void {
    this.links.advance();
    this.handshake?.advance();
    for (const channel of this.channels) channel.wake();
    this.tellBlocked();
    while (this.secretsOwed > 0 && this.links.secretsAccepted(this.secretsOwed - 1)) {
      this.secretsOwed--;
      if (this.writable) this.wire.method(0, { name: "connection.update-secret-ok" });
    }
    if (this.leaving) this.depart();
  }

  private tellBlocked(): void {
    if (!this.isRunning) return;
    const blocked = this.isStranded ? "no node is up" : this.links.blockedReason();
    if (this.toldBlocked === (blocked !== undefined)) return;
    this.toldBlocked = blocked !== undefined;
    if (!this.can("connection.blocked")) return;
    this.wire.method(
      0,
      blocked === undefined
        ? { name: "connection.unblocked" }
        : { name: "connection.blocked", reason: blocked },
    );
  }

  tick(): void {
    this.wire.recount();
    this.closing.tick(this.wire.paused && this.heldBytes > 0);
    // One that awaits its close-ok still needs heartbeats, and may have stopped its own.
    if (this.writable && !this.wire.tick(this.hub.nowMs) && this.closing.stage === "open") {
      this.hub.host.log("warn", this.describe(), "client missed its heartbeats");
      this.closed();
    }
    this.handshake?.tick();
    this.links.tick();
    for (const channel of this.channels) channel.tick();
    this.tellBlocked();
    if (this.wire.paused || this.linksPaused) this.applyPressure();
  }

  /** Ends the client over something thrown: its own fault if that is a `Refusal`, and otherwise ours. */
  broken(error: unknown): void {
    if (error instanceof Refusal) return this.close(error.reason);
    this.hub.reportBroken(error, this.describe());
    try {
      this.abandon(reason("INTERNAL_ERROR", "Warren hit an internal error, which its log describes"));
    } catch (next) {
      // Its state is past unwinding. Closing its sockets lets the nodes clean up.
      this.hub.reportBroken(next, this.describe());
      this.hub.clients.delete(this);
      for (const { wire } of [this, ...this.links.all()]) wire.destroy();
    }
  }

  /** Tells the client, and still sees its publishes through. */
  close(closeReason: CloseReason): void {
    this.reusableLinks = false;
    this.sendClose(closeReason);
    this.leave();
  }

  /**
   * Closes a client that is not at fault. Until it hears, what it publishes without confirms is still taken,
   * since it will never know to send that again.
   */
  dismiss(closeReason: CloseReason): void {
    this.refusesPublishes = true;
    this.reusableLinks = false;
    this.sendClose(closeReason);
    for (const { consumers } of this.channels) {
      for (const consumer of consumers.byTag.values()) consumers.stop(consumer);
    }
  }

  private sendClose(closeReason: CloseReason): void {
    if (!this.writable) return;
    if (this.handshake?.stage === "header") return this.hangUp();
    const { stats, host, stopping } = this.hub;
    if (this.handshake) stats.clientsRefused++;
    else stats.clientsClosed++;
    const fields = { ...this.describe(), code: closeReason.replyCode, reason: toText(closeReason.replyText) };
    host.log(stopping ? "debug" : "warn", fields, this.handshake ? "client refused" : "client closed");
    this.closeReason = closeReason;
    this.closing.send(closeReason);
    if (this.handshake) this.leave();
  }

  /** Closes, and gives up the publishes that no node has confirmed. */
  abandon(closeReason: CloseReason): void {
    this.reusableLinks = false;
    this.sendClose(closeReason);
    this.leaving = true;
    this.handshake = undefined;
    for (const channel of this.channels) channel.abandon();
    this.depart();
  }

  hangUp(): void {
    this.closing.hangUp();
  }

  closed(): void {
    this.guard(() => this.closing.closed());
  }

  silenced(): void {
    for (const channel of this.channels) channel.writable = false;
  }

  deafened(): void {
    this.reader.stop();
    this.intake.update();
  }

  leave(): void {
    this.handshake = undefined;
    if (!this.leaving) {
      this.leaving = true;
      for (const channel of this.channels) channel.finish();
    }
    this.applyPressure();
    this.depart();
  }

  /** The close-ok waits for the links to close: by then the client's exclusive queues are gone, as on RabbitMQ. */
  private depart(): void {
    if (this.channels.size > 0) return;
    this.links.release(this.reusableLinks && !this.owned.everExclusive);
    const links = this.links.all();
    if (links.some(({ node }) => node.isAwaited)) return;
    this.closing.finish();
    if (this.closing.stage !== "closed" || links.length > 0) return;
    if (this.hub.clients.delete(this)) this.hub.onDeparted(this);
  }
}
