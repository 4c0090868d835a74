// One message, there and back. Start a broker with `npm start`, then run `node examples/sdk/hello.js`.

import { connect } from "warrenmq";

const mq = await connect({ url: process.env.WARREN_URL ?? "amqp://127.0.0.1" });

await mq.sendMessage("orders", { id: 7 }, { key: "customer-42" });

await new Promise((resolve, reject) => {
  mq.consumeMessage("orders", (message) => {
    console.log(`shipping order ${message.body.id}`);
    resolve();
  }).catch(reject);
});

await mq.close();
