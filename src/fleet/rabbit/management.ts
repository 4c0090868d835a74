import type { Dispatcher } from "undici";
import type { NodeConfig } from "../../config/config.ts";
import { codeOf, messageOf, UserError } from "../../support/errors.ts";
import type { FleetHost, HttpAgent } from "../host.ts";
import { shellWord } from "./connect.ts";

const MAX_REASON_LENGTH = 300;
const DEFAULT_TIMEOUT_MS = 60_000;

/** The node or its management API failed. It is the operator's to mend, and no fault of a loop. */
export class ManagementError extends UserError {
  readonly status: number | undefined;

  constructor(message: string, status?: number) {
    super(message);
    this.status = status;
  }
}

/** Builds a path below /api, escaping each value as one segment. */
export function path(parts: TemplateStringsArray, ...values: readonly string[]): string {
  return String.raw({ raw: parts }, ...values.map(encodeURIComponent));
}

/** RabbitMQ resolves a segment of one or two dots, escaped or not, so its API cannot reach what has such a name. */
export function isAddressable(apiPath: string): boolean {
  return !/\/\.\.?(\/|\?|$)/.test(apiPath);
}

export interface CallOptions {
  readonly body?: unknown;
  readonly timeoutMs?: number;
}

/** One node's management API, under the proxy's own login. */
export class Management {
  readonly #agent: HttpAgent | undefined;
  readonly #node: NodeConfig;
  #index: number;

  /** `index` picks which of a cluster's URLs is tried first. */
  constructor(host: FleetHost, node: NodeConfig, index = 0) {
    this.#node = node;
    this.#index = index;
    this.#agent = this.exists ? host.http(node) : undefined;
  }

  get agent(): HttpAgent {
    if (!this.#agent) throw new ManagementError("a sidecar does not use the management API", 401);
    if (this.#agent.destroyed) throw this.#lost();
    return this.#agent;
  }

  get url(): string {
    return this.#node.management[this.#index % this.#node.management.length]!;
  }

  /** A sidecar has no URL for it, and takes every call as refused. */
  get exists(): boolean {
    return this.#node.management.length > 0;
  }

  /** Fails the calls in flight. */
  close(): void {
    this.#agent?.destroy(this.#lost()).catch(() => {});
  }

  /** Resolves to undefined if there is no such thing. */
  async get<T>(apiPath: string, options?: CallOptions): Promise<T | undefined> {
    const text = await this.call("GET", apiPath, options);
    return text === undefined ? undefined : this.parse<T>(text);
  }

  /** For a list that every RabbitMQ has. */
  async list<T>(apiPath: string, options?: CallOptions): Promise<T[]> {
    const rows = await this.get<T[]>(apiPath, options);
    if (!Array.isArray(rows)) throw this.#notRabbit();
    return rows;
  }

  parse<T>(text: string): T {
    try {
      return JSON.parse(quoteLongIntegers(text)) as T;
    } catch {
      throw this.#notRabbit();
    }
  }

  /** Resolves to the response's text, or to undefined for 404. */
  async call(
    method: Dispatcher.HttpMethod,
    apiPath: string,
    options: CallOptions = {},
  ): Promise<string | undefined> {
    if (!isAddressable(apiPath))
      throw new ManagementError("RabbitMQ's API cannot reach a name of one or two dots", 400);
    const { status, text } = await this.#send(method, apiPath, options);
    if (status === 404) return undefined;
    if (status < 300) return text;
    const reason = reasonIn(text);
    const { username } = this.#node;
    if (status === 401 && /basic auth.* disabled/i.test(reason)) {
      throw new ManagementError(
        `the management API at ${this.url} takes no passwords, and Warren logs in with one: set management.disable_basic_auth = false`,
        status,
      );
    }
    if (status === 401 && /not (management|administrator|monitor) user/i.test(reason)) {
      throw new ManagementError(
        `user "${username}" is not an administrator: run rabbitmqctl set_user_tags ${shellWord(username)} administrator`,
        status,
      );
    }
    if (status === 401 && method === "GET") {
      throw new ManagementError(
        `the management API at ${this.url} refused the login of user "${username}" (${reason}): check ` +
          `that it is this node's, and run rabbitmqctl set_user_tags ${shellWord(username)} administrator`,
        status,
      );
    }
    const call = `${method} /api${apiPath.split("?")[0]}`;
    throw new ManagementError(`${call} at ${this.url} answered ${status} ${reason}`.trim(), status);
  }

  async #send(
    method: Dispatcher.HttpMethod,
    apiPath: string,
    { body, timeoutMs = DEFAULT_TIMEOUT_MS }: CallOptions,
  ): Promise<{ status: number; text: string }> {
    const { username, password, management } = this.#node;
    const { agent } = this;
    for (let attempt = 1; ; attempt++) {
      const { url } = this;
      const { origin, pathname } = new URL(url);
      try {
        const response = await agent.request({
          origin,
          method,
          path: `${pathname.replace(/\/$/, "")}/api${apiPath}`,
          headers: {
            authorization: `Basic ${Buffer.from(`${username}:${password}`).toString("base64")}`,
            "content-type": "application/json",
          },
          body: body === undefined ? null : unquoteLongIntegers(JSON.stringify(body)),
          headersTimeout: timeoutMs,
          bodyTimeout: timeoutMs,
        });
        return { status: response.statusCode, text: await response.body.text() };
      } catch (error) {
        if (url === this.url) this.#index++;
        // Every call is idempotent. A kept-alive socket may have been closed just as it was reused.
        const broken = ["UND_ERR_SOCKET", "ECONNRESET", "EPIPE"].includes(codeOf(error) ?? "");
        if (agent.destroyed) throw this.#lost();
        if (attempt < management.length + Number(broken)) continue;
        throw new ManagementError(
          `the management API at ${url} does not answer (${messageOf(error)}): run ` +
            `rabbitmq-plugins enable rabbitmq_management, or correct the node's management URL`,
        );
      }
    }
  }

  #lost(): ManagementError {
    return new ManagementError(
      `the management API at ${this.url} does not answer, since its broker was just lost`,
    );
  }

  #notRabbit(): ManagementError {
    return new ManagementError(
      `${this.url} is not RabbitMQ's management API: correct the node's management URL`,
    );
  }
}

/** The start of the reason in an error's body, on one line. */
function reasonIn(body: string): string {
  try {
    const { reason = "" } = JSON.parse(body) as { reason?: unknown };
    return termText(reason).replace(/\s+/g, " ").trim().slice(0, MAX_REASON_LENGTH);
  } catch {
    return "";
  }
}

/** A reason may be an Erlang term, whose strings arrive as lists of bytes. */
function termText(term: unknown): string {
  if (!Array.isArray(term)) return typeof term === "string" ? term : JSON.stringify(term);
  return term.every(Number.isInteger) ? Buffer.from(term).toString() : term.map(termText).join(" ");
}

/** An argument such as 2^63 - 1 would come out of a JavaScript number changed, so it travels as marked text. */
function quoteLongIntegers(json: string): string {
  if (!/[:,[]\s*-?\d{16}/.test(json)) return json;
  return json.replace(/"[^"\\]*(?:\\.[^"\\]*)*"|-?\d[\d.eE+-]*/g, (token) =>
    /^-?\d{16,}$/.test(token) ? `"\\u0000integer ${token}"` : token,
  );
}

export function unquoteLongIntegers(json: string): string {
  return json.replace(/(?<!\\)"\\u0000integer (-?\d+)"/g, "$1");
}
