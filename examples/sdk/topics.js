// Each group has a queue of its own, and gets every message of the topics it names.

import { connect } from "warrenmq";

const mq = await connect({ url: process.env.WARREN_URL ?? "amqp://127.0.0.1" });
const seen = { audit: [], mail: [] };
const note = ({ queue, topic }) => seen[queue].push(topic);
const allSeen = new Promise((resolve) => {
  mq.on("outcome", () => seen.audit.length + seen.mail.length >= 3 && resolve());
});

await mq.consumeMessage("audit", note, { topics: ["order.*"] });
await mq.consumeMessage("mail", note, { topics: ["order.sent"] });

await mq.sendMessage("order.paid", { id: 7 }, { topic: true, key: "order-7" });
await mq.sendMessage("order.sent", { id: 7 }, { topic: true, key: "order-7" });

await allSeen;
await mq.close();
for (const [group, topics] of Object.entries(seen)) console.log(`${group}: ${topics.join(", ")}`);
