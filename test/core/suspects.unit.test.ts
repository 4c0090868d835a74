import { expect, test } from "vitest";
import { frameEnd } from "../../src/amqp/frames.ts";
import { encodeMethod, type Method } from "../../src/amqp/methods.ts";
import { encodeTable } from "../../src/amqp/tables.ts";
import { hashText, roomForStamp, Stamper } from "../../src/core/stamps/stamp.ts";
import { encodeMessage, encodeProperties } from "../support/messages.ts";
import { type Actor, Stage } from "./stage.ts";

const ROUTE = { exchange: "", routingKey: "jobs" };

interface Arrival {
  serial?: number;
  /** How often its publish had been sent before. */
  sendings?: number;
  /** How often its quorum queue has counted it. */
  count?: number;
  stamper?: Stamper;
}

function stamped({ serial = 1, sendings = 0, count = 1, stamper = new Stamper("origin") }: Arrival) {
  const headers = encodeTable([["x-delivery-count", { type: "I", value: Buffer.from([0, 0, 0, count]) }]]);
  const method = { name: "basic.publish", ticket: 0, ...ROUTE } as Method;
  const publish = encodeMessage(1, method, encodeProperties({ headers }), Buffer.from("x"), 4096);
  const roomBytes = roomForStamp(publish, 0, 4096);
  const bytes = Buffer.concat([Buffer.alloc(roomBytes), publish]);
  stamper.write(bytes, roomBytes, roomBytes, hashText(0, "/"), { serial, sendings });
  return bytes.subarray(frameEnd(bytes, 0));
}

/** Consumers of one quorum queue on one node, which redelivers to them whatever a test says. */
class Scene {
  readonly stage = new Stage({ a: "up" }, { duplicateBytes: 100_000 });
  private readonly tags = new Map<Actor, number>();

  constructor(args = {}) {
    const queues = [{ vhost: "/", name: "jobs", type: "quorum", arguments: args }];
    this.stage.hub.setTopology(
      { queues, exchanges: [], bindings: [], policies: [], operatorPolicies: [] },
      0,
    );
  }

  consumer(prefetchCount = 10) {
    const { stage } = this;
    const client = stage.connect();
    client.send(1, { name: "basic.qos", prefetchSize: 0, prefetchCount });
    client.send(1, { name: "basic.consume", queue: "jobs", consumerTag: "jobs" });
    let link = stage.link("a");
    const seat = () => link.got.findLast((method) => method.name === "basic.consume")!.consumerTag;
    return {
      client,
      link: () => link,
      seen: () => client.count("basic.deliver"),
      ackAll: () => client.send(1, { name: "basic.ack", deliveryTag: 0, multiple: true }),
      timeOut: () => link.send(1, { name: "basic.cancel", consumerTag: seat(), nowait: true }),
      cut: () => {
        stage.later(() => link.peer.closed("reset"));
        stage.pass(300);
        link = stage.link("a");
      },
      gets: (...arrivals: (Arrival | Buffer)[]) => {
        for (const arrival of arrivals) {
          const deliveryTag = (this.tags.get(link) ?? 0) + 1;
          this.tags.set(link, deliveryTag);
          const method = {
            name: "basic.deliver",
            consumerTag: seat(),
            deliveryTag,
            redelivered: true,
            ...ROUTE,
          };
          const content = Buffer.isBuffer(arrival) ? arrival : stamped(arrival);
          stage.later(() => link.peer.receive(Buffer.concat([encodeMethod(1, method as Method), content])));
        }
      },
    };
  }

  /** One consumer holds a message whose link has been cut, and another is sent it. */
  twins(twin: Arrival = {}, prefetch = 10) {
    const [holder, other] = [this.consumer(), this.consumer(prefetch)];
    holder.gets({});
    holder.cut();
    other.gets(twin);
    return { holder, other };
  }

  /** How many of these a consumer is handed, once it has acked the first arrival and `meanwhile` has happened. */
  afterAck(
    meanwhile: (consumer: ReturnType<Scene["consumer"]>) => void,
    arrivals: (Arrival | Buffer)[],
    first: Arrival | Buffer = {},
  ) {
    const consumer = this.consumer();
    consumer.gets(first);
    consumer.ackAll();
    meanwhile(consumer);
    consumer.gets(...arrivals);
    this.stage.pass(1500);
    return consumer.seen() - 1;
  }
}

const nothing = () => {};
const cut = (consumer: { cut(): void }) => consumer.cut();

test("a redelivery alone is no ground for a drop, nor is another client's lost link", () => {
  expect(new Scene().afterAck(nothing, [{}, {}])).toBe(2);
  const scene = new Scene();
  expect(scene.afterAck(() => scene.consumer().cut(), [{}, {}])).toBe(2);
});

test("a lost link excuses one drop, and losing the link that the drop went to excuses another", () => {
  expect(new Scene().afterAck(cut, [{}, {}, {}])).toBe(2);
  const cutTwice = (consumer) => (consumer.cut(), consumer.gets({}), consumer.cut());
  expect(new Scene().afterAck(cutTwice, [{}, {}, {}])).toBe(2);
  expect(new Scene().afterAck(cutTwice, [{}])).toBe(0);
});

