/**
 * Runs client libraries side by side through the death and return of the home. Each works in rounds: it
 * publishes, consumes and makes a call, and reports these lines:
 *
 *   begin N, then answered N or timeout N    a round, and whether its call was answered
 *   sent ID, received ID                     a message that the library counts as sent, and its arrival
 *
 * Any other line is an error.
 */

import { beforeAll, describe, expect, test } from "vitest";
import { until } from "../support/index.ts";
import { addVhost, allUp, home, MOVES, restoreNodes, warren, watchLog } from "../proxy/fleet.ts";
import { movesOf } from "../support/restless.ts";

export const CALL_TIMEOUT_MS = 15_000;
const ROUNDS = 3;
const MOVES_SEEN = 20;

const byNumbers = new Intl.Collator("en", { numeric: true }).compare;

export type Report = (line: string) => void;
/** Starts a library on this URL, and returns how to stop it. */
export type Library = (url: string, report: Report) => Promise<() => unknown>;

class Run {
  round = -1;
  readonly answered: number[] = [];
  readonly timedOut: number[] = [];
  readonly sent: string[] = [];
  readonly received = new Set<string>();
  readonly arrivals: string[] = [];
  readonly errors: string[] = [];
  stop: (() => unknown) | undefined;

  report = (line: string) => {
    const [event, subject] = line.split(" ");
    if (event === "begin") this.round = Number(subject);
    else if (event === "answered") this.answered.push(Number(subject));
    else if (event === "timeout") this.timedOut.push(Number(subject));
    else if (event === "sent") this.sent.push(subject);
    else if (event !== "received") this.errors.push(line);
    else {
      this.received.add(subject);
      this.arrivals.push(subject);
    }
  };

  /** Returns the first of some new rounds, once they are answered. */
  async answersMore() {
    // The line that begins the next round may already be on its way.
    const first = this.round + 2;
    await this.#until(() => this.answered.filter((round) => round >= first).length >= ROUNDS);
    return first;
  }

  async receivesAllSent() {
    const sent = [...this.sent];
    expect(sent.length).toBeGreaterThan(0);
    await this.#until(() => sent.every((id) => this.received.has(id)));
  }

  async #until(condition: () => boolean) {
    await until(() => this.errors.length > 0 || condition(), { timeoutMs: 90_000, what: String(condition) });
    expect(this.errors).toEqual([]);
  }
}

export function testLibraries(libraries: Record<string, Library>) {
  const cases = Object.keys(libraries).flatMap((library) =>
    ["plain", "spread"].map((placement) => ({
      library,
      placement,
      run: new Run(),
      excused: [0, 0],
      vhost: "",
    })),
  );
  let logged: ReturnType<typeof watchLog>;

  describe("with every node up", () => {
    beforeAll(async () => {
      logged = watchLog();
      for (const each of cases) {
        const { library, placement, run } = each;
        each.vhost = await addVhost(placement);
        const url = `${warren.url}/${each.vhost}`;
        libraries[library](url, run.report).then(
          (stop) => (run.stop = stop),
          (error) => run.report(`error ${error?.stack}`),
        );
      }
    });
    test.concurrent.for(cases)("$library works ($placement)", async ({ run }) => {
      await run.answersMore();
      await run.receivesAllSent();
      expect(run.timedOut).toEqual([]);
    });
    // What a rule spreads has no group to move.
    test.concurrent.for(MOVES ? cases.filter(({ placement }) => placement === "plain") : [])(
      "$library gets each message once and in order while its groups move",
      async ({ run, vhost }) => {
        const moves = () => movesOf(warren).filter((move) => move.vhost === vhost).length;
        const before = moves();
        await until(() => moves() >= before + MOVES_SEEN, { timeoutMs: 120_000 });
        await run.answersMore();
        await run.receivesAllSent();
        expect(run.timedOut).toEqual([]);
        expect(run.arrivals).toEqual([...run.received].sort(byNumbers));
      },
    );
  });

  describe("with the home killed", () => {
    let firstAfter: Promise<number>[];
    beforeAll(async () => {
      await allUp();
      const victim = await home();
      for (const { run, excused } of cases) excused[0] = run.round;
      await victim.kill();
      await warren.untilState(victim.name, "down");
      firstAfter = cases.map(({ run }) => run.answersMore());
      await Promise.allSettled(firstAfter);
    });
    test.for(cases)("$library answers later calls ($placement)", async (each) => {
      each.excused[1] = await firstAfter[cases.indexOf(each)];
    });
  });

  describe("with it back", () => {
    beforeAll(restoreNodes);
    test.concurrent.for(cases)("$library has lost nothing ($placement)", async ({ run, excused }) => {
      await run.answersMore();
      await run.receivesAllSent();
      // Only a call that was under way at the kill may have had its reply on the dead node.
      expect(run.timedOut.filter((round) => round < excused[0] || round >= excused[1])).toEqual([]);
    });
    test("no client was closed", async () => {
      const closes = logged().filter(({ msg }) => msg.startsWith("client"));
      await Promise.all(cases.map(({ run }) => run.stop?.()));
      expect(closes).toEqual([]);
    });
  });
}
