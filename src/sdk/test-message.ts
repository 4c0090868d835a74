import { randomUUID } from "node:crypto";
import { encodeBody } from "./base/body.ts";
import { HEADER } from "./base/headers.ts";
import { TOPICS } from "./base/routes.ts";
import type { Message } from "./base/types.ts";

/** A message as a handler would get it after `sendMessage(queue, body)`. It needs no broker. */
export function testMessage<Body>(body: Body, fields: Partial<Omit<Message, "body">> = {}): Message<Body> {
  const { content, contentType } = encodeBody(body);
  const { queue = "test", messageId = randomUUID(), key, topic } = fields;
  const headers = {
    ...(key !== undefined && { [HEADER.key]: key }),
    ...(topic !== undefined && { [HEADER.topic]: topic }),
    ...fields.properties?.headers,
    ...fields.headers,
  };
  return {
    body,
    raw: content,
    messageId,
    fingerprint: messageId,
    identity: messageId,
    queue,
    exchange: topic === undefined ? "" : TOPICS,
    routingKey: topic ?? queue,
    topic,
    key,
    attempt: 1,
    redelivered: false,
    signal: new AbortController().signal,
    ...fields,
    headers,
    properties: { contentType, deliveryMode: 2, messageId, ...fields.properties, headers },
  };
}
