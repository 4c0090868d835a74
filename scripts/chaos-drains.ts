/** A drain with --move that is under way when a fault strikes, and the count of what it carried. */

import { setTimeout as sleep } from "node:timers/promises";
import type { ConfirmChannel } from "amqplib";
import { takeAll } from "../test/fleet/relayed.ts";
import { until, type Warren } from "../test/support/index.ts";

const BACKLOG = 3000;
const QUEUE = "backlog";

export class Drains {
  count = 0;
  lost = 0;
  /** What was being carried at a fault may repeat. */
  repeated = 0;

  /** Resolves once the carry has begun. Returns what to call once the fault is over. */
  async begin(proxy: Warren, channel: ConfirmChannel, node: string) {
    const command = async (what: string) => {
      const answer = await fetch(`${proxy.adminUrl}/api/nodes/${node}/${what}`, { method: "POST" });
      if (!answer.ok) throw new Error(`${what} of node ${node}: ${answer.status} ${await answer.text()}`);
    };
    await channel.assertQueue(QUEUE);
    for (let number = 0; number < BACKLOG; number++)
      channel.sendToQueue(QUEUE, Buffer.from(String(number)), { persistent: true });
    await channel.waitForConfirms();
    const seen = proxy.logs.length;
    const hasLogged = (pattern: RegExp) =>
      proxy.logs.slice(seen).some((line) => pattern.test(JSON.stringify(line)));
    await command("drain?move=true");
    await until(() => hasLogged(/carrying messages/), { what: "the carry begins", intervalMs: 5 });
    // So that faults meet it at different points.
    await sleep((this.count % 4) * 100);
    this.count++;

    return async () => {
      await proxy.untilState(node, "drained").catch(async (cause) => {
        throw new Error(`the drain does not end: ${JSON.stringify(await proxy.nodes())}`, { cause });
      });
      const bodies = await takeAll(channel, QUEUE);
      const distinct = new Set(bodies).size;
      this.lost += BACKLOG - distinct;
      this.repeated += bodies.length - distinct;
      await command("undrain");
    };
  }
}
