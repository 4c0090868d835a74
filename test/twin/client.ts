import { setTimeout as sleep } from "node:timers/promises";
import { type ChannelModel, connect } from "amqplib";

const RECONNECT_MS = 100;
const CONNECT_TIMEOUT_MS = 5000;

/** Sets a new connection up. `fail` ends it, as an application does on a cancel or a channel's error. */
export type Setup = (connection: ChannelModel, fail: (why: unknown) => void) => Promise<unknown>;

/** A client that reconnects at once, and keeps what befell it. */
export class Client {
  /** Each time that a connection which was set up ended against its will. */
  readonly closes: { atMs: number; why: string }[] = [];
  readonly openedAtMs: number[] = [];
  longestWaitMs = 0;
  lastError = "";
  isReady = false;
  #progressAtMs: number | undefined;
  #stopped = false;
  #end: (why: unknown) => void = () => {};

  constructor(readonly name: string) {}

  /** It got a confirm, a delivery or a reply. */
  progressed() {
    const now = performance.now();
    this.longestWaitMs = Math.max(this.longestWaitMs, now - (this.#progressAtMs ?? now));
    this.#progressAtMs = now;
  }

  /** The waits before this were for the others to be set up. */
  startTiming() {
    this.longestWaitMs = 0;
    this.#progressAtMs &&= performance.now();
  }

  async connect(url: string) {
    const options = {
      noDelay: true,
      timeout: CONNECT_TIMEOUT_MS,
      clientProperties: { connection_name: this.name },
    };
    return (await connect(url, options)).on("error", () => {});
  }

  async run(url: string, setup: Setup) {
    for (; !this.#stopped; await sleep(RECONNECT_MS)) {
      const ended = new Promise((resolve) => (this.#end = resolve));
      const end = this.#end;
      const connection = await this.connect(url).catch(end);
      connection?.on("close", end);
      let isOver = false;
      const ready = () => {
        this.isReady ||= !isOver;
        if (!isOver) this.openedAtMs.push(performance.now());
      };
      if (connection) setup(connection, end).then(ready, end);
      this.lastError = String(await ended);
      isOver = true;
      if (this.isReady && !this.#stopped) this.closes.push({ atMs: performance.now(), why: this.lastError });
      this.isReady = false;
      if (connection) connection.close().catch(() => {});
    }
  }

  stop() {
    this.#stopped = true;
    this.#end("stopped");
  }
}
