/** The changes that one round of chaos makes while a node is away, and the count of what went wrong with them. */

import { type ConfirmChannel, connect } from "amqplib";
import { outcomeOfError } from "../test/fleet-simulation/session.ts";
import { canLogIn, names } from "../test/fleet/harness.ts";
import { type RelayedProxy, takeAll } from "../test/fleet/relayed.ts";
import { type Rabbit, until } from "../test/support/index.ts";

/** Enough keys to reach every node. */
const KEYS = 30;
/** Unacked throughout a purge, which must leave them. */
const HELD = 5;

export interface Side {
  readonly proxy: RelayedProxy;
  readonly channel: ConfirmChannel;
}

export class Changes {
  misrouted = 0;
  broughtBack = 0;
  /** Destroyed by a purge or delete that was refused, or while unacked. */
  lost = 0;
  /** An error in the middle of one leaves open what it took. */
  readonly removals = { done: 0, refused: 0, failed: 0 };
  /** Removals of a user that were answered 503, and so promised nothing. */
  unpromised = 0;

  constructor(private readonly nodes: readonly Rabbit[]) {}

  /** One proxy makes the changes, and the other publishes. Returns the later steps. */
  async prepare(round: number, changer: Side, other: Side) {
    const [fresh, doomed, user] = [`fresh.${round}`, `doomed.${round}`, `user${round}`];
    const write = async (method: string, path: string, body?: object) => {
      const answer = await changer.proxy.api(method, path, body);
      return { status: answer.status, text: await answer.text() };
    };
    await changer.channel.assertQueue(doomed);
    const purges = round % 2 === 0;
    const holder = await connect(other.proxy.url);
    const holding = await holder.on("error", () => {}).createChannel();
    await publish(other.channel, "", doomed, "held", { count: purges ? HELD : 0 });
    for (let count = 0; purges && count < HELD; count++) await until(() => holding.get(doomed));
    // Without keys they lie on one node, so that the loss of another is no ground for a refusal.
    await publish(other.channel, "", doomed, "old", { isKeyed: round % 5 < 3 });
    let outcome: keyof Changes["removals"];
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
      outcome = await remove(changer.proxy.url, doomed, purges);
      this.removals[outcome]++;
      await changer.channel.assertQueue(doomed);
      await publish(other.channel, "", doomed, "new");
      const { status, text } = await write("DELETE", `/users/${user}`);
      if (status !== 204 && !text.includes("of access is on only"))
        throw new Error(`deleting ${user}: ${status} ${text}`);
      this.unpromised += Number(status !== 204);
    };
    const release = async () => {
      await holding.close();
      await holder.close();
    };
    const check = async () => {
      for (const queue of [fresh, doomed]) {
        const bodies = [...new Set(await takeAll(other.channel, queue))];
        const count = (prefix: string) => bodies.filter((body) => body.startsWith(prefix)).length;
        this.misrouted += KEYS - count("new");
        if (queue === doomed) {
          if (outcome === "done") this.broughtBack += count("old");
          if (outcome === "refused") this.lost += KEYS - count("old");
          if (purges) this.lost += HELD - count("held");
        }
        await other.channel.deleteQueue(queue);
      }
      await countLogins();
      for (const node of this.nodes) this.broughtBack += Number((await names(node, "/users")).includes(user));
    };
    return { make, release, check };
  }
}

/** On a connection of its own, since an error closes the channel. */
async function remove(url: string, queue: string, purges: boolean) {
  const connection = (await connect(url)).on("error", () => {});
  const channel = (await connection.createChannel()).on("error", () => {});
  try {
    await (purges ? channel.purgeQueue(queue) : channel.deleteQueue(queue));
    return "done";
  } catch (error) {
    const { code, message } = error as Error & { code?: number };
    if (code !== 406) throw error;
    return outcomeOfError(message);
  } finally {
    await connection.close().catch(() => {});
  }
}

async function publish(
  channel: ConfirmChannel,
  exchange: string,
  routingKey: string,
  prefix: string,
  { count = KEYS, isKeyed = true } = {},
) {
  for (let key = 0; key < count; key++) {
    const options = { persistent: true, headers: isKeyed ? { "x-warren-key": `k${key}` } : {} };
    channel.publish(exchange, routingKey, Buffer.from(`${prefix} ${key}`), options);
  }
  await channel.waitForConfirms();
}
