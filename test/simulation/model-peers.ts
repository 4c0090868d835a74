/** The proxies' questions to each other, which are late, out of order, and now and then lost. */

import type { Answer, Copies, Witnesses } from "../../src/core/stamps/copies.ts";
import type { World } from "./world.ts";

interface Peer {
  name: string;
  isDead: boolean;
  hub: { copies: Copies; stats: { suppressed: number } };
}

export class ModelPeers {
  private readonly peers: Peer[] = [];
  private inFlight: (() => void)[] = [];
  private readonly deadlines = new Map<() => void, number>();
  lossRate: number;

  constructor(private readonly world: World) {
    this.lossRate = world.random.pick([0, 0, 0, 0.2]);
  }

  join(peer: Peer) {
    const others = () => this.peers.filter((other) => other !== peer && !other.isDead);
    const ask: Witnesses["ask"] = (question, withinMs, done) => {
      const asked = others();
      const answers: Answer[] = [];
      const finish = () => {
        if (!this.deadlines.delete(finish) || peer.isDead) return;
        const { world } = this;
        if (answers.length < asked.length)
          for (const copy of question.copies) world.ledger.unanswered.add(copy.slice(0, 4).join());
        const { suppressed } = peer.hub.stats;
        done(answers, answers.length === asked.length);
        if (peer.hub.stats.suppressed > suppressed) world.reach("dropped on a peer's word");
      };
      this.deadlines.set(finish, this.world.nowMs + withinMs);
      for (const other of asked) {
        this.send(() => {
          if (other.isDead) return;
          const answer = other.hub.copies.answer(question);
          this.send(() => answers.push(answer) === asked.length && finish());
        });
      }
    };
    this.peers.push(peer);
    peer.hub.copies.witnesses = { self: peer.name, present: () => others().map(({ name }) => name), ask };
  }

  private send(arrive: () => void) {
    if (!this.world.random.chance(this.lossRate)) this.inFlight.push(arrive);
  }

  /** True if there was anything. */
  deliverSome(share: number) {
    const all = this.inFlight.splice(0);
    for (const arrive of all) {
      if (this.world.random.chance(share)) arrive();
      else this.inFlight.push(arrive);
    }
    return all.length > 0;
  }

  get isAsking() {
    return this.deadlines.size > 0;
  }

  tick() {
    for (const [finish, atMs] of new Map(this.deadlines)) if (atMs <= this.world.nowMs) finish();
  }
}
