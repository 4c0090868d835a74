import { connect, createServer, type Socket } from "node:net";
import { listen } from "../../src/support/listen.ts";
import { nodeEntry, onCleanup, type Rabbit, reservePort, until } from "../support/index.ts";

class RelayedLink {
  /** The start of what the proxy sent, which holds the client's properties. */
  greeting = "";
  /** What may still pass from the node before the link breaks. */
  breakAfterBytes = Infinity;

  constructor(
    readonly near: Socket,
    readonly far: Socket,
  ) {
    near.on("data", (chunk: Buffer) => {
      if (this.greeting.length < 1024) this.greeting += chunk.toString("latin1", 0, 1024);
      far.write(chunk);
    });
    far.on("data", (chunk: Buffer) => {
      near.write(chunk.subarray(0, this.breakAfterBytes));
      this.breakAfterBytes -= chunk.length;
      if (this.breakAfterBytes <= 0) this.break();
    });
    for (const socket of [near, far]) socket.on("error", () => {}).on("close", () => this.break());
  }

  get open() {
    return this.near.writable;
  }

  break() {
    this.far.destroy();
    this.near.destroySoon();
  }
}

/** Carries a node's AMQP traffic, so that a test can break one client's link and leave the others. */
export class LinkRelay {
  entry!: object;
  #links: RelayedLink[] = [];
  #refusing = false;

  static async to(node: Rabbit) {
    const relay = new LinkRelay();
    const server = createServer({ noDelay: true }, (near) => {
      if (relay.#refusing) return void near.destroy();
      relay.#links.push(new RelayedLink(near, connect({ host: node.host, port: node.port, noDelay: true })));
    });
    const { port } = await listen(server, { host: "127.0.0.1", port: await reservePort() });
    relay.entry = { ...nodeEntry(node), url: node.url.replace(/\d+$/, String(port)) };
    onCleanup(() => {
      server.close();
      relay.refuse();
    });
    return relay;
  }

  /** The link of the client with this `connection_name`. */
  linkOf(name: string) {
    return until(() => this.#links.find(({ open, greeting }) => open && greeting.includes(name)));
  }

  /** Makes the node look dead, without the seconds that a boot takes. */
  refuse() {
    this.#refusing = true;
    for (const link of this.#links.splice(0)) link.break();
  }

  heal() {
    this.#refusing = false;
  }
}
