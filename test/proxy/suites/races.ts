/** Orders of events that real clients produce, and that one broker takes in its stride. */

import { describe, expect, test } from "vitest";
import { methodFrame } from "../../support/raw-client.ts";
import { connect, declare, inspect, open, range, untilConsumers } from "../fleet.ts";

describe("races", () => {
  test("a cancel right after its consume, as in Celery's inspect ping, closes nothing", async () => {
    const channel = await open();
    const queue = await declare(channel, "plain");
    await channel.call("basic.qos", { prefetchCount: 5, global: true });
    for (const turn of range(500)) {
      const { consumerTag } = await channel.call("basic.consume", { queue });
      if (turn % 2 === 0) expect(await inspect(channel, queue)).toMatchObject({ consumerCount: 1 });
      await channel.call("basic.cancel", { consumerTag });
    }
    await untilConsumers(queue, 0);
  });

  test("consumes, cancels and closes sent without waiting close nothing else", async () => {
    const client = await connect();
    const queue = await declare(await client.channel(1), "plain");
    for (const turn of range(200)) {
      const channel = await client.channel(2);
      channel.send("basic.consume", { queue, consumerTag: "brief", nowait: true });
      if (turn % 2 === 0) channel.send("basic.cancel", { consumerTag: "brief", nowait: true });
      await channel.close();
    }
    await untilConsumers(queue, 0);
  });

  test("each of several connection.close is answered, as the Go client's concurrent Close needs", async () => {
    const client = await connect();
    const close = methodFrame(0, "connection.close", { replyCode: 200 });
    client.write(Buffer.concat([close, close]));
    await client.until(() => client.control.inbox.length === 2);
    client.write(close);
    await client.until(() => client.control.inbox.length === 3);
    expect(client.control.inbox).toEqual(range(3).map(() => ({ name: "connection.close-ok" })));
  });
});
