import { connect, createServer, type Socket } from "node:net";
import { listen } from "../../src/support/listen.ts";
import { ADMIN, onCleanup, type Rabbit, reservePort } from "../support/index.ts";

/** The way to one port. */
class Way {
  /** Hears all that is sent. */
  onSent = (_chunk: Buffer) => {};
  #mode: "open" | "cut" | "refused" = "open";
  #lateMs = 0;
  #fatal: { bytes: Buffer; other?: Way } | undefined;
  #waiting: (() => Promise<unknown>)[] | undefined;
  readonly #sockets = new Set<Socket>();
  readonly #held: (() => void)[] = [];

  /** Nothing passes and nothing is said, as on a cut cable. What was sent arrives after `heal`. */
  cut() {
    this.#mode = "cut";
  }

  /** Breaks every connection and each new one, as a dead process would. */
  refuse() {
    this.#mode = "refused";
    this.breakSockets();
  }

  /** As `refuse`, from the moment that these bytes are sent. They do not arrive. `other` breaks with it. */
  refuseAt(bytes: Buffer, other?: Way) {
    this.#fatal = { bytes, other };
  }

  /** New connections take until `releaseNew`, and the open ones go on. */
  holdNew() {
    this.#waiting = [];
  }

  /** Resolves once those that waited have done their work and closed. */
  async releaseNew() {
    const waiting = this.#waiting!;
    this.#waiting = undefined;
    await Promise.all(waiting.map((release) => release()));
  }

  /** Makes every answer late. */
  delay(lateMs: number) {
    this.#lateMs = lateMs;
  }

  breakSockets() {
    for (const socket of this.#sockets) socket.destroy();
  }

  heal() {
    this.#mode = "open";
    for (const action of this.#held.splice(0)) action();
  }

  async serve(target: number) {
    const server = createServer({ noDelay: true, allowHalfOpen: true }, (near) => {
      if (this.#mode === "refused") return near.on("error", () => {}).resetAndDestroy();
      const far = connect({ host: "127.0.0.1", port: target, noDelay: true, allowHalfOpen: true });
      const closed = new Promise((resolve) => far.once("close", resolve));
      const release = () => {
        this.#pass(near, far, false);
        this.#pass(far, near, true);
        return closed;
      };
      if (this.#waiting) this.#waiting.push(release);
      else void release();
    });
    const { port } = await listen(server, { host: "127.0.0.1", port: await reservePort() });
    onCleanup(() => {
      server.close();
      this.breakSockets();
    });
    return port;
  }

  #whenOpen(action: () => void) {
    if (this.#mode === "cut") this.#held.push(action);
    else action();
  }

  #pass(from: Socket, to: Socket, isAnswer: boolean) {
    const forward = (action: () => void) =>
      isAnswer && this.#lateMs > 0
        ? setTimeout(() => this.#whenOpen(action), this.#lateMs)
        : this.#whenOpen(action);
    this.#sockets.add(from);
    from.on("data", (chunk) => {
      if (!isAnswer) this.onSent(chunk);
      if (!isAnswer && this.#fatal && chunk.includes(this.#fatal.bytes)) {
        this.#fatal.other?.refuse();
        this.#fatal = undefined;
        return this.refuse();
      }
      from.pause();
      forward(() => to.write(chunk, () => from.resume()));
    });
    from.on("end", () => forward(() => to.end()));
    from.on("error", () => {});
    from.on("close", () => {
      this.#sockets.delete(from);
      forward(() => to.end(() => to.destroy()));
    });
  }
}

/** Stands between a proxy and a node, so that the node can be away without the seconds that a boot takes. */
export class Relay {
  readonly amqp = new Way();
  readonly api = new Way();
  entry!: { name: string; url: string; management: string };

  static async to(node: Rabbit) {
    const relay = new Relay();
    const amqp = await relay.amqp.serve(node.port);
    const management = await relay.api.serve(Number(new URL(node.managementUrl).port));
    relay.entry = {
      name: node.name,
      url: `amqp://${ADMIN.username}:${ADMIN.password}@127.0.0.1:${amqp}`,
      management: `http://127.0.0.1:${management}`,
    };
    return relay;
  }

  cut() {
    for (const way of [this.amqp, this.api]) way.cut();
  }

  refuse() {
    for (const way of [this.amqp, this.api]) way.refuse();
  }

  delay(lateMs: number) {
    for (const way of [this.amqp, this.api]) way.delay(lateMs);
  }

  breakSockets() {
    for (const way of [this.amqp, this.api]) way.breakSockets();
  }

  heal() {
    for (const way of [this.amqp, this.api]) way.heal();
  }
}
