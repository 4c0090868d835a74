import type { Channel, ChannelModel } from "amqplib";
import type { NodeAddress, NodeConfig } from "../../config/config.ts";
import { formatAddress } from "../../support/address.ts";
import { messageOf } from "../../support/errors.ts";
import { connectAmqp, loginAdvice } from "./connect.ts";

const TICK_MS = 100;
/** A longer tick means that the proxy was stalled, which says nothing about the broker. */
const LONGEST_TICK_MS = 250;
const PING_EVERY_MS = 200;
const REDIAL_MS = 250;
/** A refused login costs the broker a line in its log, so it is tried less often. */
const REDIAL_REFUSED_MS = 2000;
/** No broker dies and boots this fast, so one that answers again within it is the same process. */
const SHORTEST_RESTART_MS = 1500;
const MAX_QUICK_LOSSES = 3;
const GOODBYE_MS = 250;

/** One connection attempt and its life. Results reach the probe only while this is its current one. */
interface Session {
  readonly abort: AbortController;
  connection?: ChannelModel;
  channel?: Channel;
  pinging: boolean;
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
  /** The broker runs, and turned the login down. */
  refused = false;
  version = "";

  readonly address: NodeAddress;
  readonly #node: () => NodeConfig;
  readonly #downAfterMs: () => number;
  readonly #changed: () => void;
  readonly #timer: NodeJS.Timeout;
  #session: Session | undefined;
  #tickedAt = performance.now();
  #answeredAt = 0;
  #dialAt = 0;
  /** Connections that broke before their first ping, in a row. Bounds the immediate redials. */
  #quickLosses = 0;

  constructor(address: NodeAddress, node: () => NodeConfig, downAfterMs: () => number, changed: () => void) {
    this.address = address;
    this.#node = node;
    this.#downAfterMs = downAfterMs;
    this.#changed = changed;
    this.#timer = setInterval(() => this.#tick(), TICK_MS);
    this.#dial();
  }

  /**
   * False while `alive` is in doubt: its connection is being made again, or it has been silent for half
   * the time allowed. Nodes that fail together then do not hand the home along and leave each other stale.
   */
  get responsive(): boolean {
    return this.#session?.channel !== undefined && this.#session.silentMs < this.#downAfterMs() / 2;
  }

  probeNow(): void {
    if (this.#session) this.#ping(this.#session);
  }

  async stop(): Promise<void> {
    clearInterval(this.#timer);
    const session = this.#session;
    this.#session = undefined;
    if (!session) return;
    const deadline = setTimeout(() => session.abort.abort(), GOODBYE_MS);
    await session.connection?.close().catch(() => {});
    clearTimeout(deadline);
    session.abort.abort();
  }

  #tick(): void {
    const now = performance.now();
    const elapsedMs = now - this.#tickedAt;
    this.#tickedAt = now;
    const session = this.#session;
    if (!session) {
      if (now >= this.#dialAt) this.#dial();
      return;
    }
    session.silentMs += Math.min(elapsedMs, LONGEST_TICK_MS);
    if (session.silentMs < this.#downAfterMs()) {
      if (session.silentMs >= Math.min(PING_EVERY_MS, this.#downAfterMs() / 4)) this.#ping(session);
      return;
    }
    // Timers run before sockets are read, so an answer that is already here gets its turn first.
    setImmediate(() => {
      if (session !== this.#session || session.silentMs < this.#downAfterMs()) return;
      this.#fail(`has not answered for ${this.#downAfterMs()} ms`, 0);
    });
  }

  #dial(): void {
    const session: Session = { abort: new AbortController(), pinging: false, answered: false, silentMs: 0 };
    this.#session = session;
    this.#open(session).catch((error: unknown) => this.#lost(session, error));
  }

  async #open(session: Session): Promise<void> {
    const { signal } = session.abort;
    const node = this.#node();
    const connection = await connectAmqp({ node, address: this.address, purpose: "probe", signal });
    session.connection = connection;
    connection.on("close", (error) => this.#lost(session, error));
    const channel = await connection.createChannel();
    channel.on("error", (error) => this.#lost(session, error));
    if (session !== this.#session) return;
    session.channel = channel;
    this.version = connection.connection.serverProperties.version;
    const same = this.alive === true && performance.now() - this.#answeredAt < SHORTEST_RESTART_MS;
    this.#heard(session);
    this.alive = true;
    this.refused = false;
    this.reason = "";
    if (!same) this.incarnation++;
    this.#changed();
  }

  #ping(session: Session): void {
    if (session.pinging || !session.channel) return;
    session.pinging = true;
    // basic.qos needs no permission and leaves nothing behind. A failure arrives as "close".
    session.channel.prefetch(1).then(
      () => {
        session.pinging = false;
        if (session !== this.#session) return;
        session.answered = true;
        this.#heard(session);
      },
      () => {},
    );
  }

  #heard(session: Session): void {
    session.silentMs = 0;
    this.#answeredAt = performance.now();
  }

  #lost(session: Session, error: unknown): void {
    if (session !== this.#session) return;
    const text = messageOf(error);
    const advice = loginAdvice(error, this.#node());
    if (/\b320\b.*(shutdown|maintenance)/is.test(text)) {
      this.#fail(/maintenance/i.test(text) ? "is in maintenance mode" : "is shutting down", REDIAL_MS);
    } else if (session.channel && (session.answered || ++this.#quickLosses <= MAX_QUICK_LOSSES)) {
      // One broken socket proves nothing. The next attempt decides.
      if (session.answered) this.#quickLosses = 0;
      session.abort.abort();
      this.#dial();
    } else if (advice) {
      this.#fail(advice, REDIAL_REFUSED_MS, true);
    } else {
      this.#fail(`is unreachable (${text})`, REDIAL_MS);
    }
  }

  #fail(why: string, redialMs: number, refused = false): void {
    this.refused = refused;
    this.#session?.abort.abort();
    this.#session = undefined;
    this.#dialAt = performance.now() + redialMs;
    const reason = `${formatAddress(this.address)} ${why}`;
    if (this.alive === false && this.reason === reason) return;
    this.alive = false;
    this.reason = reason;
    this.#changed();
  }
}
