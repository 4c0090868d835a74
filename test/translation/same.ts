/** For each setting that translation knows, a scene whose outcome shows what the setting does. */

import { setTimeout as sleep } from "node:timers/promises";
import type { ConfirmChannel, GetMessage } from "amqplib";
import { until } from "../support/index.ts";

export class Stage {
  constructor(
    readonly channel: ConfirmChannel,
    readonly queue: string,
    /** Where the dead letters of `queue` go. */
    readonly dead: string,
    readonly declare: () => Promise<unknown>,
  ) {}

  /** Whether each was confirmed. */
  async send(...bodies: string[]) {
    const taken = [];
    for (const body of bodies) {
      const error = await new Promise((resolve) =>
        this.channel.sendToQueue(this.queue, Buffer.from(body), { persistent: true }, resolve),
      );
      taken.push(!error);
    }
    return taken;
  }

  next(queue = this.queue) {
    return until(() => this.channel.get(queue)) as Promise<GetMessage>;
  }

  async rest() {
    const bodies = [];
    for (let got; (got = await this.channel.get(this.queue, { noAck: true }));)
      bodies.push(got.content.toString());
    return bodies;
  }

  async death() {
    const { content, fields, properties } = await this.next(this.dead);
    const [{ reason, count }] = properties.headers!["x-death"]!;
    return [content.toString(), fields.routingKey.replace(this.queue, "q"), reason, count];
  }
}

/** `settings` are named as in a policy. Every queue dead-letters to the fanout exchange of its stage. */
export interface Scene {
  settings: Record<string, unknown>;
  play: (stage: Stage) => Promise<unknown>;
  outcome: unknown;
}

const rejected = async (stage: Stage) => {
  await stage.send("a");
  stage.channel.reject(await stage.next(), false);
  return stage.death();
};

const overflowing = async (stage: Stage) => {
  await stage.send("held");
  await stage.next();
  return [await stage.send("aa", "bb", "cc"), await stage.death(), await stage.rest()];
};
const HEAD_DROPPED = [
  [true, true, true],
  ["aa", "q", "maxlen", 1],
  ["bb", "cc"],
];

export const SAME_SCENES: Record<string, Scene> = {
  "dead-letter-exchange": { settings: {}, play: rejected, outcome: ["a", "q", "rejected", 1] },
  "dead-letter-routing-key": {
    settings: { "dead-letter-routing-key": "other" },
    play: rejected,
    outcome: ["a", "other", "rejected", 1],
  },
  "message-ttl": {
    settings: { "message-ttl": 300 },
    async play(stage) {
      const sentAt = performance.now();
      await stage.send("a");
      return [await stage.death(), performance.now() - sentAt >= 290, await stage.rest()];
    },
    outcome: [["a", "q", "expired", 1], true, []],
  },
  "max-length": { settings: { "max-length": 2 }, play: overflowing, outcome: HEAD_DROPPED },
  "max-length-bytes": { settings: { "max-length-bytes": 5 }, play: overflowing, outcome: HEAD_DROPPED },
  overflow: {
    settings: { "max-length": 2, overflow: "drop-head" },
    play: overflowing,
    outcome: HEAD_DROPPED,
  },
  "single-active-consumer": {
    settings: { "single-active-consumer": true },
    async play(stage) {
      const seen: string[] = [];
      for (const consumerTag of ["first", "second"]) {
        await stage.channel.consume(
          stage.queue,
          (message) => {
            seen.push(`${consumerTag} ${message!.content.toString()}`);
            stage.channel.ack(message!);
          },
          { consumerTag },
        );
      }
      await stage.send("a", "b");
      await until(() => seen.length === 2);
      await stage.channel.cancel("first");
      await stage.send("c");
      await until(() => seen.length === 3);
      return seen;
    },
    outcome: ["first a", "first b", "second c"],
  },
};

/** Settings that a quorum queue takes, and then does something else with. `outcome` is the classic queue's. */
export const DIFFERENT: Record<string, Scene> = {
  "overflow: reject-publish": {
    settings: { "max-length": 2, overflow: "reject-publish" },
    play: (stage) => stage.send("a", "b", "c"),
    outcome: [true, true, false],
  },
  expires: {
    settings: { expires: 3000 },
    async play(stage) {
      await stage.send("a");
      for (let turn = 0; turn < 30; turn++) await Promise.all([stage.declare(), sleep(200)]);
      return stage.rest();
    },
    outcome: ["a"],
  },
};
