import { EMPTY, type Method } from "../../amqp/methods.ts";
import {
  TRUE,
  decodeTable,
  encodeTable,
  findField,
  isTrue,
  stringField,
  stringOf,
} from "../../amqp/tables.ts";
import { toText } from "../../amqp/text.ts";
import type { Credentials, Origin, Settings } from "../host.ts";
import { LINK_PROPERTY } from "../layout.ts";

/** What the proxy must hear from a node, whether or not the client can. */
const LINK_CAPABILITIES = ["authentication_failure_close", "connection.blocked", "consumer_cancel_notify"];

/** The credentials in a PLAIN or AMQPLAIN response, if it is well formed. */
export function readCredentials(mechanism: string, response: Buffer): Credentials | undefined {
  if (mechanism === "PLAIN") {
    const [, username, password, ...rest] = response.toString("latin1").split("\0");
    return username === undefined || password === undefined || rest.length > 0
      ? undefined
      : { username, password };
  }
  const username = findField(response, "LOGIN");
  const password = findField(response, "PASSWORD");
  return username && password && { username: stringOf(username), password: stringOf(password) };
}

/** A node sees the proxy's address, so its own rule for local users cannot apply to the client's. */
export function isBarred(username: string, { loopback }: Origin, { loopbackUsers }: Settings): boolean {
  return !loopback && loopbackUsers.includes(toText(username));
}

/** Who a client is, as its links present it. Strings are in wire form. */
export class Login {
  readonly username: string;
  /** Equal for two clients exactly when one may take over the other's link. It holds the password. */
  key = "";
  private password = "";
  private readonly mechanism: string;
  private readonly properties: Buffer;
  /** The client's, if the nodes may judge the login by it. */
  private readonly host: string;

  constructor(mechanism: string, credentials: Credentials, properties: Buffer, host = "") {
    this.host = host;
    this.mechanism = mechanism === "AMQPLAIN" ? mechanism : "PLAIN";
    this.username = credentials.username;
    this.properties = properties;
    this.setPassword(credentials.password);
  }

  setPassword(password: string): void {
    const { mechanism, username, properties } = this;
    this.password = password;
    this.key = `${this.host} ${mechanism} ${username.length} ${password.length} ${username}${password}${properties.toString("latin1")}`;
  }

  can(capability: string): boolean {
    return isTrue(findField(this.capabilities(), capability));
  }

  /** A client property as a string; a true boolean reads "true". */
  property(name: string): string | undefined {
    const field = findField(this.properties, name);
    return field && (field.type === "t" ? String(isTrue(field)) : stringOf(field));
  }

  private capabilities(): Buffer {
    const field = findField(this.properties, "capabilities");
    return field?.type === "F" ? field.value : EMPTY;
  }

  /** The response is rebuilt, never forwarded, so a node cannot read another user in it than the proxy did. */
  startOk(proxy?: string): Method<"connection.start-ok"> {
    const capabilities = decodeTable(this.capabilities());
    for (const name of LINK_CAPABILITIES) capabilities.set(name, TRUE);
    const properties = decodeTable(this.properties);
    properties.set("capabilities", { type: "F", value: encodeTable(capabilities) });
    properties.set(LINK_PROPERTY, proxy === undefined ? TRUE : stringField(proxy));
    const response =
      this.mechanism === "PLAIN"
        ? Buffer.from(`\0${this.username}\0${this.password}`, "latin1")
        : encodeTable([
            ["LOGIN", stringField(this.username)],
            ["PASSWORD", stringField(this.password)],
          ]);
    const { mechanism } = this;
    return {
      name: "connection.start-ok",
      properties: encodeTable(properties),
      mechanism,
      response,
      locale: "en_US",
    };
  }

  /** Throws now what `startOk` would throw later. */
  validate(): void {
    decodeTable(this.properties);
    decodeTable(this.capabilities());
  }
}
