import { PROTOCOL_HEADER, copyOf } from "../../amqp/frames.ts";
import { type Method, decodeMethod, idOf } from "../../amqp/methods.ts";
import { reason, refuse } from "../../amqp/refusal.ts";
import { AMQP_1_0_HEADER, SASL_HEADER } from "../../amqp/sasl.ts";
import { encodeTable, stringField } from "../../amqp/tables.ts";
import { fromText } from "../../amqp/text.ts";
import type { Client } from "./client.ts";
import type { Credentials } from "../host.ts";
import {
  DEFAULT_FRAME_MAX,
  HANDSHAKE_BYTES,
  HANDSHAKE_MS,
  NO_HOME_REFUSAL_MS,
  SMALLEST_FRAME_MAX,
} from "../limits.ts";
import { isBarred, Login, readCredentials } from "./login.ts";

type Stage = "header" | "greeting" | "start-ok" | "authenticating" | "tune-ok" | "open" | "opening" | "done";

/** Some libraries that speak 0-9-1 still announce 0-9, and RabbitMQ takes that too. */
const OWN_HEADERS = [PROTOCOL_HEADER.toString("latin1"), "AMQP\x01\x01\x00\x09"];
const HEADERS = [...OWN_HEADERS, SASL_HEADER.toString("latin1"), AMQP_1_0_HEADER.toString("latin1")];
const MECHANISMS = Buffer.from("PLAIN AMQPLAIN");
const MECHANISMS_WITH_CERTIFICATE = Buffer.from("PLAIN AMQPLAIN EXTERNAL");
const LOCALES = Buffer.from("en_US");
/** Shown only to a client that is about to be told that no node is up. */
const OWN_PROPERTIES = encodeTable([["product", stringField("Warren")]]);

/** Takes a client from its first byte to `connection.open-ok`, each step after the home has taken it. */
export class Handshake {
  stage: Stage = "header";
  /** Commands that came ahead of their turn. */
  readonly early: { readonly channel: number; readonly bytes: Buffer }[] = [];
  private readonly client: Client;
  private readonly startedAtMs: number;
  private deadlineMs: number;
  private header = "";
  private receivedBytes = 0;
  private offered = { channelMax: 0, frameMax: 0, heartbeat: 0 };

  constructor(client: Client) {
    this.client = client;
    this.startedAtMs = client.hub.nowMs;
    this.deadlineMs = this.startedAtMs + HANDSHAKE_MS;
  }

  /** Returns how much of the chunk was the protocol header. Anything else gets ours, as the protocol asks. */
  readHeader(chunk: Buffer): number {
    let offset = 0;
    while (this.stage === "header" && offset < chunk.length) {
      this.header += String.fromCharCode(chunk[offset++]!);
      if (!HEADERS.some((header) => header.startsWith(this.header))) {
        this.client.wire.raw(PROTOCOL_HEADER);
        this.client.hangUp();
        return chunk.length;
      }
      if (OWN_HEADERS.includes(this.header)) this.stage = "greeting";
      else if (HEADERS.includes(this.header) && this.client.passOn) {
        this.deadlineMs = Infinity;
        this.client.passOn(Buffer.concat([Buffer.from(this.header, "latin1"), chunk.subarray(offset)]));
        return chunk.length;
      }
    }
    this.advance();
    return offset;
  }

  command(channel: number, bytes: Buffer, start: number, end: number): void {
    this.receivedBytes += end - start;
    this.checkSize();
    this.early.push({ channel, bytes: copyOf(bytes, start, end) });
    this.advance();
  }

  checkSize(): void {
    if (this.receivedBytes + this.client.reader.storedBytes > 2 * HANDSHAKE_BYTES) {
      refuse("COMMAND_INVALID", "too much data before connection.open-ok");
    }
  }

  tick(): void {
    const { nowMs, isOut, isLone, settings } = this.client.hub;
    const waitsForNode = ["greeting", "authenticating", "opening"].includes(this.stage);
    if (waitsForNode && isLone && isOut && nowMs - this.startedAtMs < settings.holdForMs)
      this.deadlineMs = nowMs + HANDSHAKE_MS;
    if (nowMs < this.deadlineMs) return this.advance();
    if (this.stage === "header") return this.client.hangUp();
    const text = waitsForNode ? "the home node did not accept the connection in time" : "handshake timed out";
    this.client.close(reason("CONNECTION_FORCED", text));
  }

  advance(): void {
    while (this.client.handshake === this && this.step());
  }

