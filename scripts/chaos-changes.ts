/** The changes that one round of chaos makes while a node is away, and the count of what went wrong with them. */

import type { ConfirmChannel } from "amqplib";
import { canLogIn, names } from "../test/fleet/harness.ts";
import { type RelayedProxy, takeAll } from "../test/fleet/relayed.ts";
import type { Rabbit } from "../test/support/index.ts";

/** Enough keys to reach every node. */
const KEYS = 30;

export interface Side {
  readonly proxy: RelayedProxy;
  readonly channel: ConfirmChannel;
}

export class Changes {
  misrouted = 0;
  broughtBack = 0;
  /** Removals of a user that were answered 503, and so promised nothing. */
  unpromised = 0;

  constructor(private readonly nodes: readonly Rabbit[]) {}

  /** One proxy makes the changes, and the other publishes. Returns the two later steps. */
  async prepare(round: number, changer: Side, other: Side) {
    const [fresh, doomed, user] = [`fresh.${round}`, `doomed.${round}`, `user${round}`];
    const write = async (method: string, path: string, body?: object) => {
      const answer = await changer.proxy.api(method, path, body);
      return { status: answer.status, text: await answer.text() };
    };
    await changer.channel.assertQueue(doomed);
    await publish(other.channel, "", doomed, "old");
    await write("PUT", `/users/${user}`, { password: "secret", tags: "" });
    await write("PUT", `/permissions/%2F/${user}`, { configure: ".*", write: ".*", read: ".*" });
    if (!(await canLogIn(other.proxy.port, user, "secret"))) throw new Error(`${user} was not made`);
    const countLogins = async () => {
      for (const { proxy } of [changer, other])
        this.broughtBack += Number(await canLogIn(proxy.port, user, "secret"));
    };

    const make = async () => {
      await changer.channel.assertQueue(fresh);
      await changer.channel.bindQueue(fresh, "orders", fresh);
      await publish(other.channel, "orders", fresh, "new");
      if (round % 2 === 0) await changer.channel.purgeQueue(doomed);
      else await changer.channel.deleteQueue(doomed).then(() => changer.channel.assertQueue(doomed));
      await publish(other.channel, "", doomed, "new");
      const { status, text } = await write("DELETE", `/users/${user}`);
      if (status !== 204 && !text.includes("removal of access"))
        throw new Error(`deleting ${user}: ${status} ${text}`);
      this.unpromised += Number(status !== 204);
    };
    const check = async () => {
      for (const queue of [fresh, doomed]) {
        const bodies = new Set(await takeAll(other.channel, queue));
        const old = [...bodies].filter((body) => body.startsWith("old")).length;
        this.broughtBack += old;
        this.misrouted += KEYS - (bodies.size - old);
        await other.channel.deleteQueue(queue);
      }
      await countLogins();
      for (const node of this.nodes) this.broughtBack += Number((await names(node, "/users")).includes(user));
    };
    return { make, check };
  }
}

async function publish(channel: ConfirmChannel, exchange: string, routingKey: string, prefix: string) {
  for (let key = 0; key < KEYS; key++) {
    const options = { persistent: true, headers: { "x-warren-key": `k${key}` } };
    channel.publish(exchange, routingKey, Buffer.from(`${prefix} ${key}`), options);
  }
  await channel.waitForConfirms();
}
