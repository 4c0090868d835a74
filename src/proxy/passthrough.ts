/** AMQP 1.0 clients, whose bytes pass to one broker of the home once their login has been seen to. */

import type { Socket } from "node:net";
import {
  AMQP_1_0_HEADER,
  decodeInit,
  encodeOutcome,
  encodePlainInit,
  isAccepted,
  OFFER_OF_PLAIN,
  OUTCOME,
  SASL_HEADER,
} from "../amqp/sasl.ts";
import { toText } from "../amqp/text.ts";
import type { Client } from "../core/client/client.ts";
import { isBarred, readCredentials } from "../core/client/login.ts";
import type { Peer, Transport } from "../core/host.ts";
import type { Hub } from "../core/hub.ts";
import { HANDSHAKE_BYTES, HANDSHAKE_MS, OUTPUT_BYTES, TICK_MS } from "../core/limits.ts";
import type { Broker } from "../core/upstream/brokers.ts";
import type { Task } from "../core/upstream/call.ts";
import type { Node } from "../core/upstream/node.ts";

/** What one side has sent during the login. */
class Input {
  bytes: Buffer = Buffer.alloc(0);

  add(chunk: Buffer): void {
    this.bytes = Buffer.concat([this.bytes, chunk]);
  }

  *take(sizeBytes: number): Task<Buffer> {
    while (this.bytes.length < sizeBytes) yield;
    const taken = this.bytes.subarray(0, sizeBytes);
    this.bytes = this.bytes.subarray(sizeBytes);
    return taken;
  }

  *frame(): Task<Buffer> {
    while (this.bytes.length < 4) yield;
    return yield* this.take(this.bytes.readUInt32BE());
  }
}

/** The core keeps the client's socket, and so closes it at a shutdown or when its certificate loses its standing. */
export class Passthrough implements Peer {
  readonly #hub: Hub;
  readonly #client: Client;
  readonly #socket: Socket;
  readonly #fromClient = new Input();
  readonly #fromBroker = new Input();
  readonly #timer = setInterval(() => this.#tick(), TICK_MS);
  readonly #deadlineMs: number;
  #login: Task<string | undefined> | undefined = this.#logIn();
  #far: { readonly transport: Transport; readonly node: Node; readonly broker: Broker } | undefined;
  #user: string | undefined;
  #hasEnded = false;

