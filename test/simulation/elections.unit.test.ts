/** The real elections of three proxies, with consumers that come and go and messages that overtake each other. */

import { expect, test } from "vitest";
import { EMPTY } from "../../src/amqp/methods.ts";
import { encodeTable } from "../../src/amqp/tables.ts";
import { Elections } from "../../src/core/consume/elections.ts";
import { Random } from "../support/random.ts";

const URGENT = encodeTable([["x-priority", { type: "B", value: Buffer.of(5) }]]);

function run(seed: number) {
  const random = new Random(seed);
  const hub = { nowMs: 0, priorityPreempts: random.chance(0.3) };
  const inFlight: (() => void)[] = [];
  const proxies = ["p", "q", "r"].map(() => new Elections(hub));
  let apart = random.chance(0.2);
  const wereApart = apart;
  proxies.forEach((elections, self) => {
    const others = () => (apart ? [] : [0, 1, 2].filter((each) => each !== self));
    elections.electorate = {
      self: String(self),
      epochMs: random.below(200),
      present: () => others().map(String),
      ask(statement, done) {
        const [asked, answers] = [others(), []];
        for (const other of asked) {
          inFlight.push(() => {
            const answer = proxies[other].answer(statement);
            inFlight.push(() => answers.push(answer) === asked.length && done(answers));
          });
        }
      },
    };
  });

  const consumers: any[] = [];
  const serving = () => consumers.filter(({ role }) => role === "serving");
  const deliver = () => inFlight.splice(random.below(inFlight.length), 1)[0]?.();
  const tick = () => {
    hub.nowMs += 100;
    for (const elections of proxies) elections.tick();
  };
  const join = () => {
    const channel = { client: { vhost: "/" }, consumers: { changed() {} } };
    const method = { arguments: random.chance(0.2) ? URGENT : EMPTY };
    const consumer: any = {
      channel,
      method,
      queue: "q",
      state: "active",
      isCounted: true,
      hasDelivered: false,
    };
    Object.assign(consumer, {
      startedAtMs: hub.nowMs,
      seats: [],
      unacked: 0,
      parked: [],
      at: random.pick(proxies),
    });
    consumers.push(consumer);
    consumer.at.enter(consumer);
    consumer.at.settle(consumer);
  };
  const leave = () => {
    const [consumer] = consumers.splice(random.below(consumers.length), 1);
    consumer?.at.leave(consumer);
  };

  for (let step = 0; step < 150; step++) {
    const [before] = serving();
    if (before) before.hasDelivered ||= random.chance(0.1);
    random.weighted([
      [10, deliver],
      [3, tick],
      [2, join],
      [1.7, leave],
    ])();
    if (wereApart) continue;
    if (serving().length > 1) throw new Error(`seed ${seed}: two are active`);
    if (!hub.priorityPreempts && consumers.includes(before) && before.role !== "serving")
      throw new Error(`seed ${seed}: a healthy one was replaced`);
  }
  apart = false;
  for (let round = 0; round < 50; round++) {
    while (inFlight.length > 0) deliver();
    tick();
  }
  expect(serving().length, `seed ${seed}`).toBe(Math.min(1, consumers.length));
  if (hub.priorityPreempts && consumers.some(({ method }) => method.arguments === URGENT))
    expect(serving()[0].method.arguments, `seed ${seed}`).toBe(URGENT);
}

test("one consumer is active at a time, stays so, and is one again after the proxies were apart", () => {
  for (let seed = 0; seed < Number(process.env.SEEDS ?? 300); seed++) run(seed);
});
