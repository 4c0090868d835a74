import { reason } from "../../amqp/refusal.ts";
import type { Client } from "../client/client.ts";
import type { Consumer } from "../consume/consumer.ts";
import type { Origin } from "../host.ts";
import { BACKGROUND_LOGINS, MOVE_RETRY_MS, REST_MS } from "../limits.ts";
import type { Task } from "../upstream/call.ts";
import { Link, type LinkLogin, type LinkOwner, type Session } from "../upstream/link.ts";

export const NOT_READING = "it does not read what it is sent";

export function consumersOf(client: Client): Consumer[] {
  return [...client.channels].flatMap(({ consumers }) => consumers.all);
}

/** Those whose queue may be deleted as soon as they leave it. */
export function pinnedOf(client: Client): Consumer[] {
  // A consumer learns of a change in the catalog a moment late.
  const isAutoDelete = (queue: string): boolean =>
    client.hub.catalog.queue(client.vhost, queue)?.autoDelete === true;
  return consumersOf(client).filter(
    ({ isPinned, takesReplies, queue }) => !takesReplies && (isPinned || isAutoDelete(queue)),
  );
}

export function isAtRest({ channels }: Client): boolean {
  return [...channels].every(({ isBusy }) => !isBusy);
}

/**
 * One client's way off a drained broker. It owns the new link until the client switches to that, and then the old one
 * until nothing more is due on it.
 */
export class ClientMove implements LinkOwner {
  readonly client: Client;
  readonly from: Link;
  hasSwitched = false;
  /** Its queues have not been checked since the broker stopped. */
  mayBeMissing = true;
  /** Rounds in which its queues could not be carried, and the last reason for that. */
  tries = 0;
  problem = "its commands did not come to rest";
  private to: Link | undefined;
  private loginKey = "";
  private retryAtMs = 0;

  constructor(client: Client, from: Link) {
    this.client = client;
    this.from = from;
  }

  get login(): LinkLogin | undefined {
    return this.client.login;
  }

  get session(): Session | undefined {
    return this.client.session;
  }

  get origin(): Origin {
    return this.client.origin;
  }

  /** The new link, once it can be used. */
  get target(): Link | undefined {
    const { to } = this;
    return to?.stage === "open" && !to.isInDoubt && !to.broker.isDrained ? to : undefined;
  }

  get isDue(): boolean {
    const { client, from } = this;
    return from.broker.isDrained && client.isRunning && client.links.usable(from.node) === from;
  }

  /** Publishers must wait while it moves. */
  get needsRound(): boolean {
    return this.client.owned.hasExclusive || pinnedOf(this.client).length > 0;
  }

  get maySwitchAlone(): boolean {
    const { client } = this;
    return !!this.target && !client.pausedBy && client.hub.nowMs >= this.retryAtMs && !this.needsRound;
  }

  get isBusy(): boolean {
    return this.hasSwitched && this.from.stage !== "gone";
  }

  get awaitsReply(): boolean {
    return this.from.allLanes.some((lane) => lane.awaitsReply(this.client.hub.nowMs));
  }

  /** Before the switch. */
  prepare(): void {
    const { client, from, to } = this;
    const { hub } = client;
    const { node } = from;
    if (client.linksPaused && this.target) this.problem = NOT_READING;
    if (to && (to.broker.isDrained || this.loginKey !== client.login!.key)) to.drop("it is out of date");
    else if (to) to.tick();
    else if (!node.brokers.hasUndrained) this.problem = "no other broker answers";
    else if (hub.nowMs >= this.retryAtMs && node.logins < BACKGROUND_LOGINS) {
      this.loginKey = client.login!.key;
      this.to = new Link(hub, node, this, from.broker);
    }
  }

  /** After the switch. */
  tend(): void {
    const { from, client } = this;
    if (from.stage === "gone") return;
    from.wire.setPaused(client.linksPaused && from.stage === "open");
    if (from.node.mode === "down") from.drop("node failed");
    else if (from.laneCount === 0) from.close();
    from.tick();
  }

  *switchAlone(): Task {
    const { client } = this;
    const { host } = client.hub;
    const untilMs = host.clockMs() + REST_MS;
    client.pausedBy = this;
    while (client.pausedBy === this && !isAtRest(client) && host.clockMs() < untilMs) yield;
    // A round has taken the pause over.
    if (client.pausedBy !== this) return;
    if (this.isDue && this.target && isAtRest(client) && !this.needsRound) this.switchOver();
    this.retryAtMs = client.hub.nowMs + MOVE_RETRY_MS;
    client.pausedBy = undefined;
    client.wake();
  }

  /** The client must be at rest. Its consumers follow by themselves. */
  switchOver(): void {
    const { client, from } = this;
    client.links.replace(this.to!);
    from.owner = this;
    this.to = undefined;
    this.hasSwitched = client.hasMoved = true;
    for (const channel of client.channels) channel.leave(from.node);
    client.wake();
  }

  /** Ends the link that it owns. */
  drop(): void {
    (this.hasSwitched ? this.from : this.to)?.drop("its move has ended");
  }

  linkLost(link: Link, _reason: unknown, cause: string): void {
    const { client } = this;
    if (!this.hasSwitched) {
      this.to = undefined;
      this.problem = `no other broker took its connection (${cause})`;
      this.retryAtMs = client.hub.nowMs + MOVE_RETRY_MS;
      return;
    }
    const isUnacked = [...client.channels].some(({ consumers }) =>
      link.allLanes.some((lane) =>
        [...consumers.on(lane).values()].some(
          ({ place }) => place.consumer.noAck && !place.consumer.takesReplies,
        ),
      ),
    );
    if (isUnacked || this.awaitsReply)
      client.dismiss(reason("CONNECTION_FORCED", "a drained broker failed with messages on their way to it"));
  }

  canDoWithout(): boolean {
    return true;
  }

  linkChanged(): void {}

  linkRead(): void {
    this.client.applyPressure();
  }

  wake(): void {
    this.client.links.wake();
  }

  broken(error: unknown): void {
    this.client.broken(error);
  }
}
