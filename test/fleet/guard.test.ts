import { Hono } from "hono";
import { expect, test } from "vitest";
import { guard } from "../../src/admin/guard.ts";

const TOKEN = "a-token-of-some-length";
const BEARER = { authorization: `Bearer ${TOKEN}` };

/** Calls the guard in this process, with no socket. */
async function statusOf(host: string, adminToken: string | undefined, headers: object, method = "POST") {
  const app = new Hono().all(
    "*",
    guard(() => ({ admin: { host, port: 15680 }, adminToken })),
    (context) => context.text("done"),
  );
  return (await app.request("/", { method, headers: { host: "127.0.0.1:15680", ...headers } })).status;
}

test("on loopback, a command and the admin address's own page need no token", async () => {
  expect(await statusOf("127.0.0.1", undefined, {})).toBe(200);
  expect(await statusOf("::1", undefined, { host: "[::1]:15680" })).toBe(200);
  const ownPage = {
    host: "localhost:15680",
    origin: "http://localhost:15680",
    "sec-fetch-site": "same-origin",
  };
  expect(await statusOf("localhost", undefined, ownPage)).toBe(200);
});

test("on any other address a change needs the token, and a read does not", async () => {
  expect(await statusOf("0.0.0.0", undefined, {})).toBe(403);
  expect(await statusOf("0.0.0.0", TOKEN, {})).toBe(401);
  expect(await statusOf("0.0.0.0", TOKEN, { authorization: "Bearer wrong" })).toBe(401);
  expect(await statusOf("0.0.0.0", TOKEN, { ...BEARER, host: "proxy.test:15680" })).toBe(200);
  expect(await statusOf("0.0.0.0", TOKEN, {}, "GET")).toBe(200);
});

test.each([
  { origin: "https://other.test", "sec-fetch-site": "cross-site" },
  { origin: "http://127.0.0.1:3000", "sec-fetch-site": "same-site" },
  { origin: "https://other.test" },
  { origin: "null" },
])("another site's page is refused, even with the token: %j", async (headers) => {
  expect(await statusOf("127.0.0.1", undefined, headers)).toBe(403);
  expect(await statusOf("0.0.0.0", TOKEN, { ...BEARER, ...headers })).toBe(403);
});

test("a page whose own name resolves to loopback is refused", async () => {
  for (const host of ["other.test:15680", "127.0.0.1.other.test:15680"]) {
    const headers = { host, origin: `http://${host}`, "sec-fetch-site": "same-origin" };
    expect(await statusOf("127.0.0.1", undefined, headers)).toBe(403);
  }
});
