/** `warren drain NODE --broker`, as the proxy that took the command leads it. It keeps no plan, so any can begin again. */

import { toText } from "../../amqp/text.ts";
import type { Answers, NamedClient } from "../../core/drain-orders.ts";
import type { QueueName } from "../../core/layout.ts";
import { MOVE_TRIES } from "../../core/limits.ts";
import { UserError } from "../../support/errors.ts";
import { queueKey } from "../../support/queue-key.ts";
import { sleep } from "../host.ts";
import { describeOutsider } from "../outsider-text.ts";
import { isOwnQueue } from "../own.ts";
import type { BrokerProbe } from "../rabbit/broker-probe.ts";
import { type Parameter, relayedVhosts } from "../rabbit/relays.ts";
import type { Contact } from "../record/member.ts";
import type { Roster } from "../record/roster.ts";
import {
  deadLettersIn,
  declareOf,
  inWireForm,
  isTemporary,
  type ListedQueue,
  listLinks,
  listQueues,
} from "./listing.ts";
import type { Marks } from "./marks.ts";
import type { Proxies } from "./proxies.ts";
import { leadRound, type Work } from "./round.ts";

/** It ends once nothing has moved for this long. */
const PATIENCE_MS = 30_000;
const SURVEY_MS = 2000;
const TURN_MS = 200;
/** RabbitMQ lists a connection, and what that has published, up to 5 s late. */
const LISTING_LAG_MS = 6000;
/** Rounds grow and shrink to pause clients for about this long. */
const PAUSE_MS = 250;
const FIRST_BATCH = 4;
const LARGEST_BATCH = 256;

const PUT_BACK = "RabbitMQ makes it on this broker again: set its queue leader locator to client-local";

type NamedQueue = QueueName & { readonly why: string };

export interface BrokerDrained {
  readonly broker: string;
  readonly closed: readonly NamedClient[];
  /** Those that have not moved, and meet the broker's stop as they would a failure. */
  readonly stayed: readonly NamedClient[];
  /** Temporary queues that go with the broker. */
  readonly lost: readonly NamedQueue[];
  /** Those whose carry broke off, so that they or their messages may have gone. */
  readonly broken: readonly NamedQueue[];
  /** Durable classic queues, which are away for as long as the broker is. */
  readonly away: readonly QueueName[];
  /** Messages that clients still hold through the broker, which come again if they are not acked before it stops. */
  readonly unacked: number;
  /** The hosts of proxies that have clients and did not answer. Those clients have not been moved. */
  readonly silent: readonly string[];
  readonly longestPauseMs: number;
}

export class BrokerDrain {
  readonly #roster: Roster;
  readonly #contact: Contact;
  readonly #broker: BrokerProbe;
  readonly #marks: Marks;
  readonly #proxies: Proxies;
  readonly #beganMs: number;
  /** Why nothing is carried in a vhost. Those in `#blocked` will stay so. */
  readonly #obstacles = new Map<string, string>();
  readonly #blocked = new Set<string>();
  readonly #failures = new Map<string, { readonly why: string; readonly tries: number }>();
  readonly #broken: NamedQueue[] = [];
  /** The auto-delete queues that the proxies have been told of. */
  readonly #named = new Set<string>();
  #queues: readonly ListedQueue[] = [];
  #own: readonly ListedQueue[] = [];
  #surveys = new Map<string, Answers["survey"]>();
  #batch = FIRST_BATCH;
  #longestPauseMs = 0;

  constructor(roster: Roster, contact: Contact, broker: BrokerProbe, marks: Marks, proxies: Proxies) {
    this.#roster = roster;
    this.#contact = contact;
    this.#broker = broker;
    this.#marks = marks;
    this.#proxies = proxies;
    this.#beganMs = roster.clock.nowMs();
  }

