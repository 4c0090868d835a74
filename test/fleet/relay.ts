import { connect, createServer, type Socket } from "node:net";
import { listen } from "../../src/support/listen.ts";
import { ADMIN, onCleanup, type Rabbit, reservePort } from "../support/index.ts";

type Mode = "open" | "cut" | "refused";

/** Stands between a proxy and a node, so that the node can be away without the seconds that a boot takes. */
export class Relay {
  #mode: Mode = "open";
  readonly #sockets = new Set<Socket>();
  readonly #held: (() => void)[] = [];
  entry!: { name: string; url: string; management: string };

  static async to(node: Rabbit) {
    const relay = new Relay();
    const amqp = await relay.#serve(node.port);
    const management = await relay.#serve(Number(new URL(node.managementUrl).port));
    relay.entry = {
      name: node.name,
      url: `amqp://${ADMIN.username}:${ADMIN.password}@127.0.0.1:${amqp}`,
      management: `http://127.0.0.1:${management}`,
    };
    return relay;
  }

  /** Nothing passes and nothing is said, as on a cut cable. What was sent arrives after `heal`. */
  cut() {
    this.#mode = "cut";
  }

  /** Breaks every connection and each new one, as a dead process would. */
  refuse() {
    this.#mode = "refused";
    this.breakSockets();
  }

  breakSockets() {
    for (const socket of this.#sockets) socket.destroy();
  }

  heal() {
    this.#mode = "open";
    for (const action of this.#held.splice(0)) action();
  }

  #whenOpen(action: () => void) {
    if (this.#mode === "cut") this.#held.push(action);
    else action();
  }

  async #serve(target: number) {
    const server = createServer({ noDelay: true, allowHalfOpen: true }, (near) => {
      if (this.#mode === "refused") return near.on("error", () => {}).resetAndDestroy();
      const far = connect({ host: "127.0.0.1", port: target, noDelay: true, allowHalfOpen: true });
      this.#pass(near, far);
      this.#pass(far, near);
    });
    const { port } = await listen(server, { host: "127.0.0.1", port: await reservePort() });
    onCleanup(() => {
      server.close();
      this.breakSockets();
    });
    return port;
  }

  #pass(from: Socket, to: Socket) {
    this.#sockets.add(from);
    from.on("data", (chunk) => {
      from.pause();
      this.#whenOpen(() => to.write(chunk, () => from.resume()));
    });
    from.on("end", () => this.#whenOpen(() => to.end()));
    from.on("error", () => {});
    from.on("close", () => {
      this.#sockets.delete(from);
      this.#whenOpen(() => to.end(() => to.destroy()));
    });
  }
}