test("each replay excuses one drop", () => {
  expect(new Scene().afterAck(nothing, [{ sendings: 1 }, { sendings: 2 }])).toBe(0);
  expect(new Scene().afterAck(nothing, [{ sendings: 1 }, { sendings: 1 }])).toBe(1);
});

test("a copy that comes just before the news of its failure is dropped", () => {
  const scene = new Scene();
  const [acker, other] = [scene.consumer(), scene.consumer()];
  acker.gets({});
  acker.ackAll();
  other.gets({});
  acker.cut();
  scene.stage.pass(2000);
  expect([other.seen(), scene.stage.hub.stats.suppressed]).toEqual([0, 1]);
});

test("deleting a queue forgets its acks", () => {
  const scene = new Scene();
  const deleting = (consumer) => (consumer.cut(), scene.stage.hub.copies.queueDeleted("/", "jobs"));
  expect(scene.afterAck(deleting, [{}])).toBe(1);
});

test("a proxy that cannot list shovels drops only the copies of its own replays", () => {
  const handed = (meanwhile: typeof cut, sendings: number, isOwn: boolean) => {
    const scene = new Scene();
    const { copies } = scene.stage.hub;
    copies.scopeIn = () => "own replays";
    const stamper = isOwn ? copies.stamper : undefined;
    return scene.afterAck(meanwhile, [{ sendings, stamper }], { stamper });
  };
  expect([handed(nothing, 1, true), handed(nothing, 1, false), handed(cut, 0, true)]).toEqual([0, 1, 1]);
});

test("the stamps of 0.2.0 are removed, and its replay is known for one", () => {
  const content = (clusterId?: string) => {
    const method = { name: "basic.publish", ticket: 0, ...ROUTE } as Method;
    const bytes = encodeMessage(1, method, encodeProperties({ clusterId }), Buffer.from("x"), 4096);
    return bytes.subarray(frameEnd(bytes, 0));
  };
  const scene = new Scene();
  const consumer = scene.consumer();
  const received: Buffer[] = [];
  const { wire } = [...scene.stage.hub.clients][0];
  const write = wire["transport"].write.bind(undefined);
  wire["transport"].write = (bytes: Buffer) => (received.push(Buffer.from(bytes)), write(bytes));
  consumer.gets(content("~W05Te\\6;7400000001PY>N"));
  consumer.ackAll();
  consumer.gets(content("~W15Te\\6;7400000001PY>N"));
  expect([consumer.seen(), scene.stage.hub.stats.suppressed]).toEqual([1, 1]);
  expect(received[0].subarray(frameEnd(received[0], 0))).toEqual(content());
});

test("a twin waits for its holder's ack for as long as its consumer has credit to spare", () => {
  const scene = new Scene();
  const { holder, other } = scene.twins();
  scene.stage.pass(15_000);
  holder.ackAll();
  scene.stage.pass(1000);
  expect([other.seen(), scene.stage.hub.stats.suppressed]).toEqual([0, 1]);
});

test("twins that take the last of a consumer's prefetch wait 5 s in all", () => {
  const scene = new Scene();
  const [holder, other] = [scene.consumer(), scene.consumer(1)];
  holder.gets({ serial: 1 }, { serial: 2 });
  holder.cut();
  other.gets({ serial: 1 });
  scene.stage.pass(4500);
  expect(other.seen()).toBe(0);
  scene.stage.pass(1000);
  other.ackAll();
  other.gets({ serial: 2 });
  expect(other.seen()).toBe(2);
});

test.each([
  [{}, 2, 0],
  [{}, 3, 1],
  [{ "x-delivery-limit": 2 }, 1, 1],
])("a twin never waits near its delivery limit: with %j and a count of %i, %i come", (args, count, seen) => {
  expect(new Scene(args).twins({ count }).other.seen()).toBe(seen);
});

test("a publish that brings its own x-death gets no stamp", () => {
  const headers = encodeTable([["x-death", { type: "A", value: Buffer.alloc(0) }]]);
  const method = { name: "basic.publish", ticket: 0, ...ROUTE } as Method;
  const publish = encodeMessage(1, method, encodeProperties({ headers }), Buffer.from("x"), 4096);
  expect(roomForStamp(publish, 0, 4096)).toBe(0);
});

test("when RabbitMQ 4.3 times a hung consumer out, the healthy one gets its messages at once", () => {
  const scene = new Scene();
  const [hung, healthy] = [scene.consumer(5), scene.consumer(5)];
  const five = [1, 2, 3, 4, 5].map((serial) => ({ serial }));
  hung.gets(...five);
  hung.timeOut();
  healthy.gets(...five);
  expect(healthy.seen()).toBe(5);
  expect([hung, healthy].map(({ client }) => client.count("basic.cancel"))).toEqual([1, 0]);
});

test("a timeout over a twin that was held back costs its consumer nothing", () => {
  const scene = new Scene();
  const { other } = scene.twins();
  other.timeOut();
  scene.stage.pass(2000);
  expect([other.link().count("basic.nack"), other.link().count("basic.consume")]).toEqual([1, 2]);
  other.gets({ serial: 2 });
  expect([other.seen(), other.client.count("basic.cancel")]).toEqual([1, 0]);
});
