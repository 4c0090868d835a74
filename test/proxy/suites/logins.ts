import { setTimeout as sleep } from "node:timers/promises";
import { describe, expect, test } from "vitest";
import { until } from "../../support/index.ts";
import {
  addUser,
  addVhost,
  connect,
  connectionsAccepted,
  declare,
  depths,
  fill,
  followers,
  home,
  inspect,
  linksOf,
  onEveryNode,
  open,
  range,
  roundTrip,
  sum,
} from "../fleet.ts";

/** Connects and closes until told to stop, which keeps a link ready for reuse. Resolves to each attempt. */
function churn(login: object) {
  const attempts: { startedMs: number; refusal?: number }[] = [];
  let stopped = false;
  const running = (async () => {
    while (!stopped) {
      const startedMs = performance.now();
      const refusal = await connect(login).then(
        (client) => client.close().catch(() => undefined),
        (error) => error.replyCode ?? error,
      );
      attempts.push({ startedMs, refusal });
      await sleep(10);
    }
  })();
  const stop = () => {
    stopped = true;
    return running;
  };
  return { attempts, stop };
}

describe("short-lived clients", () => {
  test("share links, and none inherits anything from the one before", async () => {
    const user = await addUser();
    const setup = await open();
    const queue = await declare(setup, "plain");
    await fill(setup, queue, 3);
    const before = await connectionsAccepted(await home());

    for (const turn of range(40)) {
      const client = await connect(user);
      const channel = await client.confirmChannel(1);
      await expect(channel.call("queue.purge")).rejects.toThrow(/404.*no previously declared queue/);

      const next = await client.confirmChannel(1);
      await until(async () => (await inspect(next, queue)).messageCount === 3);
      expect(await inspect(next, queue)).toMatchObject({ consumerCount: 0 });
      await next.call("basic.consume", { queue, consumerTag: "mine" });
      await next.delivered(3);
      await fill(next, "nowhere", 1);
      expect(next.deliveries.map(({ deliveryTag }) => deliveryTag)).toEqual([1, 2, 3]);
      expect([...next.acked, ...next.returns, ...next.inbox]).toEqual([1]);

      // It leaves with limits, a consumer, unacked messages, and a return and a confirm on their way.
      await next.call("basic.qos", { prefetchCount: 1, global: turn % 4 < 2 });
      next.publish("nowhere", "returned", { mandatory: true });
      if (turn % 2 === 0) await client.close();
      else client.socket.end();
      await client.closed();
    }
    expect((await connectionsAccepted(await home())) - before).toBeLessThan(40);
  });

  test("do not inherit an exclusive queue", async () => {
    const user = await addUser();
    for (const _ of range(5)) {
      const first = await open(user);
      const queue = await declare(first, "plain", { exclusive: true });
      await first.client.close();
      const second = await open(user);
      await expect(inspect(second, queue)).rejects.toThrow(/404/);
      await second.client.close();
    }
  });

  test("get no link that another password, vhost or user opened", async () => {
    const [user, reader] = [await addUser(), await addUser()];
    await onEveryNode("PUT", `/permissions/%2F/${reader.username}`, { configure: "", write: "", read: ".*" });
    const vhost = await addVhost("closed");
    const { attempts, stop } = churn(user);
    await until(() => attempts.length > 2);
    for (const _ of range(5)) {
      await expect(connect({ ...user, password: "guess" })).rejects.toThrow(/403/);
      await expect(connect({ ...user, vhost })).rejects.toThrow(/530/);
      await expect(declare(await open(reader), "plain")).rejects.toThrow(/403/);
    }
    await stop();
    expect(attempts.filter(({ refusal }) => refusal)).toEqual([]);
  });

  test("keep a publish that is followed at once by EOF", async () => {
    const queue = await declare(await open(), "spread");
    for (const _ of range(30)) {
      const channel = await (await connect()).channel();
      channel.client.socket.end(channel.frames(queue, "last words"));
    }
    await expect.poll(async () => sum(await depths(queue))).toBe(30);
  });

  test.each([
    ["a changed password", "PUT", { password: "second", tags: "" }],
    ["a deleted user", "DELETE", undefined],
  ])("are refused within a second of %s", async (_, method, body) => {
    const user = await addUser();
    const { attempts, stop } = churn(user);
    await until(() => attempts.length > 2);
    expect(attempts[0].refusal).toBeUndefined();
    await (await home()).api(method, `/users/${user.username}`, body);
    const dueMs = performance.now() + 1000;
    const late = () => attempts.filter(({ startedMs }) => startedMs >= dueMs);
    await until(() => late().length >= 10).finally(stop);
    expect(new Set(late().map(({ refusal }) => refusal))).toEqual(new Set([403]));
  });
});

describe("a close by a broker", () => {
  test.each(["the home", "another node"])("an operator's, on %s, reaches the client", async (where) => {
    const user = await addUser();
    const [client, bystander] = [await connect(user), await connect()];
    const node = where === "the home" ? await home() : (await followers())[0];
    await until(async () => (await linksOf(node, user.username)).length > 0);
    await node.api("DELETE", `/connections/username/${user.username}`);
    expect(await client.closed()).toMatchObject({
      replyCode: 320,
      replyText: "CONNECTION_FORCED - Closed via management plugin",
    });
    await roundTrip(bystander);
  });

  test("over a deleted user reaches the client", async () => {
    const user = await addUser();
    const client = await connect(user);
    const node = await home();
    await until(async () => (await linksOf(node, user.username)).length > 0);
    await node.api("DELETE", `/users/${user.username}`);
    expect(await client.closed()).toMatchObject({
      replyCode: 320,
      replyText: `CONNECTION_FORCED - user '${user.username}' is deleted`,
    });
  });
});
