/** `managementListen`: RabbitMQ's own UI and API, always from the home. RabbitMQ checks every login. */

import type { IncomingHttpHeaders, IncomingMessage, Server, ServerResponse } from "node:http";
import { pipeline } from "node:stream/promises";
import type { Dispatcher } from "undici";
import { messageOf } from "../../support/errors.ts";
import { isLoopback } from "../../support/loopback.ts";
import type { Fleet } from "../../fleet/fleet.ts";
import { createHttpServer, type ServerCertificate } from "../http-server.ts";

/** An import of many thousands of queues takes minutes. */
const ANSWER_TIMEOUT_MS = 10 * 60_000;
const IDLE_TIMEOUT_MS = 60_000;
const MAX_CONNECTIONS = 1000;

const HOP_BY_HOP = /^(connection|keep-alive|proxy-.*|te|trailer|transfer-encoding|upgrade|expect)$/;
const READS = new Set(["GET", "HEAD", "OPTIONS"]);
/** Refusals that come before RabbitMQ changes anything. An import that fails with 400 may be half done. */
const UNCHANGED = new Set([401, 403, 404, 405]);

export function createManagementListener(
  fleet: Fleet,
  loopbackUsers: () => readonly string[],
  certificate?: ServerCertificate,
): Server {
  const server = createHttpServer((request, response) => {
    const user = usersOf(request).find((name) => loopbackUsers().includes(name));
    // RabbitMQ sees the proxy's address, so it cannot apply this rule itself.
    if (user !== undefined && !isLoopback(request.socket.remoteAddress ?? "")) {
      return refuse(response, 401, "not_authorised", "User can only log in via localhost");
    }
    if (!request.url?.startsWith("/"))
      return refuse(response, 400, "bad_request", "the target must be a path");
    forward(fleet, request, response).catch((error: unknown) => {
      if (response.headersSent) response.destroy();
      else refuse(response, 503, "service_unavailable", `Warren: ${messageOf(error)}`);
    });
  }, certificate);
  server.maxConnections = MAX_CONNECTIONS;
  return server;
}

async function forward(fleet: Fleet, request: IncomingMessage, response: ServerResponse): Promise<void> {
  const method = request.method as Dispatcher.HttpMethod;
  const edit = READS.has(method) ? undefined : await fleet.edit();
  const management = edit?.management ?? fleet.management();
  const { origin, pathname } = new URL(management.url);
  const hasBody = Number(request.headers["content-length"]) > 0 || "transfer-encoding" in request.headers;
  const answer = await management.agent.request({
    origin,
    method,
    path: pathname.replace(/\/$/, "") + request.url,
    headers: endToEnd(request.headers),
    body: hasBody ? request : null,
    headersTimeout: ANSWER_TIMEOUT_MS,
    bodyTimeout: IDLE_TIMEOUT_MS,
  });
  answer.body.on("error", () => {});
  try {
    if (!UNCHANGED.has(answer.statusCode)) await edit?.syncEdit();
    response.setTimeout(IDLE_TIMEOUT_MS, () => response.destroy());
    await pipeline(answer.body, response.writeHead(answer.statusCode, endToEnd(answer.headers)));
  } finally {
    answer.body.destroy();
  }
}

/** Every name that RabbitMQ could take as the login: from the header, or `?auth=` as its UI's downloads use. */
function usersOf({ headers, url = "" }: IncomingMessage): string[] {
  const basic = /^\s*basic\s+(.*)$/i.exec(headers.authorization ?? "")?.[1];
  const query = new URLSearchParams(url.slice(url.indexOf("?") + 1 || url.length)).getAll("auth");
  return [basic ?? [], query].flat().map((login) => Buffer.from(login, "base64").toString().split(":")[0]!);
}

function endToEnd(headers: IncomingHttpHeaders): IncomingHttpHeaders {
  return Object.fromEntries(Object.entries(headers).filter(([name]) => !HOP_BY_HOP.test(name)));
}

function refuse(response: ServerResponse, status: number, error: string, reason: string): void {
  response.writeHead(status, { "content-type": "application/json", connection: "close" });
  response.end(JSON.stringify({ error, reason }));
}
