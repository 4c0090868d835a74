import type { Channel, ChannelModel, ConfirmChannel, SocketOptions } from "amqplib";
import { connect, credentials } from "amqplib";
import { socketOf } from "../../certs/dialer.ts";
import { messageOf } from "../../support/errors.ts";
import type { Endpoint } from "./endpoint.ts";
import { WarrenError } from "../base/errors.ts";
import { FAREWELL_MS, HEARTBEAT_S, REPLY_TIMEOUT_MS } from "../base/limits.ts";
import { adapt, termsOf } from "./amqplib.ts";
import type { Password } from "./password.ts";
import type { ClientTls } from "./tls.ts";
import { Topology } from "./topology.ts";
import { onAbort, settlesWithin } from "../base/waits.ts";

export interface SessionSettings {
  readonly endpoints: readonly Endpoint[];
  readonly name: string | undefined;
  readonly connectTimeoutMs: number;
  readonly queueType: string | undefined;
  readonly tls: ClientTls;
  readonly password: Password | undefined;
  /** The caller's own choice, as is one in the URL. */
  readonly heartbeatS: number | undefined;
  /** Failing that, a heartbeat no shorter than this, since handlers may keep the event loop. 0 is none. */
  readonly patientHeartbeatS?: number;
}

function isExternal({ hasLogin }: Endpoint, { tls, password }: SessionSettings): boolean {
  return !hasLogin && !password && tls.hasCertificate;
}

/** The one place where a new AMQP connection's socket options are made. */
function socketOptions(endpoint: Endpoint, settings: SessionSettings): SocketOptions {
  return {
    ...(endpoint.secure && settings.tls.dialer.options(endpoint.amqp.hostname!)),
    ...(isExternal(endpoint, settings) && { credentials: credentials.external() }),
    noDelay: true,
    keepAlive: true,
    keepAliveDelay: 30_000,
    clientProperties: { "warren-spread": true, connection_name: settings.name },
  };
}

/** One AMQP connection. What was learnt on it dies with it, and no wait on it outlives it. */
export class Session {
  readonly address: string;
  readonly model: ChannelModel;
  readonly topology: Topology;
  readonly frameMaxBytes: number;
  /** Names the fleet, or else the cluster. */
  readonly origin: string;
  /** Never rejects. */
  readonly ended: Promise<WarrenError>;
  alive = true;
  /** Why the broker takes no publishes now. */
  blockedBy: string | undefined;
  readonly #socket: AbortController;

  static async open(endpoint: Endpoint, settings: SessionSettings, signal: AbortSignal): Promise<Session> {
    const socket = new AbortController();
    const giveUp = (): void => socket.abort(new Error(`no answer in ${settings.connectTimeoutMs} ms`));
    const timer = setTimeout(giveUp, settings.connectTimeoutMs);
    const forget = onAbort(signal, giveUp);
    const gaveUp = new Promise<never>((_, reject) =>
      onAbort(socket.signal, () => reject(socket.signal.reason)),
    );
    const chosenS = endpoint.amqp.heartbeat ?? settings.heartbeatS;
    const patientS = chosenS === undefined ? settings.patientHeartbeatS : undefined;
    let hasPassword = settings.password === undefined;
    const opening = async (heartbeat: number): Promise<Session> => {
      const password = (await settings.password?.fetch()) ?? endpoint.amqp.password!;
      hasPassword = true;
      const options = { ...socketOptions(endpoint, settings), signal: socket.signal };
      socket.signal.throwIfAborted();
      const model = await connect({ ...endpoint.amqp, password, heartbeat }, options);
      // amqplib takes the broker's heartbeat if that is shorter. Only none at all is longer.
      if (patientS !== undefined && termsOf(model).heartbeatS < heartbeat) {
        await model.on("error", () => {}).close();
        return opening(0);
      }
      const session = new Session(endpoint.address, model, socket, settings);
      if (patientS !== undefined) session.#watchSilence();
      settings.password?.follow(session, password);
      return session;
    };
    try {
      return await Promise.race([opening(chosenS ?? patientS ?? HEARTBEAT_S), gaveUp]);
    } catch (error) {
      if (!hasPassword)
        throw error instanceof WarrenError
          ? error
          : new WarrenError("PASSWORD", `the password function gave ${messageOf(error)}`);
      throw explain(endpoint, isExternal(endpoint, settings), socket.signal.reason ?? error);
    } finally {
      clearTimeout(timer);
      forget();
    }
  }

