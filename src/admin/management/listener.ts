/** `managementListen`: RabbitMQ's own UI and API, for the fleet as one broker. RabbitMQ checks every login. */

import type { IncomingMessage, Server, ServerResponse } from "node:http";
import { pipeline } from "node:stream/promises";
import type { Fleet } from "../../fleet/fleet.ts";
import { messageOf } from "../../support/errors.ts";
import { isLoopback } from "../../support/loopback.ts";
import { createHttpServer, type ServerCertificate } from "../http-server.ts";
import { closeConnections, getMessages } from "./actions.ts";
import { type Answer, type Call, Caller, endToEnd, IDLE_TIMEOUT_MS, refusal } from "./caller.ts";
import { isLoginForm, namesIn, tokenOwner } from "./logins.ts";
import { isSummed, SummedRead } from "./reads.ts";
import { isAt, type Target, targetOf } from "./target.ts";

const MAX_CONNECTIONS = 1000;
const MAX_SUMMED_READS = 256;
/** For the bodies that are read here: a login, a shovel, and the options of a get. */
const MAX_FORM_BYTES = 64 * 1024;

const READS = new Set(["GET", "HEAD", "OPTIONS"]);
/** Refusals that come before RabbitMQ changes anything. An import that fails with 400 may be half done. */
const UNCHANGED = new Set([401, 403, 404, 405]);

/** Hears of a write that the home has made, by its path below /api. The caller's answer waits for it. */
type OnWrite = (method: string, segments: readonly string[], form: Buffer | undefined) => Promise<void>;

export function createManagementListener(
  fleet: Fleet,
  loopbackUsers: () => readonly string[],
  certificate?: ServerCertificate,
  onWrite?: OnWrite,
): Server {
  const limited = limitReads();
  const server = createHttpServer((request, response) => {
    const barred = isLoopback(request.socket.remoteAddress ?? "") ? [] : loopbackUsers();
    void serve(fleet, barred, limited, onWrite, request, response)
      .catch((error: unknown) => refusal(503, "service_unavailable", `Warren: ${messageOf(error)}`))
      .then((answer) => {
        if (!answer) return;
        if (response.headersSent) return void response.destroy();
        response.setTimeout(IDLE_TIMEOUT_MS, () => response.destroy());
        const length = answer.text && { "content-length": Buffer.byteLength(answer.text) };
        response.writeHead(answer.status, { ...answer.headers, ...length }).end(answer.text);
      });
  }, certificate);
  server.maxConnections = MAX_CONNECTIONS;
  return server;
}

/** Resolves to the answer, unless that has been passed on as it came. */
async function serve(
  fleet: Fleet,
  barred: readonly string[],
  limited: ReturnType<typeof limitReads>,
  onWrite: OnWrite | undefined,
  request: IncomingMessage,
  response: ServerResponse,
): Promise<Answer | void> {
  const { method = "", url = "", headers } = request;
  const target = targetOf(url);
  if (!target) return refusal(400, "bad_request", 'the target must be a path, with no "." or ".." in it');
  const isLogin = isLoginForm(method, target);
  const isGet = method === "POST" && isAt(target, "/api/queues/*/*/get");
  const isShovel = method === "PUT" && isAt(target, "/api/parameters/shovel/*/*");
  const form = isLogin || isGet || isShovel ? await readForm(request) : undefined;
  if (form === "too large")
    return refusal(413, "payload_too_large", `the body is over ${MAX_FORM_BYTES} bytes`);

  const caller = new Caller(request);
  if (barred.length > 0) {
    const names = [
      ...namesIn(headers, target, form),
      await tokenOwner(headers, caller, () => fleet.management()),
    ];
    if (barred.some((name) => names.includes(name)))
      return refusal(401, "not_authorised", "User can only log in via localhost");
  }

  const hasBody = Number(headers["content-length"]) > 0 || "transfer-encoding" in headers;
  const call = { method, url, body: form ?? (hasBody ? request : undefined) };
  const others = fleet.apis().filter(({ home }) => !home);
  if (isGet) return getMessages({ caller, call, home: fleet.management(), others }, target, form!);
  if (others.length > 0) {
    const home = fleet.management();
    if (method === "GET" && isSummed(target))
      return limited(() => new SummedRead(target, caller, home, others).answer());
    if (isClose(method, target))
      return closeConnections({ caller, call: { method, url }, home, others }, target.segments.length === 4);
  }
  if (READS.has(method) || isLogin) return forward(fleet, caller, call, undefined, response);
  return forward(fleet, caller, call, target, response, () =>
    onWrite?.(method, target.segments.slice(1), form),
  );
}

/** Each holds every node's answer in memory. */
function limitReads(): (read: () => Promise<Answer>) => Promise<Answer> {
  let running = 0;
  return async (read) => {
    if (running >= MAX_SUMMED_READS)
      throw new Error(`${MAX_SUMMED_READS} reads of counts are already under way`);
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
  onAccepted?: () => Promise<void> | undefined,
): Promise<Answer | void> {
  const refused = written && fleet.apis().length > 1 && (await refusalOf(caller, fleet, call, written));
  if (refused) return refused;
  const edit =
    written &&
    (await fleet.edit({
      method: call.method,
      segments: written.segments.slice(1),
      ifEmpty: written.query.get("if-empty") === "true",
    }));
  if (edit?.refusal) return refusal(400, "bad_request", `PRECONDITION_FAILED - ${edit.refusal}`);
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
  fleet: Fleet,
  { method }: Call,
  { segments }: Target,
): Promise<Answer | undefined> {
  const isRemoval = method === "DELETE" && (segments[1] === "queues" || segments[1] === "vhosts");
  const asked = isRemoval ? segments.slice(0, 4) : ["api", "whoami"];
  const url = `/${asked.map(encodeURIComponent).join("/")}?disable_stats=true`;
  const answer = await caller.ask(fleet.management(), { method: "GET", url });
  return answer.status === 401 || answer.status === 403 ? answer : undefined;
}

async function readForm(request: IncomingMessage): Promise<Buffer | "too large"> {
  const chunks: Buffer[] = [];
  let sizeBytes = 0;
  for await (const chunk of request.iterator({ destroyOnReturn: false }) as AsyncIterable<Buffer>) {
    if ((sizeBytes += chunk.length) > MAX_FORM_BYTES) return "too large";
    chunks.push(chunk);
  }
  return Buffer.concat(chunks);
}
