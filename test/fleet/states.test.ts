import { readFileSync } from "node:fs";
import { request } from "undici";
import { afterEach, beforeAll, describe, expect, test, vi } from "vitest";
import { startService } from "../../src/cli/service.ts";
import { parseConfig } from "../../src/config/config.ts";
import { createManagementListener } from "../../src/admin/management/listener.ts";
import { ManagementError } from "../../src/fleet/rabbit/management.ts";
import { Sync } from "../../src/fleet/sync/sync.ts";
import { listen } from "../../src/support/listen.ts";
import { createLog } from "../../src/support/log.ts";
import { ADMIN, nodeEntry, type Rabbit, reservePort, startNodes, until } from "../support/index.ts";
import {
  addUser,
  afterTest,
  definitions,
  endTest,
  fill,
  names,
  nodeConfigs,
  open,
  recordOn,
  reset,
  startFleet,
  startPair,
} from "./harness.ts";
import { Relay } from "./relay.ts";

let a: Rabbit, b: Rabbit, c: Rabbit;

beforeAll(async () => {
  [a, b, c] = await startNodes(3);
});

afterEach(async () => {
  await endTest();
  await Promise.all([a, b, c].map(reset));
});

describe("starting", () => {
  test("nodes with different contents wait for promote, and the other keeps its own", async () => {
    await (await open(a.url)).channel.assertQueue("one");
    await (await open(b.url)).channel.assertQueue("two");
    const fleet = await startFleet([a, b]);
    await fleet.when(() => /different contents.*warren promote/.test(fleet.reason()));
    await fleet.promote("b");
    await fleet.when(() => fleet.home() === "b");
    await fleet.says("a", /warren adopt a/);
    expect(await names(a, "/queues")).toEqual(["one"]);
  });

  test("a node whose API answers late at the first start is not passed over", async () => {
    await (await open(a.url)).channel.assertQueue("one");
    await (await open(b.url)).channel.assertQueue("two");
    const toA = await Relay.to(a);
    toA.api.refuse();
    const fleet = await startFleet([toA.entry, b]);
    await fleet.when(() => /node a cannot be read yet/.test(fleet.reason()));
    toA.api.heal();
    await fleet.when(() => /different contents.*warren promote/.test(fleet.reason()));
  });

  test("two proxies that found the fleet at once, in different orders, end with one fleet and one home", async () => {
    const fleets = await Promise.all([startFleet([a, b, c]), startFleet([c, b, a])]);
    await fleets[1].when(async () => {
      const records = await Promise.all([a, b, c].map(recordOn));
      const agreed = new Set(records.map(({ fleet, home }) => fleet + home.node)).size === 1;
      return (
        agreed &&
        fleets[0].home() === fleets[1].home() &&
        fleets.every((fleet) => fleet.nodes().every(({ state }) => state === "up"))
      );
    });
    const ids = fleets.map(({ views }) =>
      Object.fromEntries(views.at(-1)!.nodes.map(({ name, id }) => [name, id])),
    );
    expect(ids[0]).toEqual(ids[1]);
  });

  test("a proxy whose nodes were all wiped joins the fleet that another has founded on them", async () => {
    const running = await startFleet([a, b]);
    await running.allUp();
    const { fleet: lost } = await recordOn(a);
    await Promise.all([a.wipe(), b.wipe()]);
    await Promise.all([a.start(), b.start()]);
    await running.when(() => /node a is new.*node b is new.*warren promote/.test(running.reason()));
    const started = await startFleet([b, a]);
    await Promise.all([started.allUp(), running.allUp()]);
    const { fleet } = await recordOn(a);
    expect(fleet).not.toBe(lost);
    expect([running, started].map(({ views }) => views.at(-1))).toMatchObject(
      Array(2).fill({ id: fleet, home: "b" }),
    );
  });

  test.each(["first", "last"])(
    "growing by a reload keeps the old node, listed %s, as the home and keeps its id",
    async (place) => {
      const fleet = await startFleet([b]);
      await fleet.allUp();
      expect(await recordOn(b)).toBeUndefined();
      const serving = fleet.views.length - 1;
      await fleet.reload(place === "first" ? [b, a] : [a, b]);
      await fleet.allUp();
      const seen = fleet.views
        .slice(serving)
        .map(({ home, nodes }) => JSON.stringify([home, nodes.find(({ name }) => name === "b")]));
      expect(new Set(seen)).toEqual(new Set([seen[0]]));
      expect(fleet.home()).toBe("b");
    },
  );

  test("a record that 0.1.0 wrote opens whole, and keeps its format", async () => {
    const written = JSON.parse(readFileSync(new URL("fixtures/record-0.1.0.json", import.meta.url), "utf8"));
    const values = [a, b, c].map(({ name }, index) => ({
      ...written,
      node: written.nodes[index].id,
      brokers: [`${name}@localhost`],
    }));
    for (const [index, node] of [a, b, c].entries())
      await node.api("PUT", "/global-parameters/warren", { value: values[index] });
    const fleet = await startFleet([a, b, c]);
    await fleet.allUp();
    expect(fleet.home()).toBe("b");
    expect(fleet.views.at(-1)!.nodes.map(({ id }) => id)).toEqual(written.nodes.map(({ tag }) => tag));
    // A loaded machine may have made a node stale for a moment.
    const withoutCounts = (record: object) =>
      JSON.parse(JSON.stringify(record).replaceAll(/"count":\d+/g, '"count":0'));
    await expect.poll(async () => withoutCounts(await recordOn(a))).toEqual(withoutCounts(values[0]));
  });

  test("a node that fails while promote waits for it to catch up is not made the home", async () => {
    const { fleet, toB } = await startPair(a, b);
    toB.refuse();
    await fleet.state("b", "down");
    const edit = await fleet.edit({ method: "PUT", segments: ["exchanges", "/", "missed"] });
    await edit.management.call("PUT", "/exchanges/%2F/missed", { body: { type: "direct", durable: true } });
    await edit.finish(true);
    // It cannot replay while another holds the lock.
    const lock = await open(b.url);
    await lock.channel.assertQueue("warren.lock", { exclusive: true });
    toB.heal();
    await fleet.says("b", /another proxy is working on it/);
    let reads = 0;
    toB.api.onSent = (chunk) => (reads += Number(chunk.includes("GET /api/global-parameters/warren ")));
    const promoted = fleet.promote("b").catch((error) => error.message);
    await until(() => reads > 5);
    toB.refuse();
    expect(await promoted).toMatch(/stopped answering/);
    expect(fleet.home()).toBe("a");
    await lock.connection.close();
    toB.heal();
    await fleet.allUp();
    for (const node of [a, b]) expect(await names(node, "/exchanges")).toContain("missed");
  });

  test("a fleet that has shrunk to one node does not grow while that is down", async () => {
    const { fleet, toA, toB } = await startPair(a, b);
    await fleet.reload([toA.entry]);
    toA.refuse();
    await fleet.state("a", "down");
    await expect(fleet.reload([toA.entry, toB.entry])).rejects.toThrow(/add them once it is up/);
  });

  test("a node that was removed by a reload does not start the fleet by itself", async () => {
    const { fleet, toA, toB } = await startPair(a, b);
    await fleet.reload([toA.entry]);
    await fleet.stop();
    toA.refuse();
    const again = await startFleet([toA.entry, toB.entry]);
    await again.when(() => /every node that answers is stale/.test(again.reason()));
    expect(again.home()).toBeUndefined();
  });

  test("a stale node alone does not serve until it is promoted", async () => {
    const { fleet, toA, toB } = await startPair(a, b);
    toB.refuse();
    await fleet.state("b", "down");
    toA.refuse();
    await fleet.state("a", "down");
    toB.heal();
    await fleet.when(() => /node b is stale.*warren promote/.test(fleet.reason()));
    expect(fleet.ready()).toBe(false);
    await fleet.promote("b");
    await fleet.when(() => fleet.home() === "b");
  });

  test("a node that could not be compared while the home served does not take over", async () => {
    const { fleet: before, toA, toB } = await startPair(a, b);
    await before.stop();
    const broken = vi.spyOn(Sync.prototype, "converge").mockRejectedValue(new ManagementError("no list"));
    afterTest(() => broken.mockRestore());
    const fleet = await startFleet([toA.entry, toB.entry]);
    await fleet.says("b", /no list/);
    await until(async () => (await recordOn(b)).nodes.some((node) => node.stale.set));
    await fleet.when(() => fleet.home() === "a");
    toA.refuse();
    await fleet.when(() => /node b is stale/.test(fleet.reason()));
    broken.mockRestore();
    toA.heal();
    await fleet.allUp();
    expect(fleet.views.map(({ home }) => home)).not.toContain("b");
  });

  test("after two histories meet, nothing is removed until an operator chooses", async () => {
    await addUser(a, "fired", "secret");
    const { fleet, toA, toB } = await startPair(a, b);
    toB.refuse();
    await (await open(a.url)).channel.assertQueue("declared-meanwhile");
    await a.api("DELETE", "/users/fired");
    await until(async () => (await recordOn(a)).nodes.some((node) => node.stale.set));
    await fleet.stop();
    const before = await definitions(a);

    toA.refuse();
    toB.heal();
    const next = await startFleet([toA.entry, toB.entry]);
    await next.when(() => next.home() === "b");
    toA.heal();
    await next.says("a", /served apart.*warren promote/);
    expect(await definitions(a)).toEqual(before);

    await next.promote("a");
    await next.allUp();
    expect(next.home()).toBe("a");
    expect(await definitions(b)).toEqual(before);
  });

  /** Stops a, b and c in turn, declaring a queue on each new home. A new proxy then meets them in `order`. */
  async function restartAll(order: string) {
    const relays = { a: await Relay.to(a), b: await Relay.to(b), c: await Relay.to(c) };
    const entries = Object.values(relays).map(({ entry }) => entry);
    const before = await startFleet(entries);
    await before.allUp();
    for (const node of [a, b, c]) {
      await before.when(() => before.home() === node.name);
      await node.api("PUT", `/queues/%2F/made-on-${node.name}`, { durable: true });
      await before.synced();
      relays[node.name].refuse();
    }
    await before.stop();
    for (const name of order.slice(0, 2)) relays[name].heal();
    const fleet = await startFleet(entries);
    await fleet.when(() => fleet.ready());
    return { fleet, last: relays[order[2]] };
  }

  // The first two return together, so these are all the orders.
  test.each(["abc", "acb", "bca"])(
    "a whole fleet that returns in the order %s has every definition",
    async (order) => {
      const { fleet, last } = await restartAll(order);
      last.heal();
      await fleet.allUp();
      for (const node of [a, b, c])
        expect(await names(node, "/queues")).toEqual(["made-on-a", "made-on-b", "made-on-c"]);
    },
  );

  test("a node that returns last with a later epoch does not take the home from clients that have declared since", async () => {
    const { fleet, last } = await restartAll("abc");
    await b.api("PUT", "/queues/%2F/made-since", { durable: true });
    last.heal();
    await fleet.says("c", /served apart.*made-on-c.*warren promote/);
    expect(new Set(fleet.views.flatMap(({ home }) => home ?? []))).toEqual(new Set(["b"]));
    await fleet.promote("c");
    await fleet.allUp();
    for (const node of [a, b, c]) expect(await names(node, "/queues")).toHaveLength(4);
  });

  test("says what to enable or grant", async () => {
    await (await open(a.url)).channel.assertQueue("ours");
    await addUser(c, "plain", "hunter2");
    const plain = {
      ...nodeEntry(c),
      url: c.url.replace(`${ADMIN.username}:${ADMIN.password}`, "plain:hunter2"),
    };
    const first = await startFleet([
      a,
      { ...nodeEntry(b), management: `http://127.0.0.1:${await reservePort()}` },
      plain,
    ]);
    await first.says("b", /rabbitmq-plugins enable rabbitmq_management/);
    await first.says("c", /rabbitmqctl set_user_tags plain administrator/);
    await c.api("PUT", "/users/plain", { password: "hunter2", tags: "monitoring" });
    const second = await startFleet([
      a,
      { ...nodeEntry(b), url: b.url.replace(ADMIN.password, "hunter2") },
      plain,
    ]);
    await second.says("b", /refused the login of user "warren"/);
    await second.says("c", /rabbitmqctl set_user_tags plain administrator/);
    const shown = JSON.stringify([first, second].map((fleet) => [fleet.nodes(), fleet.events()]));
    expect(shown).not.toMatch(/hunter2|warren-secret/);
  });
});

