import type { Endpoint } from "../host.ts";
import { PROBE_EXCHANGE } from "../own.ts";
import { ByteChannel, ChannelClosed, LoginRefused } from "./byte-channel.ts";

const QUESTION = {
  name: "exchange.delete",
  ticket: 0,
  exchange: PROBE_EXCHANGE,
  ifUnused: false,
  nowait: false,
} as const;
const TIMEOUT_MS = 10_000;
/** A refusal costs the broker a line in its log. */
const REFUSED_PAUSE_MS = 300_000;

/**
 * Asks whether a broker can reach most of its cluster, by deleting an exchange that does not exist. That
 * changes nothing, but RabbitMQ 4 answers only once a majority of the brokers has agreed to it.
 */
export class MajorityProbe {
  readonly #endpoint: Endpoint;
  readonly #answered: () => void;
  readonly #busy = new Set<ByteChannel>();
  #idle: ByteChannel | undefined;
  #refusedAt = -Infinity;

  constructor(endpoint: Endpoint, answered: () => void) {
    this.#endpoint = endpoint;
    this.#answered = answered;
  }

  /** No question waits behind another, since one that went to a lost leader is never answered. */
  async ask(): Promise<void> {
    const { clock } = this.#endpoint.host;
    if (clock.nowMs() - this.#refusedAt < REFUSED_PAUSE_MS) return this.#answered();
    const idle = this.#idle;
    const channel =
      idle ?? new ByteChannel(this.#endpoint, { purpose: "cluster probe", timeoutMs: TIMEOUT_MS });
    this.#idle = undefined;
    this.#busy.add(channel);
    try {
      if (!idle) await channel.open();
      await channel.call(QUESTION, "exchange.delete-ok");
      this.#answered();
      this.#idle ??= channel;
    } catch (error) {
      // A login that may not ask says nothing against the broker.
      if (error instanceof ChannelClosed || error instanceof LoginRefused) {
        this.#refusedAt = clock.nowMs();
        this.#answered();
      }
    }
    this.#busy.delete(channel);
    if (this.#idle !== channel) await channel.close();
  }

  close(): void {
    for (const channel of this.#busy) channel.destroy("the probe has ended");
    void this.#idle?.close();
    this.#idle = undefined;
  }
}
