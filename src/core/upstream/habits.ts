import { findField, stringOf } from "../../amqp/tables.ts";
import { deniedIn, type Dialect, isAtLeast, UNKNOWN, withHeld } from "../../translation/dialect.ts";

/**
 * A node's dialect: what the fleet has read, and what its links have shown. The links matter where the
 * management API is out of reach, or is too old to say what it denies.
 */
export class Habits {
  dialect: Dialect = UNKNOWN;
  private read: Dialect = UNKNOWN;
  private version = "";
  private readonly denied = new Set<string>();

  /** A broker that denies global qos makes it per consumer and says nothing, so a 4.x that is unread may. */
  get lacksGlobalQos(): boolean {
    const { broker } = this.dialect;
    return broker.denied.includes("global_qos") || (!this.read.broker.version && isAtLeast(broker, 4));
  }

  /** Whether a direct reply uses up a delivery tag. */
  get numbersReplies(): boolean {
    return isAtLeast(this.dialect.broker, 4, 2);
  }

  /** Whether a consumer's timeout cancels it and keeps its channel. */
  get cancelsOnTimeout(): boolean {
    return isAtLeast(this.dialect.broker, 4, 3);
  }

  setRead(dialect: Dialect): void {
    this.read = dialect;
    this.combine();
  }

  /** The queue is no longer as it was read. Names are text. */
  forget(vhost: string, queue: string): void {
    this.setRead(withHeld(this.read, vhost, queue));
  }

  greeted(serverProperties: Buffer): void {
    const field = findField(serverProperties, "version");
    const version = field ? stringOf(field) : "";
    if (version === this.version) return;
    this.version = version;
    this.combine();
  }

  /** Takes note of why the node closed a link. True if that declare now has a form that the node permits. */
  learnFrom(replyText: string): boolean {
    const feature = deniedIn(replyText);
    if (feature === undefined) return false;
    this.denied.add(feature);
    this.combine();
    return true;
  }

  private combine(): void {
    const { broker, vhosts } = this.read;
    const denied = [...new Set([...broker.denied, ...this.denied])];
    this.dialect = { broker: { ...broker, version: broker.version || this.version, denied }, vhosts };
  }
}
