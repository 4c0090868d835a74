import { type Method, PUBLISH, idOf } from "../../amqp/methods.ts";
import { passiveExchange } from "../../amqp/passive.ts";
import { Refusal, refuse } from "../../amqp/refusal.ts";
import { shortStringAt } from "../../amqp/text.ts";
import { askHome } from "./ask.ts";
import type { Task } from "../upstream/call.ts";
import { blaming } from "./blame.ts";
import type { Channel } from "./channel.ts";
import type { Settlement } from "../consume/deliveries.ts";
import { TRANSACTION_BYTES } from "../limits.ts";
import { EXCHANGE_OFFSET } from "../publish/placement.ts";
import type { Publish } from "../upstream/publish.ts";

/** A lane in confirm mode cannot be transactional, so the proxy holds a transaction until its commit. */
export class Transaction {
  readonly settlements: Settlement[] = [];
  private readonly channel: Channel;
  private publishes: Publish[] = [];
  private sizeBytes = 0;
  private readonly checkedExchanges = new Set<string>();

  constructor(channel: Channel) {
    this.channel = channel;
  }

  /** A missing exchange fails the channel now, as on RabbitMQ, and not halfway through the commit. */
  *add(publish: Publish): Task {
    // Or its read buffer would count as held, and could pause the client ahead of its commit.
    publish.detach();
    if (this.sizeBytes + publish.costBytes > TRANSACTION_BYTES) {
      refuse("PRECONDITION_FAILED", `transaction is larger than ${TRANSACTION_BYTES} bytes`, PUBLISH);
    }
    const exchange = shortStringAt(publish.bytes, publish.start + EXCHANGE_OFFSET);
    if (exchange !== "" && !this.checkedExchanges.has(exchange)) {
      yield* blaming(PUBLISH, askHome(this.channel, passiveExchange(exchange)));
      this.checkedExchanges.add(exchange);
    }
    this.publishes.push(publish);
    this.sizeBytes += publish.costBytes;
    this.channel.client.account.stored.add(publish.costBytes);
  }

  /** Acks go after the publishes are confirmed: a failure in between repeats work, and loses none. */
  *commit(): Task<Method | undefined> {
    const { client, publisher, deliveries } = this.channel;
    publisher.sawNack = false;
    client.hold(this.sizeBytes);
    for (const publish of this.takePublishes()) publisher.accept(publish);
    while (publisher.pending > 0) yield;
    if (this.channel.failure) throw new Refusal(this.channel.failure);
    if (publisher.hasAbandoned) return undefined;
    for (const { delivery, disposition } of inRuns(this.settlements.splice(0)))
      deliveries.finish(delivery, disposition);
    if (publisher.sawNack) refuse("PRECONDITION_FAILED", "partial tx completion", idOf("tx.commit"));
    return { name: "tx.commit-ok" };
  }

  rollback(): void {
    this.takePublishes();
    this.channel.deliveries.unacked.restore(
      this.settlements.splice(0).map(({ tag, delivery }) => [tag, delivery]),
    );
  }

  private takePublishes(): Publish[] {
    const { publishes } = this;
    this.channel.client.account.stored.add(-this.sizeBytes);
    this.publishes = [];
    this.sizeBytes = 0;
    this.checkedExchanges.clear();
    return publishes;
  }
}

/** RabbitMQ commits requeues that follow each other as one, so those come again in their first order. */
function inRuns(settlements: readonly Settlement[]): Settlement[] {
  const requeues = ({ disposition }: Settlement): boolean => disposition.endsWith("requeue");
  const runs: Settlement[][] = [];
  for (const settlement of settlements) {
    const run = runs.at(-1);
    if (run && requeues(run[0]!) && requeues(settlement)) run.push(settlement);
    else runs.push([settlement]);
  }
  return runs.flatMap((run) => run.sort((a, b) => a.tag - b.tag));
}
