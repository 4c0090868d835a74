import { createServer } from "node:http";
import { text } from "node:stream/consumers";
import { Agent } from "undici";
import { expect, onTestFinished, test } from "vitest";
import { createManagementListener } from "../../src/admin/management/listener.ts";
import type { RunningProxy } from "../../src/proxy/proxy.ts";
import { listen } from "../../src/support/listen.ts";
import { UNKNOWN } from "../../src/translation/dialect.ts";

const LOOPBACK = { host: "127.0.0.1", port: 0 };

/** The broker is scripted, since `POST /api/login` and its tokens came with RabbitMQ 4.3. */
async function startListener(remoteAddress: string) {
  const reached: string[] = [];
  const broker = createServer((incoming, response) => {
    const name = /^Bearer of-(.*)/.exec(incoming.headers.authorization ?? "")?.[1];
    void text(incoming).then((body) => {
      if (incoming.url !== "/api/whoami") reached.push(`${incoming.url} ${body}`);
      response.end(JSON.stringify({ name }));
    });
  });
  const management = {
    url: `http://127.0.0.1:${(await listen(broker, LOOPBACK)).port}`,
    agent: new Agent(),
    parse: JSON.parse,
  };
  const server = createManagementListener({
    fleet: { management: () => management, apis: () => [], dialect: () => UNKNOWN },
    config: () => ({ nodes: [{ management: [`${management.url}/mq`] }], loopbackUsers: ["guest"] }),
    httpsFor: () => undefined,
  } as unknown as RunningProxy);
  server.on("connection", (socket) =>
    Object.defineProperty(socket, "remoteAddress", { value: remoteAddress }),
  );
  const { port } = await listen(server, LOOPBACK);
  onTestFinished(() => [server, broker].forEach((each) => each.close().closeAllConnections()));
  const statusOf = async (path: string, options: object) => {
    const { statusCode, body } = await new Agent().request({
      origin: `http://127.0.0.1:${port}`,
      path,
      method: "POST",
      reset: true,
      ...options,
    });
    await body.dump();
    return statusCode;
  };
  return { statusOf, reached };
}

const LOGINS = (name: string): [string, object][] => [
  ["/api/login", { body: `username=${name}&password=p` }],
  ["/login", { body: `password=p&user%6Eame=${name}` }],
  ["/api/%6Cogin/?next=1", { body: `username=other&username=${name}` }],
  ["/api/login", { body: JSON.stringify({ password: "p", username: name }) }],
  ["/api/users", { method: "GET", headers: { authorization: `Bearer of-${name}` } }],
];

test("a loopback user gets no token or cookie from elsewhere, and cannot bring one", async () => {
  const { statusOf, reached } = await startListener("192.0.2.7");
  for (const login of LOGINS("guest")) expect(await statusOf(...login), JSON.stringify(login)).toBe(401);
  expect(await statusOf("/mq/api/login", { body: "username=guest" })).toBe(401);
  for (const path of ["/api/x/../login", "/api/x/%2e%2E/login"])
    expect(await statusOf(path, { body: "username=guest" })).toBe(400);
  expect(await statusOf("/api/login", { body: `pad=${"x".repeat(70_000)}&username=guest` })).toBe(413);
  expect(reached).toEqual([]);

  for (const login of LOGINS("clerk")) expect(await statusOf(...login)).toBe(200);
  expect(reached[0]).toBe("/api/login username=clerk&password=p");
});

test("a loopback user logs in from loopback", async () => {
  const { statusOf } = await startListener("127.0.0.1");
  for (const login of LOGINS("guest")) expect(await statusOf(...login)).toBe(200);
});
