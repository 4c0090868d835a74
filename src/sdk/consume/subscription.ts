import type { Connector } from "../connection/connector.ts";
import { Dispatcher, type Feed, type Host } from "./dispatcher.ts";
import { WarrenError } from "../base/errors.ts";
import { ABORT_GRACE_MS, FAREWELL_MS, MAX_BACKOFF_MS } from "../base/limits.ts";
import { consumerNeeds } from "../base/routes.ts";
import type { Session } from "../connection/session.ts";
import { closeTimeoutMs, type ConsumerSettings } from "../settings.ts";
import { refusal } from "../connection/topology.ts";
import type { CloseOptions, Consumer, Handler } from "../base/types.ts";
import { backoffMs, onAbort, pause, settlesWithin } from "../base/waits.ts";

/** One `basic.consume`, on a channel of its own. */
interface Attachment extends Feed {
  /** Never rejects. */
  readonly interrupted: Promise<WarrenError>;
  cancel(): void;
  /** The round trip shows that the broker has read every ack. */
  close(): Promise<unknown>;
}

/** Keeps a consumer on its queue, through lost connections, closed channels and a deleted queue. */
export class Subscription<Body> implements Consumer {
  readonly queue: string;
  readonly #settings: ConsumerSettings<Body>;
  readonly #connector: Connector;
  readonly #host: Host;
  readonly #dispatcher: Dispatcher<Body>;
  readonly #onClosed: () => void;
  readonly #closing = new AbortController();
  #attachment: Attachment | undefined;
  #closed: Promise<void> | undefined;

  constructor(
    settings: ConsumerSettings<Body>,
    handler: Handler<Body>,
    connector: Connector,
    host: Host,
    onClosed: () => void,
  ) {
    this.queue = settings.queue;
    this.#settings = settings;
    this.#connector = connector;
    this.#host = host;
    this.#dispatcher = new Dispatcher(settings, handler, host);
    this.#onClosed = onClosed;
  }

  get active(): boolean {
    return this.#attachment !== undefined && !this.#attachment.stopped.aborted;
  }

  get running(): number {
    return this.#dispatcher.running;
  }

  /** Resolves at the first attachment. Until then a refusal is the caller's mistake, and is final. */
  async start(timeoutMs: number): Promise<void> {
    const first = new Promise<void>((resolve, reject) => {
      onAbort(this.#closing.signal, () => reject(new WarrenError("CLOSED", "the client is closed")));
      this.#keepAttached(resolve).catch(reject);
    });
    try {
      if (await settlesWithin(first, timeoutMs)) return await first;
      const why = this.#connector.problem?.message ?? "the broker did not answer";
      throw new WarrenError("TIMEOUT", `could not consume "${this.queue}" in ${timeoutMs} ms: ${why}`);
    } catch (error) {
      await this.close({ timeout: 0 });
      throw error;
    }
  }

  async close(options: CloseOptions = {}): Promise<void> {
    const timeoutMs = closeTimeoutMs(options);
    this.#closed ??= this.#close();
    // Each caller's own deadline holds, so a second close can hurry the first.
    if (await settlesWithin(this.#closed, timeoutMs)) return;
    this.#dispatcher.abortRuns();
    // Until its handler has stopped, a message should not reach another consumer.
    await settlesWithin(this.#dispatcher.idle(), ABORT_GRACE_MS + 100);
    await this.#attachment?.close();
    this.#onClosed();
  }

  async #close(): Promise<void> {
    this.#closing.abort();
    this.#attachment?.cancel();
    await this.#dispatcher.idle();
    await this.#attachment?.close();
    this.#onClosed();
  }

  async #keepAttached(onAttached: () => void): Promise<void> {
    const { signal } = this.#closing;
    const { queue } = this;
    let hasAttached = false;
    for (let failures = 0; ; await pause(backoffMs(failures++), signal)) {
      const session = await this.#connector.whenOpen(signal);
      if (!session) return;
      const startedMs = performance.now();
      let error: WarrenError;
      try {
        const attachment = await this.#attach(session);
        if (signal.aborted) return;
        hasAttached = true;
        onAttached();
        this.#host.report({ type: "consuming", queue });
        error = await attachment.interrupted;
      } catch (caught) {
        if (!session.alive) error = await session.ended;
        else error = caught instanceof WarrenError ? caught : refusal(`a consumer on "${queue}"`, caught);
        if (!hasAttached && session.alive) throw error;
      }
      if (signal.aborted) return;
      this.#host.report({ type: "consumer-interrupted", queue, error });
      await this.#attachment?.close();
      if (performance.now() - startedMs > MAX_BACKOFF_MS) failures = 0;
    }
  }

  async #attach(session: Session): Promise<Attachment> {
    const { queue, topics, prefetch } = this.#settings;
    const nowMs = performance.now();
    await session.topology.ensure(consumerNeeds(queue, topics), nowMs, nowMs);
    const channel = await session.channel();
    const closed = new AbortController();
    const stopped = new AbortController();
    const end = (): void => {
      stopped.abort();
      closed.abort();
    };
    let interrupt!: (error: WarrenError | Promise<WarrenError>) => void;
    let consumerTag: string | undefined;
    let closing: Promise<unknown> | undefined;
    const attachment: Attachment = {
      ack: (delivered) => {
        if (closed.signal.aborted) return;
        try {
          channel.ack(delivered);
        } catch {
          // amqplib is closing the channel over a protocol error, and the message will come again.
        }
      },
      frameMaxBytes: session.frameMaxBytes,
      closed: closed.signal,
      stopped: stopped.signal,
      interrupted: new Promise((resolve) => (interrupt = resolve)),
      cancel: () => {
        if (!stopped.signal.aborted && consumerTag) channel.cancel(consumerTag).catch(() => {});
        stopped.abort();
      },
      close: () => {
        if (!closed.signal.aborted) closing = settlesWithin(session.call(channel.close()), FAREWELL_MS);
        end();
        return closing ?? Promise.resolve();
      },
    };
    channel.on("error", (error: unknown) => interrupt(refusal(`the consumer on "${queue}"`, error)));
    channel.on("close", () => {
      // Only a connection that is closing takes a channel with it unasked and without an error.
      if (!closed.signal.aborted) interrupt(session.ended);
      end();
    });
    this.#attachment = attachment;
    if (!this.#closing.signal.aborted) await session.call(channel.prefetch(prefetch));
    if (this.#closing.signal.aborted) {
      await attachment.close();
      return attachment;
    }
    const consuming = channel.consume(queue, (delivered) => {
      if (delivered) return this.#dispatcher.accept(attachment, delivered);
      stopped.abort();
      interrupt(
        new WarrenError("REFUSED", `the broker cancelled the consumer: "${queue}" may have been deleted`),
      );
    });
    ({ consumerTag } = await session.call(consuming));
    return attachment;
  }
}
