/** Requests to a node's management API in the caller's own name, so that the node decides what is allowed. */

import type { IncomingHttpHeaders, IncomingMessage } from "node:http";
import type { Readable } from "node:stream";
import type { Dispatcher } from "undici";
import { type Management, unquoteLongIntegers } from "../../fleet/rabbit/management.ts";

/** An import of many thousands of queues takes minutes. */
const ANSWER_TIMEOUT_MS = 10 * 60_000;
export const IDLE_TIMEOUT_MS = 60_000;

const HOP_BY_HOP = /^(connection|keep-alive|proxy-.*|te|trailer|transfer-encoding|upgrade|expect)$/;
/** These describe bytes that are about to be replaced, or ask for bytes that cannot be read. */
const OF_THE_BODY = /^(content-length|accept|accept-encoding|etag|if-.*|range)$/;

/** A whole answer. */
export interface Answer {
  readonly status: number;
  readonly headers: IncomingHttpHeaders;
  readonly text: string;
}

export interface Call {
  readonly method: string;
  readonly url: string;
  readonly body?: Buffer | Readable | undefined;
  readonly timeoutMs?: number;
}

export class Caller {
  readonly #headers: IncomingHttpHeaders;

  constructor({ headers }: IncomingMessage) {
    this.#headers = endToEnd(headers);
  }

  /** For an answer that is passed on as it comes. */
  stream(management: Management, call: Call): Promise<Dispatcher.ResponseData> {
    return send(management, call, this.#headers);
  }

  /** For an answer that is read here, as plain JSON. */
  async ask(management: Management, call: Call): Promise<Answer> {
    const headers = { ...without(this.#headers, OF_THE_BODY), accept: "application/json" };
    const answer = await send(management, call, headers);
    const text = await answer.body.text();
    return { status: answer.statusCode, headers: without(endToEnd(answer.headers), OF_THE_BODY), text };
  }
}

/** The answer with another body. `missing` names the nodes that have no part in it. */
export function withBody(answer: Answer, body: unknown, missing: readonly string[]): Answer {
  const headers = {
    ...answer.headers,
    ...(missing.length > 0 && { "warren-missing-nodes": missing.join(", ") }),
  };
  return { ...answer, headers, text: unquoteLongIntegers(JSON.stringify(body)) };
}

/** In the form of RabbitMQ's own errors. */
export function refusal(status: number, error: string, reason: string): Answer {
  const headers = { "content-type": "application/json", connection: "close" };
  return { status, headers, text: JSON.stringify({ error, reason }) };
}

export function endToEnd(headers: IncomingHttpHeaders): IncomingHttpHeaders {
  return without(headers, HOP_BY_HOP);
}

function without(headers: IncomingHttpHeaders, names: RegExp): IncomingHttpHeaders {
  return Object.fromEntries(Object.entries(headers).filter(([name]) => !names.test(name)));
}

function send(
  management: Management,
  call: Call,
  headers: IncomingHttpHeaders,
): Promise<Dispatcher.ResponseData> {
  const { origin, pathname } = new URL(management.url);
  return management.agent.request({
    origin,
    method: call.method as Dispatcher.HttpMethod,
    path: pathname.replace(/\/$/, "") + call.url,
    headers: Buffer.isBuffer(call.body) ? without(headers, /^content-length$/) : headers,
    body: call.body ?? null,
    headersTimeout: call.timeoutMs ?? ANSWER_TIMEOUT_MS,
    bodyTimeout: IDLE_TIMEOUT_MS,
  });
}