  constructor(address: string, model: ChannelModel, socket: AbortController, settings: SessionSettings) {
    this.address = address;
    this.model = model;
    this.#socket = socket;
    ({ frameMaxBytes: this.frameMaxBytes, origin: this.origin } = termsOf(model));
    this.topology = new Topology(this, settings.queueType);
    // After a protocol error amqplib would wait for the peer's goodbye, with no deadline.
    model.on("error", (error: Error) => this.drop(error.message));
    model.on("blocked", (reason: string) => (this.blockedBy = reason));
    model.on("unblocked", () => (this.blockedBy = undefined));
    this.ended = new Promise((resolve) => {
      model.once("close", (error?: Error) => {
        this.alive = false;
        const why = messageOf(socket.signal.reason ?? error ?? "it was closed");
        resolve(new WarrenError("CONNECTION_LOST", `lost the connection to ${address}: ${why}`));
        // amqplib only half-closes, which a frozen peer never completes.
        socket.abort();
      });
    });
    settings.tls.dialer.watch(socketOf(model));
    adapt(model);
  }

  /** Awaits the answer to a method. A broker that gives none loses the connection, which rejects the wait. */
  async call<Reply>(reply: Promise<Reply>): Promise<Reply> {
    const timer = setTimeout(() => {
      // A blocked connection is not read, and a new one would be blocked too.
      if (this.blockedBy !== undefined) timer.refresh();
      else this.drop(`no answer in ${REPLY_TIMEOUT_MS} ms`);
    }, REPLY_TIMEOUT_MS);
    try {
      return await reply;
    } finally {
      clearTimeout(timer);
    }
  }

  channel(): Promise<Channel> {
    return this.#adopt(this.model.createChannel());
  }

  confirmChannel(): Promise<ConfirmChannel> {
    return this.#adopt(this.model.createConfirmChannel());
  }

  drop(why: string): void {
    this.#socket.abort(new Error(why));
  }

  async close(): Promise<void> {
    if (this.alive) await settlesWithin(this.model.close(), FAREWELL_MS);
    this.drop("it was closed");
    await this.ended;
  }

  /** A long heartbeat makes the broker patient with us. We still give up on it as soon as with a short one. */
  #watchSilence(): void {
    const socket = socketOf(this.model);
    let channel: Promise<Channel> | undefined;
    let readBytes = 0;
    let silences = 0;
    const timer = setInterval(() => {
      silences = socket.bytesRead === readBytes ? silences + 1 : 0;
      readBytes = socket.bytesRead;
      if (silences === 1) {
        channel ??= this.channel();
        channel.then((opened) => opened.prefetch(1)).catch(() => (channel = undefined));
      }
      if (silences === 3) this.drop(`it has been silent for ${3 * HEARTBEAT_S} s`);
    }, HEARTBEAT_S * 1000).unref();
    void this.ended.then(() => clearInterval(timer));
  }

  async #adopt<Opened extends Channel>(opening: Promise<Opened>): Promise<Opened> {
    const channel = await this.call(opening);
    if (!this.alive) throw await this.ended;
    channel.on("error", () => {});
    return channel;
  }
}

function explain(endpoint: Endpoint, external: boolean, error: unknown): WarrenError {
  const { address, vhost, amqp } = endpoint;
  const message = messageOf(error);
  if (external && /^Handshake terminated by server: 403|SASL mechanism/.test(message)) {
    const advice = "map its identity to a login there, or put a login in the URL";
    return new WarrenError("LOGIN_REFUSED", `${address} refused the certificate as a login: ${advice}`);
  }
  if (message.startsWith("Handshake terminated by server: 403")) {
    const login = `the login of "${amqp.username}"`;
    return new WarrenError("LOGIN_REFUSED", `${address} refused ${login}: check the user name and password`);
  }
  // amqplib drops the text of a close at this step.
  if (message.startsWith("Expected ConnectionOpenOk")) {
    const causes = `it does not exist, "${amqp.username}" may not use it, or it takes no connections now`;
    return new WarrenError("VHOST_REFUSED", `${address} refused the vhost "${vhost}": ${causes}`);
  }
  // In TLS 1.3 the client's handshake is over before the server has judged its certificate.
  const wasCut = endpoint.secure && /closed abruptly|ECONNRESET|EPIPE/.test(message);
  const hint = wasCut
    ? "; it may need a client certificate, or have refused this one, and its log says why"
    : "";
  return new WarrenError("UNREACHABLE", `cannot connect to ${address}: ${message}${hint}`, { cause: error });
}
