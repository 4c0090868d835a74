import { expect, test } from "vitest";
import { reason } from "../../src/amqp/refusal.ts";
import { Closing } from "../../src/core/client/closing.ts";
import { FAREWELL_MS, TICK_MS } from "../../src/core/limits.ts";
import type { Wire } from "../../src/core/wire.ts";

test("a client's time to answer a close does not run while its publishes are left unread", () => {
  const hub = { nowMs: 0 };
  const wire = { method() {}, end() {} } as unknown as Wire;
  const closing = new Closing({ hub, wire, silenced() {}, deafened() {}, leave() {} });
  const pass = (ms: number, isHeldBack: boolean) => {
    for (const untilMs = hub.nowMs + ms; hub.nowMs < untilMs; closing.tick(isHeldBack)) hub.nowMs += TICK_MS;
  };
  closing.send(reason("CONNECTION_FORCED", "shutting down"));
  pass(FAREWELL_MS / 2, false);
  pass(10 * FAREWELL_MS, true);
  expect(closing.readable).toBe(true);
  pass(FAREWELL_MS / 2, false);
  expect(closing.readable).toBe(false);
});
