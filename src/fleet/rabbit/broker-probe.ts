import { findField, stringOf } from "../../amqp/tables.ts";
import type { NodeAddress, NodeConfig } from "../../config/config.ts";
import { formatAddress } from "../../support/address.ts";
import { BEAT_MS, type Clock, type FleetHost } from "../host.ts";
import { type AmqpError, ByteChannel, LoginRefused, withChannel } from "./byte-channel.ts";

const TICK_MS = 100;
/** A longer tick means that the proxy was stalled, which says nothing about the broker. */
const LONGEST_TICK_MS = 250;
const PING_EVERY_MS = 200;
const REDIAL_MS = 250;
/** A refused login costs the broker a line in its log, so it is tried less often. */
const REDIAL_REFUSED_MS = 2000;
/** No broker dies and boots this fast, so one that answers again within it is the same process. */
const SHORTEST_RESTART_MS = 1500;
/** A connection outlives its password, so the login is tried afresh this often. */
const LOGIN_EVERY_MS = 60_000;
/** Sidecars, which have no management URL, come by the hundred, and each login adds lines to the broker's log. */
const SIDECAR_LOGIN_EVERY_MS = 600_000;
const MAX_QUICK_LOSSES = 3;
const GOODBYE_MS = 250;
const ROUND_TRIPS_KEPT = 4;
/** It needs no permission and leaves nothing behind. */
const PING = { name: "basic.qos", prefetchSize: 0, prefetchCount: 1, global: false } as const;

/** One connection attempt and its life. Results reach the probe only while this is its current one. */
interface Session {
  readonly channel: ByteChannel;
  open: boolean;
  /** When the ping that is under way was sent. */
  pingedAtMs: number | undefined;
  answered: boolean;
  silentMs: number;
}

/**
 * Says whether the broker at one address is alive, by AMQP round trips: a frozen broker still accepts
 * TCP. The connection never publishes, so a resource alarm cannot block it.
 */
export class BrokerProbe {
  /** Undefined until the first attempt has ended. */
  alive: boolean | undefined;
  reason = "not probed yet";
  /** Rises whenever the broker may be another process than the one that answered before. */
  incarnation = 0;
  /** Why the broker, which runs, turned the last login down. */
  refusal: string | undefined;
  /** Such a broker counts as alive, since clients have logins of their own. */
  needsNoLogin = false;
  /** It failed by not answering, and not by refusing or closing connections. */
  silent = false;
  /** The address may lead to any of several brokers, so one's failure is not the address's. */
  balanced = false;
  /** An operator means to stop it. That ends with its incarnation. */
  drain: "draining" | "drained" | undefined;
  returnedAtMs = -Infinity;
  version = "";
  /** Of the last few pings, oldest first. */
  roundTripsMs: readonly number[] = Array.from({ length: ROUND_TRIPS_KEPT }, () => 0);

  readonly address: NodeAddress;
  readonly #host: FleetHost;
  readonly #clock: Clock;
  readonly #node: () => NodeConfig;
  readonly #downAfterMs: () => number;
  readonly #changed: () => void;
  #cancelTick: () => void;
  #session: Session | undefined;
  /** Behind a balancer: further attempts while the session is silent, which may reach another broker. */
  readonly #spares = new Set<Session>();
  #tickedAt: number;
  #answeredAt = 0;
  #dialAt = 0;
  #loginAt = 0;
  /** Connections that broke before their first ping, in a row. Bounds the immediate redials. */
  #quickLosses = 0;

  constructor(
    host: FleetHost,
    address: NodeAddress,
    node: () => NodeConfig,
    downAfterMs: () => number,
    changed: () => void,
  ) {
    this.address = address;
    this.#host = host;
    this.#clock = host.clock;
    this.#node = node;
    this.#downAfterMs = downAfterMs;
    this.#changed = changed;
    this.#tickedAt = host.clock.nowMs();
    this.#cancelTick = host.clock.after(TICK_MS, this.#tick);
    this.#dial();
  }

