// A handler fails three times, its message becomes a dead letter, and a replay gives it another chance.

import { connect } from "warrenmq";
import { z } from "zod";

const mq = await connect({ url: process.env.WARREN_URL ?? "amqp://127.0.0.1" });
const next = (type) =>
  new Promise((resolve) => mq.on("outcome", (outcome) => outcome.type === type && resolve(outcome)));
let isBankOpen = false;

await mq.consumeMessage(
  "payments",
  ({ body, attempt }) => {
    console.log(`attempt ${attempt}`);
    if (!isBankOpen) throw new Error("the bank is closed");
    console.log(`charged ${body.amount}`);
  },
  { schema: z.object({ amount: z.number() }), retry: { attempts: 3, delay: "100ms" } },
);

const dead = next("dead-lettered");
await mq.sendMessage("payments", { amount: 20 });
console.log(`dead letter: ${(await dead).error.message}`);

isBankOpen = true;
await Promise.all([next("handled"), mq.replay("payments")]);
await mq.close();
