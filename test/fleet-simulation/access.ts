/** An operator who makes users and takes their access away, and the checks that it stays away. */

import { passiveExchange } from "../../src/amqp/passive.ts";
import { ALL, type Broker } from "./broker.ts";
import { EXCHANGE, type Ledger, type Standing } from "./ledger.ts";
import type { Proxy } from "./proxy.ts";
import { runSession } from "./session.ts";
import type { Timeline } from "./timeline.ts";

const TRIES = 3;

/** A user that was deleted, or may no longer declare. */
interface Revocation extends Standing {
  readonly user: string;
  readonly isOn: (broker: Broker) => boolean;
}

export class Access {
  readonly counts = { revoked: 0, repeated: 0 };
  private readonly users: string[] = [];
  /** Those that were answered 2xx. */
  private readonly revocations: Revocation[] = [];
  private names = 0;

  constructor(
    private readonly timeline: Timeline,
    private readonly ledger: Ledger,
  ) {}

  async change(proxy: Proxy) {
    const user = this.users.pop();
    if (user) return this.revoke(proxy, user);
    const name = `u${this.names++}`;
    if ((await proxy.write("PUT", `/users/${name}`, { password: name })).outcome !== "done") return;
    if ((await proxy.write("PUT", `/permissions/%2F/${name}`, ALL)).outcome === "done") this.users.push(name);
  }

  /** Repeats it after an error, as the docs say. */
  private async revoke(proxy: Proxy, user: string) {
    const { timeline, ledger } = this;
    const narrows = timeline.random.chance(0.5);
    const isOn = ({ disk }: Broker) =>
      narrows ? disk.permissions.get(user)?.configure !== ".*" : !disk.users.has(user);
    const what = `${proxy.name}'s operator ${narrows ? "narrows" : "deletes"} user ${user}`;
    for (let tries = 0; tries < TRIES; tries++) {
      const beganMs = timeline.nowMs;
      timeline.note(what);
      const { outcome, why = "" } = await (narrows
        ? proxy.write("PUT", `/permissions/%2F/${user}`, { ...ALL, configure: "^$" })
        : proxy.write("DELETE", `/users/${user}`));
      timeline.note(`${what}: ${outcome} ${why}`);
      if (why === "404") return;
      if (outcome === "done") return this.promised({ ...ledger.standing(proxy, beganMs, isOn), user, isOn });
      timeline.check(ledger.reach.mayRefuse(proxy, beganMs), `${what} in a whole fleet, and gets: ${why}`);
      this.counts.repeated++;
      await timeline.sleep(timeline.random.below(500));
    }
  }

  private promised(revocation: Revocation) {
    const { brokers, reach } = this.ledger;
    const { takers, user, atMs } = revocation;
    const having = brokers.filter(
      (broker) => takers.includes(broker) || reach.hasLostDisk(broker, atMs - 5000),
    );
    this.timeline.check(
      having.length * 2 > brokers.length,
      `the removal of ${user}'s access was answered 2xx, and is on only ${takers.length} of ${brokers.length} nodes`,
    );
    this.counts.revoked++;
    this.revocations.push(revocation);
  }

  /** Tries what the latest revocation forbids. */
  async trespass(proxy: Proxy) {
    const { timeline } = this;
    const { reach } = this.ledger;
    const [revocation, beganMs] = [this.revocations.at(-1), timeline.nowMs];
    if (!revocation) return;
    const { user, takers, atMs } = revocation;
    await runSession(proxy.connect({ username: user, password: user }), async (channel) => {
      const declare = { ...passiveExchange(EXCHANGE), passive: false, durable: true, type: "direct" };
      await channel.call(declare, "exchange.declare-ok");
      const reachesIt = reach
        .since(proxy, beganMs)
        .some((broker) => takers.includes(broker) && !reach.hasLostDisk(broker, atMs));
      timeline.check(!reachesIt, `user ${user} lost its access, and ${proxy.name} served it`);
      timeline.excuse("access: the proxy reached no node that had its removal");
    });
  }

  /** Once all is healed and every node is up. */
  check() {
    const { ledger } = this;
    for (const revocation of this.revocations)
      for (const broker of ledger.brokers)
        this.timeline.check(
          revocation.isOn(broker) || !ledger.isKept(revocation),
          `user ${revocation.user} has its access again on node ${broker.name}`,
        );
  }
}
