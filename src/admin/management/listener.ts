/** `managementListen`: RabbitMQ's own UI and API, for the fleet as one broker. RabbitMQ checks every login. */

import type { IncomingMessage, Server, ServerResponse } from "node:http";
import { pipeline } from "node:stream/promises";
import { movesMessages } from "../../fleet/definitions/definitions.ts";
import type { Fleet } from "../../fleet/fleet.ts";
import type { Management } from "../../fleet/rabbit/management.ts";
import type { RunningProxy } from "../../proxy/proxy.ts";
import { messageOf } from "../../support/errors.ts";
import { isLoopback } from "../../support/loopback.ts";
import { createHttpServer } from "../http-server.ts";
import { closeConnections, getMessages, moveMessages } from "./actions.ts";
import { type Answer, type Call, Caller, endToEnd, IDLE_TIMEOUT_MS, refusal } from "./caller.ts";
import { isDeclare, isShown, show, take } from "./declared.ts";
import { isLoginForm, namesIn, tokenOwner } from "./logins.ts";
import { destinationOf } from "./publish.ts";
import { isSummed, SummedRead } from "./reads.ts";
import { parseObject } from "./rows.ts";
import { isAt, pathOf, type Target, targetOf, withoutPrefix } from "./target.ts";

const MAX_CONNECTIONS = 1000;
const MAX_READS = 256;
/** For the bodies that are read here: a login, a shovel, and the options of a get. */
const MAX_FORM_BYTES = 64 * 1024;
/** For those that are read once the caller is known: a message, and definitions. RabbitMQ's own limit is 20 MiB. */
const MAX_BODY_BYTES = 64 * 1024 * 1024;

const READS = new Set(["GET", "HEAD", "OPTIONS"]);
/** Refusals that come before RabbitMQ changes anything. An import that fails with 400 may be half done. */
const UNCHANGED = new Set([401, 403, 404, 405]);

export function createManagementListener(proxy: RunningProxy): Server {
  const limited = limitReads();
  const server = createHttpServer((request, response) => {
    void serve(proxy, limited, request, response)
      .catch((error: unknown) => refusal(503, "service_unavailable", `Warren: ${messageOf(error)}`))
      .then((answer) => {
        if (!answer) return;
        if (response.headersSent) return void response.destroy();
        response.setTimeout(IDLE_TIMEOUT_MS, () => response.destroy());
        const length = answer.text && { "content-length": Buffer.byteLength(answer.text) };
        response.writeHead(answer.status, { ...answer.headers, ...length }).end(answer.text);
      });
  }, proxy.httpsFor("managementListen"));
  server.maxConnections = MAX_CONNECTIONS;
  return server;
}

/** Resolves to the answer, unless that has been passed on as it came. */
async function serve(
  proxy: RunningProxy,
  limited: ReturnType<typeof limitReads>,
  request: IncomingMessage,
  response: ServerResponse,
): Promise<Answer | void> {
  const { fleet } = proxy;
  const { nodes, loopbackUsers } = proxy.config();
  const { method = "", headers } = request;
  const url = withoutPrefix(
    request.url ?? "",
    nodes.flatMap(({ management }) => management),
  );
  const target = targetOf(url);
  if (!target) return refusal(400, "bad_request", 'the target must be a path, with no "." or ".." in it');
  const isLogin = isLoginForm(method, target);
  const isGet = method === "POST" && isAt(target, "/api/queues/*/*/get");
  const isShovel = method === "PUT" && isAt(target, "/api/parameters/shovel/*/*");
  const form = isLogin || isGet || isShovel ? await readBody(request, MAX_FORM_BYTES) : undefined;
  if (form && !Buffer.isBuffer(form)) return form;

  const caller = new Caller(request);
  if (loopbackUsers.length > 0 && !isLoopback(request.socket.remoteAddress ?? "")) {
    const names = [
      ...namesIn(headers, target, form),
      await tokenOwner(headers, caller, () => fleet.management()),
    ];
    if (loopbackUsers.some((name) => names.includes(name)))
      return refusal(401, "not_authorised", "User can only log in via localhost");
  }

  const hasBody = Number(headers["content-length"]) > 0 || "transfer-encoding" in headers;
  let call: Call = { method, url, body: form ?? (hasBody ? request : undefined) };
  const home = fleet.management();
  const others = fleet.apis().filter((api) => !api.home);
  const isFleet = others.length > 0;
  if (isGet) return getMessages({ caller, call, home, others }, target, form!);
  if (method === "GET" && (isShown(target) || (isFleet && isSummed(target)))) {
    const read = (asked: Target): Promise<Answer> =>
      isFleet && isSummed(asked)
        ? new SummedRead(asked, caller, fleet, others).answer()
        : caller.ask(home, { method, url: pathOf(asked.segments, asked.query) });
    return limited(() => (isShown(target) ? show(target, home, read) : read(target)));
  }
  if (isFleet && isClose(method, target))
    return closeConnections({ caller, call: { method, url }, home, others }, target.segments.length === 4);
  if (READS.has(method) || isLogin) return forward(fleet, caller, call, undefined, response);

  const declares = isDeclare(method, target, fleet.dialect());
  const refused = (isFleet || declares) && (await refusalOf(caller, home, call, target));
  if (refused) return refused;
  if (declares || (isFleet && method === "POST" && isAt(target, "/api/exchanges/*/*/publish"))) {
    const body = await readBody(request, MAX_BODY_BYTES);
    if (!Buffer.isBuffer(body)) return body;
    if (!declares) return caller.ask(await destinationOf(proxy, target, body), { ...call, body });
    call = { ...call, body: await take({ body, headers, target, caller, home }, fleet.dialect()) };
  }
  return forward(fleet, caller, call, target, response, async () => {
    await proxy.duplicates.written(method, target.segments.slice(1), form);
    if (isShovel && movesMessages(parseObject(form!)?.["value"]))
      await moveMessages({ caller, call, home, others });
  });
}