  /** True if it moved on. */
  private step(): boolean {
    const { client } = this;
    const { hub } = client;
    if (this.stage === "header") return false;
    if (this.stage === "start-ok" || this.stage === "tune-ok" || this.stage === "open") {
      const command = this.early.shift();
      if (command) this.take(decodeMethod(command.bytes, 0), command.channel);
      return command !== undefined;
    }
    // The home that this proxy knows of may have missed the removal of this user.
    if (!hub.lease.isHeld) return false;
    const { home } = hub;
    if (hub.outageMs >= NO_HOME_REFUSAL_MS && (!home || client.links.isFailing(home))) {
      if (this.stage === "greeting") return this.greet(hub.serverProperties ?? OWN_PROPERTIES);
      client.close(hub.outageReason());
      return false;
    }
    if (!home) return false;
    if (this.stage === "greeting") {
      // The home's own properties pass through: clients choose features by them.
      if (!hub.serverProperties) client.links.ensure(home, true);
      return hub.serverProperties !== undefined && this.greet(hub.serverProperties);
    }
    if (this.stage === "authenticating") {
      const link = hub.pool.find(home, client.login!) ?? client.links.ensure(home, true);
      if (!link?.tune) return false;
      this.offered = { ...link.tune, frameMax: link.tune.frameMax || DEFAULT_FRAME_MAX };
      client.wire.method(0, { ...this.offered, name: "connection.tune" });
      this.stage = "tune-ok";
      return true;
    }
    if (client.links.ensure(home, true)?.stage === "open") {
      this.stage = "done";
      client.opened();
    }
    return false;
  }

  private greet(passed: Buffer): true {
    // The SDK's keys in Redis name the fleet. The home's `cluster_name` would change with the home.
    const { fleetId } = this.client.hub;
    const own = encodeTable(fleetId === undefined ? [] : [["warren-fleet", stringField(fleetId)]]);
    const properties = Buffer.concat([passed, own]);
    const mechanisms = this.client.origin.certificate ? MECHANISMS_WITH_CERTIFICATE : MECHANISMS;
    this.client.wire.method(0, {
      name: "connection.start",
      major: 0,
      minor: 9,
      properties,
      mechanisms,
      locales: LOCALES,
    });
    this.stage = "start-ok";
    return true;
  }

  private take(method: Method, channel: number): void {
    const { client } = this;
    if (channel !== 0 || method.name !== `connection.${this.stage}`) {
      refuse("COMMAND_INVALID", `expected connection.${this.stage}, got ${method.name}`, idOf(method.name));
    }
    if (method.name === "connection.start-ok") {
      const host = client.hub.settings.passesAddresses ? client.origin.address.replace(/:\d+$/, "") : "";
      const login = new Login(method.mechanism, this.credentials(method), method.properties, host);
      login.validate();
      client.login = login;
      this.stage = "authenticating";
    } else if (method.name === "connection.tune-ok") {
      client.frameMax = this.agree("frame_max", method.frameMax, this.offered.frameMax, SMALLEST_FRAME_MAX);
      client.channelMax = this.agree("channel_max", method.channelMax, this.offered.channelMax, 1) || 0xffff;
      client.reader.frameMax = client.frameMax;
      client.wire.heartbeatMs = method.heartbeat * 1000;
      this.stage = "open";
    } else if (method.name === "connection.open") {
      client.vhost = method.vhost;
      client.session = {
        vhost: method.vhost,
        frameMax: client.frameMax,
        heartbeatMs: client.wire.heartbeatMs,
      };
      this.stage = "opening";
    }
    for (const link of client.links.all()) link.advance();
  }

  private credentials({ mechanism, response }: Method<"connection.start-ok">): Credentials {
    const { origin, hub } = this.client;
    let credentials: Credentials | undefined;
    if (mechanism === "EXTERNAL" && origin.certificate) {
      const { login, identity } = origin.certificate;
      if (!login) refuse("ACCESS_REFUSED", `no login is mapped to the identity '${fromText(identity)}'`);
      credentials = { username: fromText(login.username), password: fromText(login.password) };
    } else if (mechanism === "PLAIN" || mechanism === "AMQPLAIN") {
      credentials = readCredentials(mechanism, response);
    } else {
      refuse(
        "COMMAND_INVALID",
        `unknown authentication mechanism '${mechanism}'`,
        idOf("connection.start-ok"),
      );
    }
    const refused = `Login was refused using authentication mechanism ${mechanism}.`;
    if (!credentials) refuse("ACCESS_REFUSED", `${refused} The response is malformed.`);
    if (isBarred(credentials.username, origin, hub.settings)) {
      refuse("ACCESS_REFUSED", `${refused} User '${credentials.username}' can only connect via localhost.`);
    }
    return credentials;
  }

  /** Zero means no limit, on either side. */
  private agree(name: string, asked: number, most: number, least: number): number {
    const negotiated = `negotiated ${name} = ${asked}${asked === 0 ? " (no limit)" : ""}`;
    const cause = idOf("connection.tune");
    if (asked !== 0 && asked < least) {
      refuse("NOT_ALLOWED", `${negotiated} is lower than the minimum allowed value (${least})`, cause);
    }
    if (most !== 0 && (asked === 0 || asked > most)) {
      refuse("NOT_ALLOWED", `${negotiated} is higher than the maximum allowed value (${most})`, cause);
    }
    return asked;
  }
}
