/**
 * All byte accounting. Memory is counted as it is held: a whole read buffer for the one publish that lies in it,
 * a copy in a socket's backlog beside its original, and a large message from its header on.
 *
 * `limits.processBytes` is kept by three means, the gentlest first: clients are read less, large messages wait
 * for their turn, and clients are closed.
 */

import type { CommandReader } from "../amqp/reader.ts";
import type { Settings } from "./host.ts";
import { BUFFER_OVERHEAD_BYTES, DEPARTED_CLIENTS, OVERRUN_BYTES, STALLED_MS } from "./limits.ts";

/** A sum over many gauges. */
export interface Total {
  bytes: number;
}

/** One holder's part in a total. */
export class Gauge {
  bytes = 0;
  private readonly total: Total;

  constructor(total: Total) {
    this.total = total;
  }

  set(bytes: number): void {
    this.total.bytes += bytes - this.bytes;
    this.bytes = bytes;
  }

  add(bytes: number): void {
    this.total.bytes += bytes;
    this.bytes += bytes;
  }
}

/** One direction of traffic: publishes on their way to the nodes, or deliveries on theirs to the clients. */
export class Flow {
  /** Read in part. */
  readonly gathered: Total = { bytes: 0 };
  /** Written, and not yet taken by the system. */
  readonly backlog: Total = { bytes: 0 };
  /** Sockets whose next message is large, and since when each has waited for room. First come, first served. */
  readonly waiting = new Map<Intake, number>();
  /** The message that was last let in without room, since the flow was otherwise idle. */
  overdraftBytes = 0;
}

export class Budget {
  /** Unconfirmed publishes and waiting commands. */
  readonly held: Total = { bytes: 0 };
  /** Parked and uncommitted messages, which only their client can free, so pausing it would not help. */
  readonly stored: Total = { bytes: 0 };
  readonly inbound = new Flow();
  readonly outbound = new Flow();
  /** Clients that have left, and whose publishes wait. */
  departed = 0;
  private readonly hub: { readonly settings: Settings; readonly nowMs: number };

  constructor(hub: { readonly settings: Settings; readonly nowMs: number }) {
    this.hub = hub;
  }

  get totalBytes(): number {
    return this.bytesIn(this.inbound) + this.bytesIn(this.outbound) + this.stored.bytes;
  }

  private bytesIn(flow: Flow): number {
    return flow.gathered.bytes + flow.backlog.bytes + (flow === this.inbound ? this.held.bytes : 0);
  }

  /** A message too large for the limit still passes, by itself, and nobody is closed over it. */
  private get limitBytes(): number {
    return this.hub.settings.processBytes + 2 * (this.inbound.overdraftBytes + this.outbound.overdraftBytes);
  }

  get isTight(): boolean {
    return this.totalBytes >= this.hub.settings.processBytes / 2;
  }

  /** What each of that many clients may hold. Its links may hold as much again in their backlogs. */
  allowanceBytes(clients: number): number {
    const { clientBytes, processBytes } = this.hub.settings;
    if (!this.isTight && this.inbound.waiting.size === 0) return clientBytes;
    return this.totalBytes < processBytes ? Math.min(clientBytes, processBytes / 16 / clients) : 0;
  }

  /** Pausing cannot stop clients that publish once and leave, nor the first read of each of thousands. */
  refusesPublish(isNewClient: boolean): boolean {
    const overBytes = this.bytesIn(this.inbound) - this.limitBytes;
    return isNewClient ? overBytes >= 0 || this.departed >= DEPARTED_CLIENTS : overBytes >= OVERRUN_BYTES;
  }

  /** How much must be freed by closing clients, which gives their messages back to the nodes. */
  get excessBytes(): number {
    const publishBytes = this.held.bytes + this.inbound.backlog.bytes;
    return this.totalBytes - publishBytes - Math.max(this.limitBytes - publishBytes, this.limitBytes / 4);
  }

  /** A large message has waited so long for room that whoever sits on that room has to give it up. */
  get isJammed(): boolean {
    return [this.inbound, this.outbound].some(
      ({ waiting }) => this.hub.nowMs - (waiting.values().next().value ?? Infinity) >= STALLED_MS,
    );
  }