  /** The shared temporary queues on the broker. */
  get #shared(): ListedQueue[] {
    return this.#own.filter((queue) => isTemporary(queue) && !queue.exclusive);
  }

  async run(): Promise<BrokerDrained> {
    const { clock } = this.#roster;
    await this.#list();
    let [fewest, movedAtMs, cleanTurns] = [Infinity, clock.nowMs(), 0];
    // A client may declare a queue there until it has moved, so the last list must come after that.
    while (cleanTurns < 2 && clock.nowMs() - movedAtMs < PATIENCE_MS) {
      const left = await this.#survey();
      if (left < fewest) [fewest, movedAtMs] = [left, clock.nowMs()];
      cleanTurns = left === 0 ? cleanTurns + 1 : 0;
      const pausedMs = left === 0 ? 0 : await this.#carry();
      await sleep(clock, Math.max(TURN_MS, pausedMs));
      if (!this.#broker.alive) break;
      if (!this.#broker.drain || this.#roster.stopped || this.#contact.signal.aborted)
        throw new UserError(
          "the broker was undrained, or its node or this proxy stopped, before its clients had moved",
        );
      await this.#list();
    }
    return this.#finish();
  }

  async #list(): Promise<void> {
    const { mailboxes, management } = this.#contact;
    const mailbox = mailboxes.open.find(({ address }) => address === this.#broker.address);
    this.#queues = await listQueues(management);
    this.#proxies.see(this.#queues);
    const node = this.#queues.find(({ name }) => name === mailbox?.queue)?.node;
    if (node === undefined && this.#own.length > 0) return;
    if (node === undefined)
      throw new UserError(
        `this proxy has no queue of its own on that broker: ${mailboxes.problem ?? "try again"}`,
      );
    this.#own = this.#queues.filter((queue) => queue.node === node);
    const names = this.#own.flatMap(({ name }) => (isOwnQueue(name) ? name : []));
    this.#proxies.mark = { ...this.#proxies.mark, mailboxes: names };
  }

  /** Resolves to how much is left to move or to wait for. */
  async #survey(): Promise<number> {
    const unknown = new Set(this.#all(({ unknown: names }) => names).map(queueKey));
    const declares = this.#queues.flatMap((queue) =>
      unknown.has(queueKey(inWireForm(queue)))
        ? { vhost: inWireForm(queue).vhost, declare: declareOf(queue) }
        : [],
    );
    const queues = this.#shared.map((queue) => ({ ...inWireForm(queue), isDurable: queue.durable }));
    const fresh = this.#queues.filter(
      (queue) => queue.auto_delete && !queue.exclusive && !this.#named.has(queueKey(queue)),
    );
    for (const queue of fresh) this.#named.add(queueKey(queue));
    const survey = { queues, declares, autoDelete: fresh.map(inWireForm) };
    this.#surveys = await this.#proxies.ask({ step: "survey", round: "", ...survey }, SURVEY_MS);
    const blocked = this.#all(({ waiting }) => waiting).filter((vhost) => this.#blocked.has(toText(vhost)));
    const clients = this.#all(({ staying }) => staying).length - blocked.length;
    const links = this.#all(({ busyLinks }) => [busyLinks]).reduce((sum, count) => sum + count, 0);
    // Each client is counted twice until it has switched, so that switching is progress.
    return 2 * clients + links + this.#toCarry().length;
  }

  #all<Item>(pick: (survey: Answers["survey"]) => readonly Item[]): Item[] {
    return [...this.#surveys.values()].flatMap(pick);
  }

  #used(): ListedQueue[] {
    const used = new Set(this.#all((survey) => survey.used).map(queueKey));
    return this.#shared.filter((queue) => used.has(queueKey(inWireForm(queue))));
  }

  #toCarry(): ListedQueue[] {
    return this.#used().filter(
      (queue) =>
        !this.#blocked.has(queue.vhost) && (this.#failures.get(queueKey(queue))?.tries ?? 0) < MOVE_TRIES,
    );
  }

  /** Resolves to how long clients were paused. */
  async #carry(): Promise<number> {
    const queues = this.#toCarry();
    const waiting = [...this.#surveys].flatMap(([proxy, survey]) =>
      survey.waiting.map((vhost) => ({ proxy, vhost: toText(vhost) })),
    );
    const vhosts = [...new Set([...waiting, ...queues].map(({ vhost }) => vhost))];
    if (vhosts.length === 0 || this.#roster.clock.nowMs() - this.#beganMs < LISTING_LAG_MS) return 0;
    await this.#findObstacles(vhosts);
    const rounds: Work[] = [];
    let room = this.#batch;
    for (const vhost of vhosts.filter((each) => !this.#obstacles.has(each))) {
      const carried = queues.filter((queue) => queue.vhost === vhost).slice(0, room);
      const clients = waiting.filter((each) => each.vhost === vhost).slice(0, room - carried.length);
      const quotas = new Map<string, number>();
      for (const { proxy } of clients) quotas.set(proxy, (quotas.get(proxy) ?? 0) + 1);
      room -= carried.length + clients.length;
      const counts = this.#own.map(
        (queue) => (queue.vhost === vhost && isTemporary(queue) && Number(queue.messages)) || 0,
      );
      const messages = counts.reduce((sum, count) => sum + count, 0);
      const proxies = [...this.#surveys.keys()];
      if (carried.length + clients.length === 0) continue;
      const deadLetters = deadLettersIn(vhost, this.#queues);
      rounds.push({ vhost, proxies, queues: carried, quotas: [...quotas], deadLetters, messages });
    }
    const pausedMs = Math.max(0, ...(await Promise.all(rounds.map((work) => this.#lead(work)))));
    if (pausedMs > 2 * PAUSE_MS) this.#batch = Math.ceil(this.#batch / 2);
    else if (pausedMs < PAUSE_MS && room === 0) this.#batch = Math.min(2 * this.#batch, LARGEST_BATCH);
    return pausedMs;
  }

  async #lead(work: Work): Promise<number> {
    const { pausedMs, problem, carried, failures, broken } = await leadRound(
      this.#contact,
      this.#marks,
      this.#proxies,
      work,
    );
    this.#longestPauseMs = Math.max(this.#longestPauseMs, Math.round(pausedMs));
    // It counts only if the queue is still on the broker at the next look.
    for (const [name, why] of [...carried.map((each) => [each, PUT_BACK] as const), ...failures]) {
      const key = queueKey({ vhost: work.vhost, name });
      this.#failures.set(key, { why, tries: (this.#failures.get(key)?.tries ?? 0) + 1 });
      if (broken.includes(name)) this.#broken.push({ vhost: work.vhost, name, why });
    }
    if (problem === undefined) return pausedMs;
    this.#obstacles.set(work.vhost, problem);
    // Its clients were paused for nothing, which must not become the rule.
    await sleep(this.#roster.clock, 4 * pausedMs);
    return 0;
  }

  /** Whatever publishes and cannot be paused could miss a queue in the moment that it is on neither broker. */
  async #findObstacles(vhosts: readonly string[]): Promise<void> {
    const { outsiders, management } = this.#contact;
    const [{ rows }, parameters, silent] = await Promise.all([
      outsiders.read(0),
      management.list<Parameter>("/parameters"),
      this.#silentLinks(),
    ]);
    const relayed = relayedVhosts(parameters);
    for (const vhost of vhosts) {
      const outsider = rows.find(
        (row) => row.vhost === vhost && (row.publishes || row.protocol !== "AMQP 0-9-1"),
      );
      const link = silent.find((each) => each.vhost === vhost);
      const final = !this.#roster.lone
        ? "temporary queues are carried only in a fleet of one node"
        : outsider
          ? `an outsider may publish to its queues: ${describeOutsider(outsider)}`
          : relayed.includes(vhost)
            ? "a shovel or federation may publish to its queues"
            : undefined;
      const why =
        final ??
        (link &&
          `a proxy at ${link.host} does not answer: is it a sidecar, with no \`sidecars\` login here?`);
      if (final !== undefined) this.#blocked.add(vhost);
      if (why === undefined) this.#obstacles.delete(vhost);
      else this.#obstacles.set(vhost, why);
    }
  }

  async #silentLinks(): ReturnType<typeof listLinks> {
    return (await listLinks(this.#contact.management)).filter(
      ({ proxy }) => !this.#surveys.has(proxy as string),
    );
  }

  async #finish(): Promise<BrokerDrained> {
    const proxies = this.#proxies;
    const used = new Set(this.#used());
    const going = this.#shared.filter((queue) => !queue.durable || used.has(queue));
    const lost = going.map((queue) => ({
      vhost: queue.vhost,
      name: queue.name,
      why:
        this.#failures.get(queueKey(queue))?.why ??
        this.#obstacles.get(queue.vhost) ??
        (this.#broker.alive ? "no client of Warren uses it" : "the broker failed first"),
    }));
    const obstacles = Array.from(this.#obstacles, ([vhost, name]) => inWireForm({ vhost, name }));
    proxies.mark = { ...proxies.mark, state: "drained" };
    const finish = {
      surveyed: [...this.#surveys.keys()],
      obstacles: obstacles.map(({ vhost, name }) => [vhost, name] as const),
      lost: lost.map(inWireForm),
    };
    const answers = [...(await proxies.ask({ step: "finish", round: "", ...finish }, SURVEY_MS)).values()];
    return {
      broker: proxies.mark.address,
      closed: answers.flatMap(({ closed }) => closed),
      stayed: answers.flatMap(({ stayed }) => stayed),
      lost,
      broken: this.#broken,
      away: this.#own.flatMap((queue) =>
        queue.type === "classic" && queue.durable && !queue.exclusive && !going.includes(queue)
          ? { vhost: queue.vhost, name: queue.name }
          : [],
      ),
      unacked: answers.reduce((sum, { unacked }) => sum + unacked, 0),
      silent: [...new Set((await this.#silentLinks().catch(() => [])).map(({ host }) => host))],
      longestPauseMs: this.#longestPauseMs,
    };
  }
}