  /**
   * False while `alive` is in doubt: its connection is being made again, or it has been silent for half
   * the time allowed. Nodes that fail together then do not hand the home along and leave each other stale.
   */
  get responsive(): boolean {
    const hasAnswered = this.#session?.open === true || (this.alive === true && this.refusal !== undefined);
    return hasAnswered && (this.#session?.silentMs ?? 0) < this.#downAfterMs() / 2;
  }

  markDrain(drain: BrokerProbe["drain"]): void {
    this.drain = drain;
    this.#changed();
  }

  probeNow(): void {
    if (this.#session) this.#ping(this.#session);
  }

  /** Finds out whether a new connection would be let in. */
  async tryLogin(): Promise<void> {
    const session = this.#session;
    if (!session?.open) return void (this.#dialAt = 0);
    const node = this.#node();
    this.#planLogin();
    const endpoint = { host: this.#host, node, address: this.address };
    const refusal = await withChannel(endpoint, { purpose: "login probe" }, async () => undefined).catch(
      (error: unknown) => (error instanceof LoginRefused ? error.message : this.refusal),
    );
    if (session !== this.#session || node !== this.#node() || refusal === this.refusal) return;
    this.refusal = refusal;
    this.#changed();
  }

  async stop(): Promise<void> {
    this.#cancelTick();
    this.#dropSpares();
    const session = this.#session;
    this.#session = undefined;
    await session?.channel.close(GOODBYE_MS);
  }

  readonly #tick = (restedMs = 0): void => {
    const { rest } = this.#host;
    this.#cancelTick = (rest ?? this.#clock).after(TICK_MS, this.#tick);
    const now = this.#clock.nowMs();
    const elapsedMs = now - this.#tickedAt;
    this.#tickedAt = now;
    const session = this.#session;
    // A rest counts as silence only if the broker had a ping to answer in it.
    const owesAnswer = !session?.open || session.pingedAtMs !== undefined;
    if ((owesAnswer && restedMs > 0) || !session?.open || this.#downAfterMs() < 2 * BEAT_MS) rest?.stir();
    if (!session) {
      if (now >= this.#dialAt) this.#dial();
      return;
    }
    if (session.open && now >= this.#loginAt) void this.tryLogin();
    session.silentMs += Math.min(elapsedMs, LONGEST_TICK_MS + (owesAnswer ? restedMs : 0));
    if (session.silentMs < this.#downAfterMs()) {
      const spareDueMs = (this.#downAfterMs() * (2 + this.#spares.size)) / 8;
      if (this.balanced && this.alive && session.silentMs >= spareDueMs) this.#spares.add(this.#attempt());
      if (session.silentMs >= Math.min(PING_EVERY_MS, this.#downAfterMs() / 4)) this.#ping(session);
      return;
    }
    // Timers run before sockets are read, so an answer that is already here gets its turn first.
    this.#clock.after(0, () => {
      if (session !== this.#session || session.silentMs < this.#downAfterMs()) return;
      this.silent = true;
      this.#fail(`has not answered for ${this.#downAfterMs()} ms`, 0);
    });
  };

  #planLogin(): void {
    const everyMs = this.#node().management.length > 0 ? LOGIN_EVERY_MS : SIDECAR_LOGIN_EVERY_MS;
    this.#loginAt = this.#clock.nowMs() + everyMs;
  }

  #dial(): void {
    this.#dropSpares();
    this.#session = this.#attempt();
  }

  #dropSpares(): void {
    for (const { channel } of this.#spares) channel.destroy("it is not needed");
    this.#spares.clear();
  }

  #attempt(): Session {
    const channel = new ByteChannel(
      { host: this.#host, node: this.#node(), address: this.address },
      {
        purpose: "probe",
        timeoutMs: Infinity,
        // A login takes five round trips, each of which a slow broker may take its time over.
        take: () => {
          session.silentMs = 0;
          return false;
        },
        ended: (error) => session.open && this.#lost(session, error),
      },
    );
    const session: Session = { channel, open: false, pingedAtMs: undefined, answered: false, silentMs: 0 };
    channel.open().then(
      () => this.#opened(session),
      (error: AmqpError) => this.#lost(session, error),
    );
    return session;
  }

  #opened(session: Session): void {
    if (this.#spares.delete(session)) {
      const silent = this.#session;
      this.#session = session;
      silent?.channel.destroy("another broker answered first");
    }
    if (session !== this.#session) return;
    this.#dropSpares();
    session.open = true;
    const version = findField(session.channel.serverProperties, "version");
    this.version = version ? stringOf(version) : "";
    this.#planLogin();
    this.#answered(undefined);
  }

  #answered(refusal: string | undefined): void {
    const now = this.#clock.nowMs();
    const restartMs = SHORTEST_RESTART_MS + (this.refusal === undefined ? 0 : REDIAL_REFUSED_MS);
    const same = this.alive === true && (this.balanced || now - this.#answeredAt < restartMs);
    if (!same && this.alive !== undefined) [this.drain, this.returnedAtMs] = [undefined, now];
    if (!same) this.incarnation++;
    this.#answeredAt = now;
    this.alive = true;
    this.silent = false;
    this.refusal = refusal;
    this.reason = "";
    this.#changed();
  }

  #ping(session: Session): void {
    if (session.pingedAtMs !== undefined || !session.open) return;
    session.pingedAtMs = this.#clock.nowMs();
    session.channel.call(PING, "basic.qos-ok").then(
      () => {
        if (session !== this.#session) return;
        this.#answeredAt = this.#clock.nowMs();
        this.roundTripsMs = [...this.roundTripsMs.slice(1), this.#answeredAt - session.pingedAtMs!];
        session.pingedAtMs = undefined;
        session.answered = true;
        this.#dropSpares();
      },
      (error: AmqpError) => this.#lost(session, error),
    );
  }

  #lost(session: Session, error: AmqpError): void {
    if (session !== this.#session) return;
    const text = error.message;
    if (error instanceof LoginRefused && this.needsNoLogin) {
      this.#hangUp(text, REDIAL_REFUSED_MS);
      this.#answered(text);
    } else if (this.balanced && this.alive && this.#clock.nowMs() - this.#answeredAt < this.#downAfterMs()) {
      // The next tick dials again, and the balancer may by then have another broker.
      this.#session = undefined;
      session.channel.destroy(text);
    } else if (error.replyCode === 320 && /shutdown|maintenance/i.test(text)) {
      this.#fail(/maintenance/i.test(text) ? "is in maintenance mode" : "is shutting down", REDIAL_MS);
    } else if (
      session.open &&
      !this.balanced &&
      this.#clock.nowMs() - this.#answeredAt >= SHORTEST_RESTART_MS
    ) {
      // It may have restarted while this proxy was stalled, and a client's new link would get there before the next attempt.
      this.#fail(`is unreachable (${text})`, 0);
    } else if (session.open && (session.answered || ++this.#quickLosses <= MAX_QUICK_LOSSES)) {
      // One broken socket proves nothing. The next attempt decides.
      if (session.answered) this.#quickLosses = 0;
      this.#dial();
      session.channel.destroy(text);
    } else if (error instanceof LoginRefused) {
      this.#fail(text, REDIAL_REFUSED_MS, text);
    } else {
      this.#fail(`is unreachable (${text})`, REDIAL_MS);
    }
  }

  #hangUp(why: string, redialMs: number): void {
    this.#dropSpares();
    const session = this.#session;
    this.#session = undefined;
    session?.channel.destroy(why);
    this.#dialAt = this.#clock.nowMs() + redialMs;
  }

  #fail(why: string, redialMs: number, refusal?: string): void {
    this.refusal = refusal;
    this.#hangUp(why, redialMs);
    const reason = `${formatAddress(this.address)} ${why}`;
    if (this.alive === false && this.reason === reason) return;
    this.alive = false;
    this.reason = reason;
    this.#changed();
  }
}
