import { afterAll, describe, expect, test } from "vitest";
import { until } from "../../support/index.ts";
import {
  addUser,
  connect,
  declare,
  drain,
  fill,
  fillNodes,
  followers,
  inspect,
  onEveryNode,
  open,
  range,
  receives,
  restoreNodes,
  setPassword,
  warren,
  watchLog,
} from "../fleet.ts";

const REFUSED = "a node refuses a connected client's login";

describe("a node that refuses one client's login", () => {
  afterAll(restoreNodes);

  test("over a changed password rejoins, and closes only the clients that need it", async () => {
    const user = await addUser();
    const setup = await open();
    const [empty, backlog] = [await declare(setup, "plain"), await declare(setup, "plain")];
    const [served, stranded, owner] = [await open(user), await open(user), await open(user)];
    await drain(served, empty);
    await inspect(stranded, backlog);
    await declare(owner, "plain", { exclusive: true, durable: false });
    const [node] = await followers();
    await fillNodes(backlog, 3, [node]);
    await setPassword(user.username, "second");
    await node.kill();
    await warren.untilState(node.name, "down");
    await drain(stranded, backlog);
    await restoreNodes();

    const closedBecause = (why: string) => ({
      replyCode: 320,
      replyText: expect.stringMatching(`node ${node.name} ${why}.*refuses this login: ACCESS_REFUSED`),
    });
    expect(await owner.client.closed()).toMatchObject(closedBecause("needs this connection's exclusive"));
    expect(await stranded.client.closed()).toMatchObject(closedBecause("holds messages"));
    // Some of these keys belong to that node.
    for (const key of range(30))
      served.publish(empty, String(key), { headers: { "x-warren-key": `k${key}` } });
    await served.confirmed();
    await receives(served, range(30).map(String));
  });

  test("at its connection limit goes on taking the others' publishes, and that client is served", async () => {
    const user = await addUser();
    const queue = await declare(await open(), "spread");
    const [node] = await followers();
    await onEveryNode("PUT", `/user-limits/${user.username}/max-connections`, { value: 1 });
    const occupier = await connect(user, node.port);
    const logged = watchLog();
    const channel = await open(user);
    await until(() =>
      logged()
        .find(({ msg }) => msg === REFUSED)
        ?.reason.includes("connection limit"),
    );

    await drain(channel, queue);
    await receives(channel, await fill(channel, queue, 30));
    await inspect(channel, queue);
    await channel.call("basic.get", { queue });
    await occupier.close();
    await receives(channel, await fillNodes(queue, 1, [node]));
    expect(logged().filter((line) => /syncing|missed|fenced/.test(JSON.stringify(line)))).toEqual([]);
  });
});

test("a login that is too large for the broker is refused for its size, and no node is suspected", async () => {
  const logged = watchLog();
  await expect(connect({ properties: { padding: "x".repeat(9000) } })).rejects.toThrow(
    /501 FRAME_ERROR - the credentials and client properties take 9\d\d\d bytes/,
  );
  // Sync may still be evening out the password that an earlier test set on each node.
  const messages = logged().flatMap(({ msg }) => (/^(synced node|overwrote user)/.test(msg) ? [] : msg));
  expect(messages).toEqual(["client refused"]);
});
