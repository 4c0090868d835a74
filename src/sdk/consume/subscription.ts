import { integer } from "../base/checks.ts";
import { WarrenError } from "../base/errors.ts";
import { ABORT_GRACE_MS, FAREWELL_MS, MAX_BACKOFF_MS, MAX_PREFETCH, SHORT_PAUSE_MS } from "../base/limits.ts";
import { suspectQueueOf } from "../base/routes.ts";
import type { CloseOptions, Consumer, Handler } from "../base/types.ts";
import { backoffMs, onAbort, pause, pauseUntil, settlesWithin } from "../base/waits.ts";
import type { Connector } from "../connection/connector.ts";
import type { Session } from "../connection/session.ts";
import { refusal } from "../connection/topology.ts";
import { Attachment } from "./attachment.ts";
import { Delivery, type Host } from "./delivery.ts";
import { Dispatcher } from "./dispatcher.ts";
import { closeTimeoutMs, type ConsumerSettings } from "./settings.ts";
import { Suspects } from "./suspects.ts";

/** Keeps a consumer on its queue, through lost connections, closed channels and a deleted queue. */
export class Subscription<Body> implements Consumer {
  readonly queue: string;
  readonly #settings: ConsumerSettings<Body>;
  readonly #connector: Connector;
  readonly #host: Host;
  readonly #dispatcher: Dispatcher<Body>;
  readonly #closing = new AbortController();
  #prefetch: number;
  #feed: Attachment | undefined;
  #suspects: Suspects | undefined;
  #resume: (() => void) | undefined;
  /** Why the latest try to attach failed. */
  #problem: WarrenError | undefined;
  #closed: Promise<unknown> | undefined;

  constructor(settings: ConsumerSettings<Body>, handler: Handler<Body>, connector: Connector, host: Host) {
    this.queue = settings.queue;
    this.#settings = settings;
    this.#connector = connector;
    this.#host = host;
    this.#dispatcher = new Dispatcher(settings, handler, host);
    host.consumers.add(this);
    this.#prefetch = settings.prefetch;
  }

  get active(): boolean {
    return !this.paused && this.#feed?.stopped.aborted === false;
  }

  get running(): number {
    return this.#dispatcher.running;
  }

  get paused(): boolean {
    return this.#dispatcher.paused !== undefined;
  }

  get #isSingle(): boolean {
    return Boolean(this.#settings.queueArguments?.["x-single-active-consumer"]);
  }

  /** Resolves at the first attachment. Until then a refusal is the caller's mistake, and is final. */
  async start(timeoutMs: number): Promise<void> {
    const first = new Promise<void>((resolve, reject) => {
      onAbort(this.#closing.signal, () => reject(new WarrenError("CLOSED", "the client is closed")));
      this.#keepAttached(resolve).catch(reject);
    });
    try {
      if (await settlesWithin(first, timeoutMs)) return await first;
      const why = (this.#connector.problem ?? this.#problem)?.message ?? "the broker did not answer";
      throw new WarrenError("TIMEOUT", `could not consume "${this.queue}" in ${timeoutMs} ms: ${why}`);
    } catch (error) {
      await this.close({ timeout: 0 });
      throw error;
    }
  }

  /** Messages with a key stay in hand, since a quorum queue may put what it gets back behind newer ones. */
  pause(): void {
    const dispatcher = this.#dispatcher;
    if (dispatcher.paused) return;
    const resumed = (dispatcher.paused = new Promise((resolve) => (this.#resume = resolve)));
    void pauseUntil(resumed, this.#closing.signal, SHORT_PAUSE_MS).then(() => {
      if (dispatcher.paused === resumed && !dispatcher.holdsKeys) this.#feed?.stop();
    });
  }

  resume(): void {
    this.#dispatcher.paused = undefined;
    this.#resume?.();
  }

  async setPrefetch(prefetch: number): Promise<void> {
    this.#prefetch = integer("prefetch", prefetch, 1, MAX_PREFETCH);
    // A new consumer on this channel would let one that stands by begin, ahead of what is in hand.
    if (this.#isSingle) this.#feed?.stop();
    // If this fails the channel has closed, and the next one takes the new value.
    else await this.#feed?.consume(prefetch).catch(() => {});
  }

  async close(options: CloseOptions = {}): Promise<void> {
    const timeoutMs = closeTimeoutMs(options);
    this.#closing.abort();
    this.#closed ??= this.#detach().then(() => this.#host.consumers.delete(this));
    // Each caller's own deadline holds, so a second close can hurry the first.
    if (await settlesWithin(this.#closed, timeoutMs)) return;
    this.#dispatcher.abortRuns();
    // Until its handler has stopped, a message should not reach another consumer.
    if (await settlesWithin(this.#dispatcher.idle(), ABORT_GRACE_MS + 100))
      await settlesWithin(this.#closed, FAREWELL_MS);
    await this.#feed?.close();
    this.#host.consumers.delete(this);
  }

  /** Finishes the running handlers, and gives the rest back. */
  async #detach(): Promise<void> {
    const [feed, suspects] = [this.#feed, this.#suspects];
    feed?.stop();
    await this.#dispatcher.idle();
    await suspects?.release();
    await feed?.close();
  }

  async #keepAttached(onFirst: () => void): Promise<void> {
    const { signal } = this.#closing;
    const { queue } = this;
    let hasAttached = false;
    const onAttached = (): void => {
      hasAttached = true;
      onFirst();
      this.#host.report({ type: "consuming", queue });
    };
    for (let failures = 0; ;) {
      while (this.paused && !signal.aborted) await pauseUntil(this.#dispatcher.paused, signal);
      const session = await this.#connector.whenOpen(signal);
      if (!session) return;
      const startedMs = performance.now();
      let error: WarrenError | undefined;
      try {
        error = await this.#attend(session, onAttached);
      } catch (caught) {
        if (!session.alive) error = await session.ended;
        else error = caught instanceof WarrenError ? caught : refusal(`a consumer on "${queue}"`, caught);
        if (!hasAttached && session.alive) throw error;
      }
      if (signal.aborted) return;
      if (!error) {
        await this.#detach();
        continue;
      }
      this.#problem = error;
      this.#host.report({ type: "consumer-interrupted", queue, error });
      await this.#feed?.close();
      if (performance.now() - startedMs > MAX_BACKOFF_MS) failures = 0;
      await pause(backoffMs(failures++), signal);
    }
  }

  /** Consumes on one channel. Resolves to why that ended, or to nothing after a pause or a close. */
  async #attend(session: Session, onAttached: () => void): Promise<WarrenError | undefined> {
    const { queue, needs } = this.#settings;
    const nowMs = performance.now();
    await session.topology.ensure(needs, nowMs, nowMs);
    const hasAny = async (): Promise<boolean> => (await session.topology.depthOf(suspectQueueOf(queue))) > 0;
    const hasSuspects = !this.#isSingle && (await hasAny());
    const feed = new Attachment(session, await session.channel(), queue);
    if (this.#closing.signal.aborted || this.paused) return feed.close().then(() => undefined);
    const suspects = (this.#suspects = new Suspects(
      this.#settings,
      feed,
      this.#host,
      this.#dispatcher,
      hasAny,
    ));
    this.#feed = feed;
    if (hasSuspects) {
      onAttached();
      // Nothing else is taken meanwhile, so a crash counts against no other message.
      await pauseUntil(suspects.resume(), feed.stopped);
    }
    await feed.consume(this.#prefetch, (delivered) => suspects.screen(new Delivery(feed, delivered, queue)));
    if (!hasSuspects && !this.#closing.signal.aborted) onAttached();
    return feed.ended;
  }
}