describe("node states", () => {
  test("a lone broken probe socket changes nothing", async () => {
    const { fleet, toA } = await startPair(a, b);
    const probePort = async () =>
      (await a.ctl("list_connections", "peer_port", "client_properties")).match(
        /^\d+(?=.*warren probe)/m,
      )?.[0];
    const [views, before] = [fleet.views.length, await probePort()];
    toA.breakSockets();
    await until(async () => ![before, undefined].includes(await probePort()));
    expect(fleet.views.slice(views)).toEqual([]);
  });

  test("a node whose address falls silent moves to its other one, and is never down", async () => {
    const relays = [await Relay.to(a), await Relay.to(a)];
    const entry = {
      name: "a",
      url: relays.map(({ entry }) => entry.url),
      management: relays.map(({ entry }) => entry.management),
    };
    const fleet = await startFleet([entry, b]);
    await fleet.allUp();
    await fleet.when(() => fleet.node("a").brokers.every(({ alive }) => alive));
    await fleet.reconfigure(nodeConfigs([entry, b]), { downAfterMs: 3000, holdForMs: 30_000 });
    const { port } = fleet.address("a");
    const before = fleet.views.length - 1;
    relays.find(({ entry }) => entry.url.endsWith(`:${port}`))!.cut();
    await fleet.when(() => fleet.address("a").port !== port);
    await a.api("PUT", "/policies/%2F/later", { pattern: "^x", definition: { "max-length": 1 } });
    await fleet.synced();
    expect(await names(b, "/policies")).toEqual(["later"]);
    const [was, ...since] = fleet.views.slice(before);
    const apartFromBrokers = (view) => ({
      ...view,
      nodes: view.nodes.map((node) => ({ ...node, cluster: undefined })),
    });
    for (const view of since) expect(apartFromBrokers(view)).toEqual(apartFromBrokers(was));
    const { brokers, hasSilent } = since.at(-1)!.nodes[0].cluster!;
    expect(hasSilent).toBe(true);
    for (const { address, isUsable } of brokers) expect(isUsable).toBe(!address.endsWith(`:${port}`));
  });

  test("a node that one proxy cannot reach is fenced for all, and a proxy that is left with none stops serving", async () => {
    const [toA, toB] = [await Relay.to(a), await Relay.to(b)];
    const first = await startFleet([toA.entry, b]);
    await first.allUp();
    const second = await startFleet([a, b]);
    const third = await startFleet([a, toB.entry]);
    await Promise.all([second.allUp(), third.allUp()]);
    toA.refuse();
    await second.says("a", /another proxy has fenced it: that proxy cannot reach it/);
    await third.when(() => third.home() === "b");
    toB.refuse();
    await third.when(() => /node a is stale/.test(third.reason()));
    expect([first.home(), second.home(), third.ready()]).toEqual(["b", "b", false]);
    toA.heal();
    await third.when(() => third.home() === "a");
  });

  test("nodes that fall silent together do not hand the home along", async () => {
    const { fleet, toA, toB } = await startPair(a, b);
    await fleet.reconfigure(nodeConfigs([toA.entry, toB.entry]), { downAfterMs: 3000, holdForMs: 30_000 });
    toA.cut();
    toB.cut();
    await fleet.when(() => fleet.nodes().every(({ state }) => state === "down"));
    expect(fleet.views.map(({ home }) => home)).not.toContain("b");
    toA.heal();
    await fleet.when(() => fleet.home() === "a");
  });

  test("a home that cannot be read refuses a drain, a removal and a write, and can still fail over", async () => {
    const [toA, toApi] = [await Relay.to(a), await Relay.to(a)];
    const fleet = await startFleet([{ ...toA.entry, management: toApi.entry.management }, b]);
    await fleet.allUp();
    const edit = await fleet.edit({ method: "PUT", segments: [] });
    toApi.refuse();
    await expect(fleet.drain("a")).rejects.toThrow(/cannot be read.*warren promote/);
    await expect(fleet.reload([b])).rejects.toThrow(/cannot be counted/);
    await expect(edit.finish(true)).rejects.toThrow(/on the home alone/);
    expect(fleet.node("b")).toMatchObject({ state: "up", stale: false });
    toA.refuse();
    await fleet.when(() => fleet.home() === "b");
  });

  test("an alarm blocks a node, and the home stays", async () => {
    const { fleet } = await startPair(a, b);
    await a.ctl("set_vm_memory_high_watermark", "0");
    await fleet.state("a", "blocked");
    await a.ctl("set_vm_memory_high_watermark", "0.4");
    await fleet.state("a", "up");
    expect(new Set(fleet.views.flatMap(({ home }) => home ?? []))).toEqual(new Set(["a"]));
  });

  test("R1: a join that ends after its node has failed again admits nothing", async () => {
    const toB = await Relay.to(b);
    const joins: (() => void)[] = [];
    let holding = true;
    const attached = (name: string) =>
      name === "b" && holding ? new Promise<void>((resolve) => joins.push(resolve)) : Promise.resolve();
    const fleet = await startFleet([a, toB.entry], { attached });
    await fleet.when(() => joins.length === 1);
    toB.refuse();
    await fleet.state("b", "down");
    toB.heal();
    await fleet.when(() => joins.length === 2);
    holding = false;
    joins[0]();
    // Several comparisons' worth of calls to the nodes, in which a join that went on would have ended.
    for (let round = 0; round < 10; round++) await fleet.synced();
    expect(fleet.node("b")).toMatchObject({ state: "syncing", reason: "attaching clients" });
    expect(fleet.views.map(({ nodes }) => nodes[1].mode)).not.toContain("up");
    joins[1]();
    await fleet.allUp();
  });

  test("K3: a loop that throws names its node, shows as failing, and restarts", async () => {
    let broken = true;
    const attached = (name: string) => {
      if (name === "b" && broken) throw new TypeError("a bug");
      return Promise.resolve();
    };
    const fleet = await startFleet([a, b], { attached });
    await fleet.when(() => fleet.failures()[0]?.count >= 2);
    expect(fleet.failures()).toMatchObject([{ loop: "sync", node: "b", error: "a bug", failing: true }]);
    expect(fleet.events().filter(({ level }) => level === "error")).toMatchObject([
      { message: expect.stringMatching(/sync loop of node b.*a bug/) },
    ]);
    broken = false;
    await fleet.allUp();
    await fleet.when(() => !fleet.failures()[0].failing);
  });

  test("K3: a failing loop shows in /healthz and /metrics, and the proxy stays ready", async () => {
    const config = parseConfig({
      listen: 0,
      admin: 0,
      nodes: [nodeEntry(a), nodeEntry(b)],
      health: { downAfter: "10s" },
    });
    const service = await startService(config, createLog({ level: "silent" }));
    afterTest(() => service.shutdown());
    const get = async (path: string) =>
      (await fetch(`http://127.0.0.1:${service.adminAddress.port}${path}`)).text();
    await until(async () => (await get("/readyz")) === "ready\n");
    const broken = vi.spyOn(service.proxy.hub, "setTopology").mockImplementation(() => {
      throw new TypeError("a bug");
    });
    await expect.poll(() => get("/healthz")).toMatch(/^degraded: the sync loop of node a .*a bug/m);
    expect(await get("/metrics")).toContain('loop_failing{loop="sync",node="a"} 1');
    expect(await get("/readyz")).toBe("ready\n");
    broken.mockRestore();
    await expect.poll(() => get("/healthz")).toBe("ok\n");
  });

  test("K4: the record carries a version, and a newer one is never overwritten", async () => {
    const { fleet, toB } = await startPair(a, b);
    expect((await recordOn(b)).version).toBe(1);
    toB.refuse();
    await fleet.state("b", "down");
    const newer = { version: 2, shape: "unknown" };
    await b.api("PUT", "/global-parameters/warren", { value: newer });
    toB.heal();
    await fleet.says("b", /version 2.*upgrade Warren/);
    await expect(fleet.adopt("b", true)).rejects.toThrow(/version 2/);
    await expect(fleet.promote("b")).rejects.toThrow(/version 2/);
    await fleet.synced();
    expect(await recordOn(b)).toEqual(newer);
  });
});

