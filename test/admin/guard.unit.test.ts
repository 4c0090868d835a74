import { Hono } from "hono";
import { expect, test } from "vitest";
import { guard } from "../../src/admin/guard.ts";

/** Calls the guard in this process, with no socket. */
async function statusOf(headers: object, method = "POST") {
  const app = new Hono().all("*", guard, (context) => context.text("done"));
  return (await app.request("/", { method, headers: { host: "127.0.0.1:15680", ...headers } })).status;
}

test("a command and the admin address's own page may make changes", async () => {
  const origin = "http://127.0.0.1:15680";
  for (const headers of [{}, { origin }, { origin, "sec-fetch-site": "same-origin" }])
    expect(await statusOf(headers)).toBe(200);
});

test.each([
  { origin: "https://other.test", "sec-fetch-site": "cross-site" },
  { origin: "http://127.0.0.1:3000", "sec-fetch-site": "same-site" },
  { origin: "https://other.test" },
  { origin: "null" },
])("another site's page may change nothing: %j", async (headers) => {
  expect(await statusOf(headers)).toBe(403);
  expect(await statusOf(headers, "GET")).toBe(200);
});
