/** Whether anything still reaches a drained node past Warren, which switching the node off would cut off. */

import { queueKey } from "../../support/queue-key.ts";
import { abridge } from "../../support/text.ts";
import { describeOutsider } from "../outsider-text.ts";
import { isOwnQueue } from "../own.ts";
import { LIST_FRESH_MS, readVisits } from "../rabbit/outsiders.ts";
import type { Contact } from "../record/member.ts";
import { describeQueue } from "./site.ts";

/** RabbitMQ renews its statistics every 5 s. */
const QUIET_MS = 6000;
/** Until this long after a handover, a count may rise by what the proxies published before it. */
const OWN_PUBLISHES_MS = 12_000;
const NAMED = 3;

/** Those of the node's outsiders whose vhost is asked about. */
export async function whyOutsidersHold(
  { outsiders }: Contact,
  isAsked: (vhost: string) => boolean,
): Promise<string | undefined> {
  const rows = (await outsiders.read(LIST_FRESH_MS)).rows.filter(({ vhost }) => isAsked(vhost));
  const names = abridge(rows.map(describeOutsider), NAMED).join("; ");
  return names ? `it waits for clients that bypass Warren, ${names}` : undefined;
}

/** Watches a node that has been handed over for the publishes and polls of connections too brief to be listed. */
export class BriefVisits {
  readonly #contact: Contact;
  readonly #beganAtMs: number;
  #counts: Map<string, number> | undefined;
  #roseAtMs: number;
  #problem: string | undefined;

  constructor(contact: Contact) {
    this.#contact = contact;
    this.#beganAtMs = this.#roseAtMs = contact.host.clock.nowMs();
  }

  async look(
    isAsked: (vhost: string) => boolean,
  ): Promise<{ isQuiet: boolean; problem: string | undefined }> {
    const { management, host } = this.#contact;
    const askedAtMs = host.clock.nowMs();
    const all = await readVisits(management);
    const queues = all.filter(({ vhost, name }) => isAsked(vhost) && !isOwnQueue(name));
    const risen = queues.filter((queue) => queue.count > (this.#counts?.get(queueKey(queue)) ?? 0));
    this.#counts = new Map(queues.map((queue) => [queueKey(queue), queue.count]));
    if (risen.length > 0) this.#roseAtMs = host.clock.nowMs();
    if (risen.length > 0 && askedAtMs - this.#beganAtMs > OWN_PUBLISHES_MS) {
      const names = abridge(risen.map(describeQueue), NAMED).join(", ");
      this.#problem = `clients that bypass Warren still publish to or poll ${names}`;
    }
    // A client that has been seen may be one that comes only now and then.
    const isQuiet = askedAtMs - this.#roseAtMs > (this.#problem ? 5 * QUIET_MS : QUIET_MS);
    if (isQuiet) this.#problem = undefined;
    return { isQuiet, problem: this.#problem };
  }
}
