/** Which brokers are drained, and this proxy's part in another's drain. Marks live in the proxies' memory alone. */

import type { Answers, Order, Step } from "../../core/drain-orders.ts";
import { formatAddress } from "../../support/address.ts";
import type { BrokerProbe } from "../rabbit/broker-probe.ts";
import type { Member } from "../record/member.ts";
import type { Roster } from "../record/roster.ts";

export const TOPIC = "broker drain";

export interface Mark {
  /** Of one drain. Once that has ended on a proxy, no late message brings it back. */
  readonly id: string;
  readonly address: string;
  /** The proxies' queues on the broker, by which one that has another address for it knows it. */
  readonly mailboxes: readonly string[];
  readonly state: "draining" | "drained" | "undrained";
}

export interface Message {
  readonly mark: Mark;
  readonly order?: Order | undefined;
}

/** Null from a proxy that cannot tell which broker is meant. */
export type Reply = { readonly answer?: Answers[Step] } | null;

export class Marks {
  readonly #roster: Roster;
  readonly #marks = new WeakMap<BrokerProbe, Mark>();
  /** The round that this proxy leads, which one that has just started must keep to as well. */
  readonly holds = new Set<Message>();

  constructor(roster: Roster) {
    this.#roster = roster;
    roster.peers.answer<Message>(TOPIC, (message) => this.obey(message));
    roster.peers.onHello((peer) => {
      for (const message of this.news()) roster.peers.announce(TOPIC, message, [peer]);
    });
  }

  news(): Message[] {
    const brokers = this.#roster.members.flatMap(({ probe }) => probe.all);
    return [
      ...brokers.flatMap((broker) =>
        broker.drain && broker.alive ? { mark: this.#marks.get(broker)! } : [],
      ),
      ...this.holds,
    ];
  }

  markOf(broker: BrokerProbe): Mark | undefined {
    return broker.drain && this.#marks.get(broker);
  }

  async obey({ mark, order }: Message): Promise<Reply> {
    const roster = this.#roster;
    const [member, broker] = this.#find(mark) ?? [];
    if (!member || !broker) return null;
    const address = formatAddress(broker.address);
    const known = this.#marks.get(broker);
    const isSame = known?.id === mark.id;
    const state = mark.state === "undrained" ? undefined : mark.state;
    if (!isSame || (broker.drain && (state !== "draining" || broker.drain === state))) {
      if (state !== broker.drain)
        roster.journal.note("info", member.name, `broker ${address} is ${mark.state}`);
      this.#marks.set(broker, mark);
      broker.markDrain(state);
    }
    if (!order) return {};
    return { answer: await new Promise((resolve) => roster.traffic.obeyDrain(address, order, resolve)) };
  }

  #find({ address, mailboxes }: Mark): [Member, BrokerProbe] | undefined {
    for (const member of this.#roster.members) {
      const own = member.contact?.mailboxes.open.find(({ queue }) => mailboxes.includes(queue));
      const wanted = own ? formatAddress(own.address) : address;
      const broker = member.probe.all.find((each) => formatAddress(each.address) === wanted);
      if (broker && member.probe.all.length > 1) return [member, broker];
    }
    return undefined;
  }
}