test("managementListen lets guest in from loopback only, as RabbitMQ would without it", async () => {
  const fleet = await startFleet([a]);
  await fleet.allUp();
  let remoteAddress = "127.0.0.1";
  const server = createManagementListener({
    fleet,
    config: () => ({ nodes: nodeConfigs([a]), loopbackUsers: ["guest"] }),
    httpsFor: () => undefined,
  } as any);
  server.on("connection", (socket) =>
    Object.defineProperty(socket, "remoteAddress", { value: remoteAddress }),
  );
  const { port } = await listen(server, { host: "127.0.0.1", port: 0 });
  afterTest(() => server.close().closeAllConnections());
  const statusOf = async (path: string, login?: string) => {
    const headers = login ? { authorization: `Basic ${btoa(login)}` } : {};
    const { statusCode, body } = await request(`http://127.0.0.1:${port}${path}`, { headers, reset: true });
    await body.dump();
    return statusCode;
  };
  const download = `/api/definitions?auth=${btoa("guest:guest")}`;
  const asGuest = async () => [await statusOf("/api/whoami", "guest:guest"), await statusOf(download)];
  // RabbitMQ 3 takes a login in the query, and 4 does not.
  expect(await asGuest()).toEqual([200, (await fetch(fleet.management().url + download)).status]);
  remoteAddress = "192.0.2.7";
  expect(await asGuest()).toEqual([401, 401]);
  expect(await statusOf("/api/whoami", `${ADMIN.username}:${ADMIN.password}`)).toBe(200);
});

