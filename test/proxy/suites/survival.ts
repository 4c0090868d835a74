import { beforeAll, describe, expect, onTestFinished, test } from "vitest";
import type { Rabbit } from "../../support/index.ts";
import type { RawChannel } from "../../support/raw-client.ts";
import { allUp, declare, home, open, restoreNodes, setMemoryAlarm, warren } from "../fleet.ts";
import { FEATURES, type Phase, scatter } from "./features.ts";

describe("features survive the home's death and return", () => {
  const started = new Map<string, { channel: RawChannel; check: (phase: Phase) => Promise<unknown> }>();
  let victim: Rabbit;
  let blockable: RawChannel;

  const transitions = {
    async before() {
      await allUp();
      victim = await home();
      blockable = await open();
    },
    async down() {
      await allUp();
      await victim.kill();
      await warren.untilState(victim.name, "down");
    },
    back: restoreNodes,
  };

  describe.each(["before", "down", "back"] as const)("%s", (phase) => {
    beforeAll(transitions[phase]);

    test.each(Object.keys(FEATURES))("%s", async (name) => {
      if (!started.has(name)) {
        const channel = await (await open()).client.channel();
        started.set(name, { channel, check: await FEATURES[name](channel) });
      }
      const { channel, check } = started.get(name)!;
      await check(phase);
      expect([...channel.inbox, ...channel.client.control.inbox]).toEqual([]);
    });
  });

  test("connection.blocked: from the node that returned, and lifted by that node's death", async () => {
    onTestFinished(restoreNodes);
    const queue = await declare(blockable, "plain");
    const { control } = blockable.client;
    await setMemoryAlarm(victim, true);
    scatter(blockable, queue);
    await control.next("connection.blocked").finally(() => victim.kill());
    await control.next("connection.unblocked");
    await blockable.confirmed();
    await restoreNodes();
    scatter(blockable, queue);
    await blockable.confirmed();
    expect(control.inbox).toEqual([]);
  });
});
