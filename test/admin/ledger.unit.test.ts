import { expect, test } from "vitest";
import { Ledger, LOST_AFTER_MS } from "../../src/dev/demo/ledger.ts";

/** Sends and confirms a message at that time. */
function send(ledger: Ledger, atMs: number) {
  const number = ledger.send();
  ledger.confirm(number, atMs);
  return number;
}

const pass = (ledger: Ledger, atMs: number) => ledger.receive(send(ledger, atMs), atMs);

test("a second arrival is a duplicate, also when the first came before the confirm", () => {
  const ledger = new Ledger();
  const number = ledger.send();
  ledger.receive(number, 0);
  ledger.confirm(number, 1);
  ledger.receive(number, 0);
  expect(ledger.counts()).toEqual({ sent: 1, received: 1, waiting: 0, lost: 0, duplicated: 1 });
});

test("a confirmed message is lost once the consumer is well past it, and a later outage does not hide that", () => {
  const ledger = new Ledger();
  const number = send(ledger, 0);
  ledger.send();
  pass(ledger, LOST_AFTER_MS);
  expect(ledger.counts()).toMatchObject({ waiting: 2, lost: 0 });
  pass(ledger, LOST_AFTER_MS + 1);
  ledger.interrupt(LOST_AFTER_MS + 2);
  expect(ledger.counts()).toEqual({ sent: 4, received: 2, waiting: 1, lost: 1, duplicated: 0 });
  ledger.receive(number, 0);
  expect(ledger.counts()).toMatchObject({ received: 3, lost: 0, duplicated: 0 });
});

test("what a dead node may hold is waiting, and is lost only if the node comes back without it", () => {
  const ledger = new Ledger();
  send(ledger, 0);
  for (let atMs = 0; atMs <= 60_000; atMs += 1000) {
    ledger.interrupt(atMs);
    pass(ledger, atMs);
  }
  expect(ledger.counts()).toMatchObject({ waiting: 1, lost: 0 });
  pass(ledger, 60_001 + LOST_AFTER_MS);
  expect(ledger.counts()).toMatchObject({ waiting: 0, lost: 1 });
});