/** Each holds every node's answer in memory. */
function limitReads(): (read: () => Promise<Answer>) => Promise<Answer> {
  let running = 0;
  return async (read) => {
    if (running >= MAX_READS) throw new Error(`${MAX_READS} reads of lists and counts are already under way`);
    running++;
    return read().finally(() => running--);
  };
}

function isClose(method: string, target: Target): boolean {
  return method === "DELETE" && isAt(target, "/api/connections/*", "/api/connections/username/*");
}

async function forward(
  fleet: Fleet,
  caller: Caller,
  call: Call,
  written: Target | undefined,
  response: ServerResponse,
  onAccepted?: () => Promise<void>,
): Promise<Answer | void> {
  const edit =
    written &&
    (await fleet.edit({
      method: call.method,
      segments: written.segments.slice(1),
      ifEmpty: written.query.get("if-empty") === "true",
    }));
  if (edit?.refusal) return refusal(400, "bad_request", `PRECONDITION_FAILED - ${edit.refusal}`);
  // A caller that has given up may since have published what its purge must not take.
  if (response.destroyed) return;
  const answer = await caller.stream(edit?.management ?? fleet.management(), call);
  answer.body.on("error", () => {});
  try {
    if (answer.statusCode < 300) await onAccepted?.();
    // What the home no longer has, another node may.
    const isRepeat = call.method === "DELETE" && answer.statusCode === 404;
    if (isRepeat || !UNCHANGED.has(answer.statusCode)) await edit?.finish(answer.statusCode < 300);
    response.setTimeout(IDLE_TIMEOUT_MS, () => response.destroy());
    await pipeline(answer.body, response.writeHead(answer.statusCode, endToEnd(answer.headers)));
  } finally {
    answer.body.destroy();
  }
}

/** Warren reads as an administrator for a write, and may tell of other nodes, so the home must first know the caller. */
async function refusalOf(
  caller: Caller,
  home: Management,
  { method }: Call,
  { segments, query }: Target,
): Promise<Answer | undefined> {
  const isRemoval = method === "DELETE" && (segments[1] === "queues" || segments[1] === "vhosts");
  const asked = isRemoval ? segments.slice(0, 4) : ["api", "whoami"];
  const login = [...query].filter(([name]) => name === "auth");
  const url = pathOf(asked, new URLSearchParams([["disable_stats", "true"], ...login]));
  const answer = await caller.ask(home, { method: "GET", url });
  return answer.status === 401 || answer.status === 403 ? answer : undefined;
}

async function readBody(request: IncomingMessage, mostBytes: number): Promise<Buffer | Answer> {
  const chunks: Buffer[] = [];
  let sizeBytes = 0;
  for await (const chunk of request.iterator({ destroyOnReturn: false }) as AsyncIterable<Buffer>) {
    if ((sizeBytes += chunk.length) > mostBytes)
      return refusal(413, "payload_too_large", `the body is over ${mostBytes} bytes`);
    chunks.push(chunk);
  }
  return Buffer.concat(chunks);
}