describe("a reload", () => {
  test("that would remove a node with messages is refused, also while that node is down", async () => {
    await (await open(a.url)).channel.assertQueue("jobs");
    const { fleet, toA, toB } = await startPair(a, b);
    await fill((await open(b.url)).channel, "jobs", 3);
    const views = fleet.views.length;
    await expect(fleet.reload([toA.entry, c])).rejects.toThrow(
      "node b holds 3 messages: run `warren drain b`",
    );
    expect(fleet.views.slice(views)).toEqual([]);
    toB.refuse();
    await fleet.state("b", "down");
    await expect(fleet.reload([toA.entry])).rejects.toThrow(/when last seen.*warren drain b/);
    await fleet.drain("b");
    await fleet.reload([toA.entry]);
    expect(fleet.nodes()).toMatchObject([{ name: "a", state: "up" }]);
  });

  test("that would remove a node which this proxy never counted is refused until it is drained", async () => {
    const { fleet: before, toA, toB } = await startPair(a, b);
    await before.stop();
    toB.refuse();
    const fleet = await startFleet([toA.entry, toB.entry]);
    await fleet.state("a", "up");
    await expect(fleet.reload([toA.entry])).rejects.toThrow(/cannot be counted.*warren drain b/);
    await fleet.drain("b");
    await fleet.reload([toA.entry]);
  });

  test("gives a lone node another url only for the same broker, and adds none while it is down", async () => {
    const toA = await Relay.to(a);
    const fleet = await startFleet([a]);
    await fleet.allUp();
    await expect(fleet.reload([nodeEntry(b, "a")])).rejects.toThrow(/another broker.*warren drain a/);
    await expect(fleet.reload([{ name: "a", url: [a.url, b.url] }])).rejects.toThrow(/another broker/);
    expect(fleet.address("a").port).toBe(a.port);
    await fleet.reload([toA.entry]);
    await fleet.allUp();
    expect(toA.entry.url).toContain(`:${fleet.address("a").port}`);
    toA.refuse();
    await fleet.state("a", "down");
    await expect(fleet.reload([toA.entry, b])).rejects.toThrow(/node a is down/);
    expect(fleet.nodes()).toHaveLength(1);
  });

  test("that removes an empty home hands over first, and one with a wrong entry changes nothing", async () => {
    const fleet = await startFleet([a, b]);
    await fleet.allUp();
    const views = fleet.views.length;
    await expect(
      fleet.reload([a, { ...nodeEntry(b), url: b.url.replace(ADMIN.password, "x") }]),
    ).rejects.toThrow(/node b: refused the login/);
    await expect(fleet.reload([a, nodeEntry(c, "b")])).rejects.toThrow(/another broker.*warren drain b/);
    expect(fleet.views.slice(views)).toEqual([]);
    await fleet.reload([b]);
    expect(new Set(fleet.views.slice(views).map(({ home }) => home))).toEqual(new Set(["b"]));
  });
});
