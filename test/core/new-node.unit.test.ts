/** Nodes that refuse what the home accepts, and what only RabbitMQ 4.3 does. */

import { describe, expect, test } from "vitest";
import { decodeTable, encodeTable, stringField } from "../../src/amqp/tables.ts";
import type { PolicyDefinition } from "../../src/core/fleet-view.ts";
import { UNKNOWN } from "../../src/translation/dialect.ts";
import { type Actor, type Sketch, Stage } from "./stage.ts";

const CONSUME: Sketch = { name: "basic.consume", queue: "q", consumerTag: "c" };
const denial = (feature: string): Sketch => ({
  name: "connection.close",
  replyCode: 541,
  replyText: `INTERNAL_ERROR - Feature \`${feature}\` is deprecated.\nBy default, this feature is not permitted anymore.`,
});
const closes = (client: Actor) => client.got.filter(({ name }) => /\.close$|basic\.cancel$/.test(name));

/** Lets time pass while every link hears its node's heartbeats. */
function live(stage: Stage, seconds: number) {
  const heartbeat = Buffer.from([8, 0, 0, 0, 0, 0, 0, 0xce]);
  for (let second = 0; second < seconds; second++) {
    for (const node of new Set(stage.links.map((link) => link.node!)))
      stage.later(() => stage.link(node).peer.receive(heartbeat));
    stage.pass(1000);
  }
}

function setVersion(stage: Stage, node: string, version: string, denied: string[] = []) {
  stage.hub.setDialect(node, { ...UNKNOWN, broker: { ...UNKNOWN.broker, version, denied } });
}

describe.each([
  ["closes the connection over a consumer", "basic.consume", "connection.close", 540],
  ["refuses a consumer", "basic.consume", "channel.close", 406],
  ["refuses an exclusive queue", "queue.declare", "channel.close", 406],
  ["refuses the vhost", "connection.open", "connection.close", 530],
  ["refuses the login", "connection.start-ok", "connection.close", 403],
] as const)("a node that %s", (_, trigger, close, replyCode) => {
  test("closes no client before it has joined, and can join once it relents", () => {
    const stage = new Stage({ a: "up" });
    const client = stage.connect();
    client.send(1, { name: "queue.declare", queue: "mine", exclusive: true });
    client.send(1, CONSUME);
    live(stage, 60);
    let isRefusing = true;
    stage.intercept = function (this: Actor, method, channel) {
      if (!isRefusing || method.name !== trigger || ("passive" in method && method.passive)) return false;
      const [classId, methodId] = trigger === "basic.consume" ? [60, 20] : [50, 10];
      this.send(close === "channel.close" ? channel : 0, {
        name: close,
        replyCode,
        replyText: "its reason",
        classId,
        methodId,
      });
      return true;
    };
    const nodes = [
      { name: "a", id: "a", mode: "up", generation: 0 },
      { name: "b", id: "b", mode: "joining", generation: 0, isNew: true },
    ] as const;
    stage.later(() => stage.hub.setFleet({ home: "a", reason: "", nodes }));
    live(stage, 3);
    for (let seconds = 0; seconds < 70; seconds++) {
      live(stage, 1);
      expect(stage.hub.refusalBy("b")).toContain("its reason");
    }
    client.send(1, { name: "exchange.declare", exchange: "x", type: "direct" });
    expect(client.count("exchange.declare-ok")).toBe(1);

    isRefusing = false;
    live(stage, 60);
    expect([stage.hub.refusalBy("b"), stage.hub.isAttached("b")]).toEqual([undefined, true]);
    expect(closes(client)).toEqual([]);
  });
});

