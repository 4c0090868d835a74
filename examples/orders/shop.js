// Places orders with service.js: `node shop.js [count]`. Order 13 is paid with a stolen card.

import { connect } from "warrenmq";

const mq = await connect({ url: process.env.WARREN_URL ?? "amqp://127.0.0.1", name: "shop" });

// A request that was on a node when it died times out. Pricing changes nothing, so it can be asked again.
async function quote(basket, triesLeft = 10) {
  try {
    return (await mq.request("pricing", basket, { timeout: "3s" })).body.total;
  } catch (error) {
    if (error.code === "HANDLER_FAILED" || triesLeft === 0) throw error;
    return quote(basket, triesLeft - 1);
  }
}

for (let id = 1; id <= Number(process.argv[2] ?? 20); id++) {
  const order = { id, total: await quote({ item: "tea", count: id }), card: id === 13 ? "stolen" : "good" };
  // The three events share the order's id. Their routes tell them apart.
  const options = { exchange: "shop", key: `order-${id}`, messageId: `order-${id}` };
  for (const event of ["created", "paid", "shipped"]) await mq.sendMessage(`order.${event}`, order, options);
  console.log(`placed ${id}`);
}

for (const { messageId, error } of await mq.deadLetters("ledger", { reason: "fraud" })) {
  console.log(`${messageId} needs a look: ${error}`);
}
await mq.close();
