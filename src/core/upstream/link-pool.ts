import type { Context } from "../context.ts";
import { LINK_REUSE_MS } from "../limits.ts";
import type { Link, LinkLogin, LinkOwner, Session } from "./link.ts";
import type { Node } from "./node.ts";

export interface PoolHub extends Context {
  reportBroken(error: unknown, fields: object): void;
}

interface Idle {
  readonly link: Link;
  readonly key: string;
  readonly session: Session;
}

/** Links between clients: each waits for the next client of the same login, or is on its way out. */
export class LinkPool implements LinkOwner {
  readonly login = undefined;
  readonly session = undefined;
  private readonly hub: PoolHub;
  private readonly idle = new Map<Link, Idle>();
  private readonly byLogin = new Map<string, Set<Idle>>();
  private readonly closing = new Set<Link>();

  constructor(hub: PoolHub) {
    this.hub = hub;
  }

  get size(): number {
    return this.idle.size + this.closing.size;
  }

  /** Takes the link if it is fit for another client. Its lanes must all be closed or closing. */
  offer(link: Link, login: LinkLogin, session: Session): boolean {
    if (link.stage !== "open" || !this.isFit(link) || this.hub.stopping) return false;
    const entry = { link, key: login.key, session };
    link.owner = this;
    link.isNeeded = false;
    link.wire.setPaused(false);
    this.idle.set(link, entry);
    this.byLogin.set(entry.key, (this.byLogin.get(entry.key) ?? new Set<Idle>()).add(entry));
    return true;
  }

  /** A link that the node accepted this login on within the last second; for that session, if given. */
  find(node: Node, login: LinkLogin, session?: Session): Link | undefined {
    for (const entry of this.byLogin.get(login.key) ?? []) {
      if (entry.link.node !== node || !this.isFit(entry.link)) continue;
      if (
        !session ||
        (entry.session.vhost === session.vhost && entry.session.frameMax === session.frameMax)
      ) {
        return entry.link;
      }
    }
    return undefined;
  }

  take(node: Node, owner: LinkOwner): Link | undefined {
    const link = owner.login && owner.session && this.find(node, owner.login, owner.session);
    if (!link) return undefined;
    this.remove(link);
    link.owner = owner;
    this.hub.stats.linksReused++;
    return link;
  }

  private isFit(link: Link): boolean {
    const isFresh = this.hub.host.clockMs() - link.loginAtMs < LINK_REUSE_MS;
    return isFresh && link.blocked === undefined && !link.isInDoubt && !link.broker.isDrained;
  }

  private remove(link: Link): void {
    const entry = this.idle.get(link);
    if (!entry) return;
    this.idle.delete(link);
    const peers = this.byLogin.get(entry.key)!;
    peers.delete(entry);
    if (peers.size === 0) this.byLogin.delete(entry.key);
  }

  tick(): void {
    for (const link of this.idle.keys()) {
      if (this.isFit(link) && !this.hub.stopping) continue;
      this.remove(link);
      this.closing.add(link);
      link.close();
    }
    for (const link of this.closing) link.tick();
  }

  drop(node: Node): void {
    for (const link of [...this.idle.keys(), ...this.closing])
      if (link.node === node) link.closed("node failed");
  }

  linkLost(link: Link): void {
    this.remove(link);
    this.closing.delete(link);
  }

  canDoWithout(): boolean {
    return true;
  }

  linkChanged(): void {}

  linkRead(): void {}

  wake(): void {}

  broken(error: unknown): void {
    this.hub.reportBroken(error, {});
  }
}
