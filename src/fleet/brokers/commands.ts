/** `warren drain` and `warren undrain` with `--broker`. Each refusal is a UserError that says what to do instead. */

import { formatAddress } from "../../support/address.ts";
import { UserError } from "../../support/errors.ts";
import { sleep } from "../host.ts";
import type { BrokerProbe } from "../rabbit/broker-probe.ts";
import { ManagementError } from "../rabbit/management.ts";
import type { Contact, Member } from "../record/member.ts";
import type { Roster } from "../record/roster.ts";
import { BrokerDrain, type BrokerDrained } from "./drain.ts";
import { listQueues } from "./listing.ts";
import { type Mark, Marks } from "./marks.ts";
import { Proxies } from "./proxies.ts";
import { linesOf } from "./report.ts";

const UNDRAIN_MS = 2000;
/** A consumer on a broker that has just returned gets nothing until that broker's copy of its quorum queue has caught up. */
const CATCH_UP_MS = 10_000;

export class BrokerCommands {
  readonly #roster: Roster;
  readonly #marks: Marks;
  readonly #running = new Map<BrokerProbe, Promise<BrokerDrained>>();

  constructor(roster: Roster) {
    this.#roster = roster;
    this.#marks = new Marks(roster);
  }

  /** Resolves once the broker can be stopped. */
  async drain(member: Member, address: string): Promise<BrokerDrained> {
    const broker = brokerOf(member, address);
    if (!this.#running.has(broker))
      this.#running.set(
        broker,
        this.#drain(member, broker).finally(() => this.#running.delete(broker)),
      );
    return this.#running.get(broker)!;
  }

  async #drain(member: Member, broker: BrokerProbe): Promise<BrokerDrained> {
    const { contact, probe, name } = member;
    const inUse = probe.inUse().map(({ address }) => address);
    if (!contact || !inUse.includes(broker.address))
      throw new UserError(
        `broker ${formatAddress(broker.address)} is not in use: ${broker.reason || probe.reason}`,
      );
    if (!probe.all.some((other) => other !== broker && !other.drain && inUse.includes(other.address)))
      throw new UserError(`node ${name} has no other broker that is up and not drained`);
    // Any other login's lists leave vhosts out, and do not say so.
    await contact.management.list("/users?columns=name").catch((error: unknown) => {
      if (!(error instanceof ManagementError)) throw error;
      throw new UserError(`give this command to a proxy whose login is an administrator: ${error.message}`);
    });
    const { clock } = this.#roster;
    await sleep(
      clock,
      Math.max(...probe.all.map(({ returnedAtMs }) => returnedAtMs + CATCH_UP_MS - clock.nowMs())),
    );
    const drained = await this.#withProxies(contact, broker, "draining", (proxies) =>
      new BrokerDrain(this.#roster, contact, broker, this.#marks, proxies).run(),
    );
    const details = linesOf(drained);
    if (details.length > 0)
      this.#roster.journal.note(
        "warn",
        name,
        `the stop of broker ${drained.broker} will be noticed`,
        details,
      );
    return drained;
  }

  async undrain(member: Member, address: string): Promise<void> {
    const { contact, name, probe } = member;
    const broker = brokerOf(member, address);
    if (!contact) throw new UserError(`node ${name} is down: ${probe.reason}`);
    await this.#withProxies(contact, broker, "undrained", async (proxies) => {
      if (member.config.sidecars) proxies.see(await listQueues(contact.management));
      await proxies.send({ mark: proxies.mark }, UNDRAIN_MS);
    });
  }

  async #withProxies<Result>(
    { member }: Contact,
    broker: BrokerProbe,
    state: Mark["state"],
    work: (proxies: Proxies) => Promise<Result>,
  ): Promise<Result> {
    const roster = this.#roster;
    const ending = state === "undrained" ? this.#marks.markOf(broker) : undefined;
    const { id = roster.host.randomId(), mailboxes = [] } = ending ?? {};
    const mark = { id, address: formatAddress(broker.address), mailboxes, state };
    const proxies = new Proxies(roster, member, this.#marks, mark);
    try {
      await proxies.open();
      return await work(proxies);
    } finally {
      await proxies.close();
    }
  }
}

function brokerOf({ name, probe }: Member, address: string): BrokerProbe {
  const addresses = probe.all.map((broker) => formatAddress(broker.address));
  if (addresses.length === 1)
    throw new UserError(
      `node ${name} has one address, so its clients have no other broker to go to: list each broker in its url`,
    );
  const broker = probe.all[addresses.indexOf(address)];
  if (!broker)
    throw new UserError(
      `node ${name} has no broker ${JSON.stringify(address)}; its brokers are ${addresses.join(", ")}`,
    );
  return broker;
}
