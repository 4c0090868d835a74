// Two consumers that share a Redis handle an id once between them. It needs a Redis at REDIS_URL.

import { connect } from "warrenmq";

const options = {
  url: process.env.WARREN_URL ?? "amqp://127.0.0.1",
  // Behind Sentinel: { sentinels: ["sentinel-a:26379", "sentinel-b:26379"], name: "mymaster" }
  dedup: { redis: process.env.REDIS_URL ?? "redis://127.0.0.1" },
};
const messageId = `invoice-${Date.now()}`;

for (let round = 0; round < 2; round++) {
  const mq = await connect(options);
  const outcome = new Promise((resolve) => mq.on("outcome", resolve));
  await mq.consumeMessage("invoices", () => {});
  await mq.sendMessage("invoices", { total: 20 }, { messageId });
  console.log((await outcome).type);
  await mq.close();
}