describe("RabbitMQ 4.3, with no management API to ask", () => {
  test.each(["a", "b"])(
    "closes a link of node %s over each denied feature, and the client's declare succeeds",
    (strict) => {
      const stage = new Stage({ a: "up", b: "up" });
      stage.intercept = function (this: Actor, method) {
        if (this.node !== strict || method.name !== "queue.declare") return false;
        if (!method.durable) this.send(0, denial("transient_nonexcl_queues"));
        else if (decodeTable(method.arguments).has("x-queue-master-locator"))
          this.send(0, denial("queue_master_locator"));
        else return false;
        return true;
      };
      const client = stage.connect();
      const locator = encodeTable([["x-queue-master-locator", stringField("client-local")]]);
      client.send(1, { name: "queue.declare", queue: "q", arguments: locator });
      stage.pass(2000);
      expect([client.count("queue.declare-ok"), closes(client)]).toEqual([1, []]);
      const declares = (node: string) => stage.link(node).got.filter(({ name }) => name === "queue.declare");
      expect(declares(strict)).toMatchObject([{ durable: true }]);
      expect(declares(strict === "a" ? "b" : "a")).toMatchObject([{ durable: false, arguments: locator }]);
    },
  );

  test("would make a global prefetch per consumer, so Warren keeps it and can raise it", () => {
    const stage = new Stage({ a: "up" });
    const client = stage.connect();
    const link = stage.link("a");
    stage.hub.nodes[0].habits.greeted(encodeTable([["version", stringField("4.3.5")]]));
    // Like 4.3, the node gives each new consumer as many messages as the last basic.qos said, global or not.
    let [prefetch, deliveryTag] = [0, 0];
    link.intercept = (method, channel) => {
      if (method.name === "basic.qos") prefetch = method.prefetchCount;
      if (method.name !== "basic.consume") return false;
      const { consumerTag } = method;
      link.send(channel, { name: "basic.consume-ok", consumerTag });
      for (let count = 0; count < prefetch; count++)
        link.send(channel, { name: "basic.deliver", consumerTag, deliveryTag: ++deliveryTag }, 1);
      return true;
    };
    const qos = (prefetchCount: number) => {
      client.send(1, { name: "basic.qos", prefetchSize: 0, prefetchCount, global: true });
      live(stage, 3);
    };
    qos(2);
    for (const queue of ["q", "r"]) {
      client.send(1, { name: "queue.declare", queue, durable: true });
      client.send(1, { ...CONSUME, queue, consumerTag: queue });
    }
    live(stage, 3);
    expect(client.count("basic.deliver")).toBe(2);
    qos(7);
    expect(client.count("basic.deliver")).toBe(7);
  });

  test("closes the client, with its own reason, if no form is permitted", () => {
    const stage = new Stage({ a: "up" });
    stage.intercept = function (this: Actor, method) {
      if (method.name === "queue.declare") this.send(0, denial("transient_nonexcl_queues"));
      return method.name === "queue.declare";
    };
    const client = stage.connect();
    client.send(1, { name: "queue.declare", queue: "q" });
    stage.pass(2000);
    expect(closes(client)).toMatchObject([{ replyCode: 541 }]);
  });
});

describe("spreading", () => {
  function catalogOf(type: string, policies: Partial<PolicyDefinition>[] = []) {
    const stage = new Stage({ a: "up", b: "up" });
    const complete = policies.map((policy) => ({
      vhost: "/",
      pattern: "",
      priority: 0,
      definition: {},
      "apply-to": "all",
      ...policy,
    }));
    const queues = [{ vhost: "/", name: "q", type, arguments: {} }];
    stage.hub.setTopology(
      { queues, exchanges: [], bindings: [], policies: complete, operatorPolicies: [] },
      0,
    );
    return {
      stage,
      canSpread: (hasPriority = false) => stage.hub.catalog.canSpread("/", "", "q", hasPriority),
    };
  }
  const limit = (target: string) => ({ "apply-to": target, definition: { "max-length": 1 } });

  test("heeds only the policies for a queue's own type", () => {
    expect(
      catalogOf("classic", [
        limit("classic_queues"),
        { "apply-to": "quorum_queues", priority: 9 },
      ]).canSpread(),
    ).toBe(false);
    expect(
      catalogOf("quorum", [limit("quorum_queues"), { "apply-to": "streams", priority: 9 }]).canSpread(),
    ).toBe(false);
    expect(catalogOf("quorum", [limit("classic_queues")]).canSpread()).toBe(true);
  });

  test("keeps together the publishes that have a priority, for a quorum queue on RabbitMQ 4", () => {
    const { stage, canSpread } = catalogOf("quorum");
    setVersion(stage, "a", "3.13.7");
    expect(canSpread(true)).toBe(true);
    setVersion(stage, "b", "4.2.5");
    expect([canSpread(true), canSpread(false)]).toEqual([false, true]);
  });
});