  request(flow: Flow, intake: Intake): void {
    if (!flow.waiting.has(intake)) flow.waiting.set(intake, this.hub.nowMs);
    this.admitTo(flow);
  }

  /** Lets in the large messages for which there is room now. */
  admit(): void {
    if (this.outbound.waiting.size > 0) this.admitTo(this.outbound);
    if (this.inbound.waiting.size > 0) this.admitTo(this.inbound);
  }

  private admitTo(flow: Flow): void {
    const { processBytes } = this.hub.settings;
    const { inbound, outbound } = this;
    for (const intake of flow.waiting.keys()) {
      // TLS makes a copy of whatever is written, so each message on its way will take twice its size.
      const doubledBytes = inbound.gathered.bytes + outbound.gathered.bytes + outbound.backlog.bytes;
      const fits = this.totalBytes + doubledBytes + 2 * intake.wantedBytes <= processBytes * (7 / 8);
      // Each flow may be what the other is waiting for, so neither can be kept out altogether.
      if (!fits && this.bytesIn(flow) - flow.waiting.size * intake.bytes > processBytes / 8) return;
      if (!fits) flow.overdraftBytes = intake.wantedBytes;
      flow.waiting.delete(intake);
      intake.admitted();
    }
  }

  tick(): void {
    for (const flow of [this.inbound, this.outbound])
      if (this.bytesIn(flow) < flow.overdraftBytes) flow.overdraftBytes = 0;
    this.admit();
  }
}

/** Counts what one socket's reader holds, and leaves the socket unread while a large message waits for room. */
export class Intake {
  private readonly budget: Budget;
  private readonly flow: Flow;
  private readonly reader: CommandReader;
  private readonly socket: { setWaiting(waiting: boolean): void };
  private readonly gauge: Gauge;

  constructor(
    budget: Budget,
    flow: Flow,
    reader: CommandReader,
    socket: { setWaiting(waiting: boolean): void },
  ) {
    this.budget = budget;
    this.flow = flow;
    this.reader = reader;
    this.socket = socket;
    this.gauge = new Gauge(flow.gathered);
  }

  get bytes(): number {
    return this.gauge.bytes;
  }

  get wantedBytes(): number {
    return this.reader.wantedBytes;
  }

  /** After every read, and once the reader has stopped. */
  update(): void {
    const { flow } = this;
    this.gauge.set(this.reader.storedBytes);
    if (this.wantedBytes > 0) this.budget.request(flow, this);
    else if (flow.waiting.size > 0) flow.waiting.delete(this);
    this.socket.setWaiting(flow.waiting.size > 0 && flow.waiting.has(this));
  }

  admitted(): void {
    this.reader.reserve();
    this.gauge.set(this.reader.storedBytes);
    this.socket.setWaiting(false);
  }
}

/** A read buffer that publishes lie in. Each is charged its own size, and the rest is charged here. */
export class Chunk {
  private readonly held: Gauge;
  private readonly sizeBytes: number;
  private publishes = 0;

  constructor(held: Gauge, bytes: Buffer) {
    this.held = held;
    this.sizeBytes = bytes.buffer.byteLength + BUFFER_OVERHEAD_BYTES;
  }

  pin(sizeBytes: number): void {
    this.held.add((this.publishes++ === 0 ? this.sizeBytes : 0) - sizeBytes);
  }

  unpin(sizeBytes: number): void {
    this.held.add(sizeBytes - (--this.publishes === 0 ? this.sizeBytes : 0));
  }
}

/** What is counted against one client. */
export class Account {
  readonly held: Gauge;
  readonly stored: Gauge;
  private last: { readonly bytes: Buffer; readonly chunk: Chunk } | undefined;

  constructor(budget: Budget) {
    this.held = new Gauge(budget.held);
    this.stored = new Gauge(budget.stored);
  }

  chunkOf(bytes: Buffer): Chunk {
    if (this.last?.bytes !== bytes) this.last = { bytes, chunk: new Chunk(this.held, bytes) };
    return this.last.chunk;
  }

  /** Or an idle client would keep its last buffer alive. */
  endRead(): void {
    this.last = undefined;
  }
}
