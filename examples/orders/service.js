// An order service: it prices an order by request, records each order's events in order, and sends receipts.
// It takes its password from WARREN_PASSWORD_FILE if that is set, and stops on SIGTERM. shop.js drives it.

import { readFile } from "node:fs/promises";
import { connect, DeadLetterError } from "warrenmq";
import { z } from "zod";
import { price } from "./pricing.js";

const { WARREN_URL = "amqp://127.0.0.1", WARREN_PASSWORD_FILE } = process.env;
const password = WARREN_PASSWORD_FILE && (async () => (await readFile(WARREN_PASSWORD_FILE, "utf8")).trim());
const mq = await connect({ url: WARREN_URL, password, name: "orders" });

await mq.consumeMessage("pricing", price, { reply: true, concurrency: 10 });

// Stands in for a database: each order's events, as they were recorded.
const ledger = new Map();

async function record({ body, routingKey, attempt }) {
  const event = routingKey.slice("order.".length);
  // The bank is slow to answer for one order in five. Its "shipped" must not overtake the retry.
  if (event === "paid" && body.id % 5 === 0 && attempt === 1) throw new Error("the bank did not answer");
  if (event !== "created" && body.card === "stolen")
    throw new DeadLetterError("the card is stolen", { reason: "fraud" });
  const events = [...(ledger.get(body.id) ?? []), event];
  if (event === "shipped") {
    // Under its own id, so that sending it again after a crash makes no second receipt.
    await mq.sendMessage(
      "receipts",
      { ...body, events },
      { messageId: `receipt-${body.id}`, compress: true },
    );
  }
  ledger.set(body.id, events);
}

await mq.consumeMessage("ledger", record, {
  bindings: [{ exchange: "shop", type: "topic", routingKey: "order.*" }],
  schema: z.object({ id: z.number(), total: z.number(), card: z.string() }),
  concurrency: 10,
  retry: { ordered: true, delay: "100ms" },
});

// The mail provider takes 200 a second.
await mq.consumeMessage(
  "receipts",
  ({ body }) => console.log(`receipt ${body.id}: ${body.events.join(", ")}`),
  {
    rateLimit: { max: 200, per: "1s" },
  },
);

console.log("ready");
process.once("SIGTERM", () => void mq.close());
