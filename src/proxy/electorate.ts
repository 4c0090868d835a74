import type { Elections, Statement } from "../core/consume/elections.ts";
import { ELECTION_MS } from "../core/limits.ts";
import type { Clock } from "../fleet/host.ts";
import type { Peers } from "../fleet/peers/peers.ts";

const TOPIC = "single-active";

/** Lets this proxy choose single active consumers together with its peers. */
export function joinElections(elections: Elections, peers: Peers, clock: Clock): void {
  peers.answer<Statement>(TOPIC, (statement) => elections.answer(statement));
  elections.electorate = {
    self: peers.self,
    epochMs: clock.wallMs() - clock.nowMs(),
    present: () => peers.present(),
    ask: (statement, done) =>
      void peers
        .ask<Statement>(TOPIC, statement, ELECTION_MS)
        .then(({ answers }) => done([...answers.values()])),
  };
}
