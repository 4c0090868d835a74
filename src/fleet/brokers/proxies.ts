/** Every proxy that a drain must reach: this one, its peers, and the sidecars, which have a login of their own. */

import type { Answers, Order, Orders, Step } from "../../core/drain-orders.ts";
import { UserError } from "../../support/errors.ts";
import { PEER_QUEUE_PREFIX } from "../own.ts";
import { Mailboxes } from "../peers/mailboxes.ts";
import { Peers } from "../peers/peers.ts";
import type { Member } from "../record/member.ts";
import type { Roster } from "../record/roster.ts";
import { within } from "../wakeup.ts";
import { until } from "../wakeup.ts";
import type { ListedQueue } from "./listing.ts";
import { type Mark, type Marks, type Message, type Reply, TOPIC } from "./marks.ts";

const OPEN_MS = 5000;

export class Proxies {
  mark: Mark;
  readonly #roster: Roster;
  readonly #member: Member;
  readonly #marks: Marks;
  readonly #sidecars: { readonly peers: Peers; readonly mailboxes: Mailboxes } | undefined;
  #sidecarIds: string[] = [];

  constructor(roster: Roster, member: Member, marks: Marks, mark: Mark) {
    this.#roster = roster;
    this.#member = member;
    this.#marks = marks;
    this.mark = mark;
    const { config, probe } = member;
    if (!config.sidecars) return;
    const peers = new Peers(roster.host.randomId(), roster.clock, () => {}, true);
    peers.onHello((peer) => marks.news().forEach((message) => peers.announce(TOPIC, message, [peer])));
    const mailboxes = new Mailboxes(roster.host, peers, (mailbox, signal) => {
      mailbox
        .turn(signal)
        .catch((err: unknown) => roster.journal.log.error({ err }, "cannot reach the sidecars"));
    });
    mailboxes.follow({ ...config, ...config.sidecars }, probe);
    this.#sidecars = { peers, mailboxes };
  }

  get all(): string[] {
    const { peers } = this.#roster;
    const all = [peers.self, ...peers.present(), ...this.#sidecarIds];
    return all.filter((proxy) => proxy !== this.#sidecars?.peers.self);
  }

  async open(): Promise<void> {
    const { clock } = this.#roster;
    for (const { mailboxes } of this.#sidecars ? [this.#sidecars] : []) {
      const areOpen = (): boolean => mailboxes.open.length >= this.#member.probe.inUse().length;
      await until(clock, () => areOpen() || !!mailboxes.problem, OPEN_MS);
      if (mailboxes.open.length === 0)
        throw new UserError(
          `the login in \`sidecars\` does not work: ${mailboxes.problem ?? "no broker answers"}`,
        );
    }
  }

  /** Sidecars do not greet each other, so they are known by their queues. */
  see(queues: readonly ListedQueue[]): void {
    const { peers } = this.#roster;
    const own = queues.filter(
      ({ vhost, name }) =>
        vhost === this.#member.config.sidecars?.vhost && name.startsWith(PEER_QUEUE_PREFIX),
    );
    const ids = new Set(own.map(({ name }) => name.slice(PEER_QUEUE_PREFIX.length).split(".")[0]!));
    this.#sidecarIds = [...ids].filter((id) => id !== peers.self && !peers.present().includes(id));
  }

  /** Resolves to the answers that came in time, by proxy. */
  async ask<Name extends Step>(
    order: Orders[Name] & { readonly step: Name; readonly round: string },
    timeoutMs: number,
    proxies: readonly string[] = this.all,
  ): Promise<Map<string, Answers[Name]>> {
    const replies = await this.send({ mark: this.mark, order: order as Order }, timeoutMs, proxies);
    return new Map(
      replies.flatMap(([proxy, reply]) => (reply ? [[proxy, reply.answer as Answers[Name]]] : [])),
    );
  }

  async send(
    message: Message,
    timeoutMs: number,
    proxies: readonly string[] = this.all,
  ): Promise<[string, Reply][]> {
    const { peers, clock } = this.#roster;
    const others = proxies.filter((proxy) => proxy !== peers.self);
    const isSidecar = (proxy: string): boolean => this.#sidecarIds.includes(proxy);
    const asked = [
      peers.ask<Reply>(
        TOPIC,
        message,
        timeoutMs,
        others.filter((proxy) => !isSidecar(proxy)),
      ),
      this.#sidecars?.peers.ask<Reply>(TOPIC, message, timeoutMs, others.filter(isSidecar)),
    ];
    const own: [string, Reply][] = [];
    if (others.length < proxies.length)
      await within(
        clock,
        this.#marks.obey(message).then((reply) => own.push([peers.self, reply])),
        timeoutMs,
      );
    const theirs = await Promise.all(asked.filter((each) => each !== undefined));
    return [...own, ...theirs.flatMap(({ answers }) => [...answers])];
  }

  async close(): Promise<void> {
    await this.#sidecars?.peers.leave();
    this.#sidecars?.mailboxes.end();
  }
}