  /** `first` is all that the client has sent so far. */
  constructor(hub: Hub, client: Client, socket: Socket, first: Buffer) {
    this.#hub = hub;
    this.#client = client;
    this.#socket = socket;
    this.#deadlineMs = hub.nowMs + HANDSHAKE_MS;
    socket.removeAllListeners("data").on("data", (chunk: Buffer) => this.#clientSent(chunk));
    socket.on("drain", () => this.#far?.transport.resume());
    socket.once("close", () => {
      if (this.#login) return this.closed();
      // The broker still gets the client's last bytes, and then hangs up in turn.
      this.#far!.transport.resume();
      this.#far!.transport.end();
    });
    this.#clientSent(first);
  }

  #clientSent(chunk: Buffer): void {
    if (this.#hasEnded || !this.#client.writable) return;
    if (this.#login) return this.#advance(this.#fromClient, chunk);
    const { transport } = this.#far!;
    transport.write(chunk);
    if (transport.backlogBytes() > OUTPUT_BYTES) this.#socket.pause();
  }

  receive(chunk: Buffer, length: number = chunk.length): void {
    // Links share the buffer that they read into.
    const bytes = Buffer.from(chunk.subarray(0, length));
    if (this.#hasEnded) return;
    if (this.#login) this.#advance(this.#fromBroker, bytes);
    else if (this.#socket.writable && !this.#socket.write(bytes)) this.#far?.transport.pause();
  }

  drained(): void {
    this.#socket.resume();
  }

  #advance(input?: Input, chunk?: Buffer): void {
    if (chunk) input?.add(chunk);
    if (input && input.bytes.length > 2 * HANDSHAKE_BYTES)
      return this.closed("it sent too much before its login");
    const step = this.#login!.next();
    if (!step.done) return;
    if (step.value) return this.closed(step.value);
    this.#login = undefined;
    this.#clientSent(Buffer.concat([AMQP_1_0_HEADER, this.#fromClient.bytes]));
  }

  /**
   * Returns why the client is refused, if it is. A broker sees the proxy's address and certificate, so it must get only
   * a password, only once, and in a frame that was built here.
   */
  *#logIn(): Task<string | undefined> {
    const [hub, socket, { origin }] = [this.#hub, this.#socket, this.#client];
    const refuse = (why: string, outcome: number = OUTCOME.refused): string => {
      socket.write(encodeOutcome(outcome));
      return why;
    };
    const header = yield* this.#fromClient.take(SASL_HEADER.length);
    socket.write(SASL_HEADER);
    if (!header.equals(SASL_HEADER)) return "it must log in with SASL PLAIN";
    socket.write(OFFER_OF_PLAIN);
    const init = decodeInit(yield* this.#fromClient.frame());
    const credentials = init?.mechanism === "PLAIN" && readCredentials("PLAIN", init.response);
    if (!credentials) return refuse("it must log in with SASL PLAIN");
    const { username, password } = credentials;
    this.#user = toText(username.slice(0, 255));
    if (isBarred(username, origin, hub.settings)) return refuse("its user can only connect via localhost");

    while (!hub.home || !hub.lease.isHeld) yield;
    const [node, broker] = [hub.home, hub.home.brokers.choose(undefined)];
    const transport = hub.host.connect(node.name, this, { broker: broker.address, origin });
    this.#far = { transport, node, broker };
    broker.links++;
    this.#client.passesTo = broker;
    transport.write(SASL_HEADER);
    if (!(yield* this.#fromBroker.take(SASL_HEADER.length)).equals(SASL_HEADER))
      return refuse(
        `node ${node.name} does not speak AMQP 1.0: enable rabbitmq_amqp1_0`,
        OUTCOME.unavailable,
      );
    yield* this.#fromBroker.frame();
    transport.write(encodePlainInit(Buffer.from(`\0${username}\0${password}`, "latin1")));
    const outcome = yield* this.#fromBroker.frame();
    if (!isAccepted(outcome)) return refuse(`node ${node.name} refused its login`);
    socket.write(Buffer.concat([outcome, this.#fromBroker.bytes]));
    const next = yield* this.#fromClient.take(AMQP_1_0_HEADER.length);
    return next.equals(AMQP_1_0_HEADER) ? undefined : "it did not go on with AMQP 1.0";
  }

  #tick(): void {
    const [hub, far] = [this.#hub, this.#far];
    // As a link that cannot be moved, it waits for a broker that is only silent, unless it has yet to log in.
    const waitMs = this.#login ? 0 : hub.settings.holdForMs;
    const hasFailed = far && !far.broker.isUsable && hub.nowMs - far.broker.changedAtMs >= waitMs;
    if (far && (hub.home !== far.node || (hasFailed && far.node.brokers.hasResponsive)))
      this.closed("its broker failed, or is no longer the home's");
    else if (this.#login && hub.nowMs >= this.#deadlineMs) this.closed("its login did not end in time");
    else if (this.#login) this.#advance();
  }

  closed(reason: string = "it hung up"): void {
    if (this.#hasEnded) return;
    this.#hasEnded = true;
    clearInterval(this.#timer);
    const { stats, host } = this.#hub;
    const fields = { ...this.#client.describe(), user: this.#user, reason };
    if (this.#login) stats.clientsRefused++;
    host.log(this.#login ? "warn" : "debug", fields, `AMQP 1.0 client ${this.#login ? "refused" : "closed"}`);
    if (this.#far) this.#far.broker.links--;
    this.#far?.transport.destroy();
    this.#socket.resume();
    this.#client.guard(() => this.#client.hangUp());
  }
}
