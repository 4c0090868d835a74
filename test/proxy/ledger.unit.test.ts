import { expect, test } from "vitest";
import { Ledger } from "./ledger.ts";

const KILL = { fromMs: 100, toMs: 110 };
const [BEFORE, DURING, AFTER] = [
  [10, 20],
  [90, 150],
  [120, 160],
];

test.each([
  [BEFORE, [], { lost: 1 }],
  [BEFORE, [false, true], { forgottenAcks: 1 }],
  [BEFORE, [false, false], { unexplained: 1 }],
  [BEFORE, [false, true, true], { forgottenAcks: 1, unexplained: 1 }],
  [DURING, [false], { unconfirmedAtKill: 1 }],
  [DURING, [false, true], { unconfirmedAtKill: 1, replayedPublishes: 1 }],
  [DURING, [false, false, true], { unconfirmedAtKill: 1, replayedPublishes: 1, forgottenAcks: 1 }],
  [DURING, [false, false, false], { unconfirmedAtKill: 1, replayedPublishes: 1, unexplained: 1 }],
  [AFTER, [false, false], { unexplained: 1 }],
])(
  "a message sent and confirmed at %j, delivered with the flags %j, counts as %j",
  (times, flags, counts) => {
    const ledger = new Ledger();
    ledger.sentAtMs.push(0, times[0]);
    ledger.confirm(0, 5);
    ledger.deliver("0", false);
    ledger.confirm(1, times[1]);
    for (const redelivered of flags) ledger.deliver("1", redelivered);
    const none = { lost: 0, unconfirmedAtKill: 0, replayedPublishes: 0, forgottenAcks: 0, unexplained: 0 };
    expect(ledger.summary(KILL)).toMatchObject({ ...none, ...counts, longestGapMs: times[1] - 5 });
  },
);
