/**
 * The process that `warren proxy` starts as. It keeps its pid and its ports through upgrades, so a service
 * manager or a container needs to know of nothing else.
 */

import { setTimeout as sleep } from "node:timers/promises";
import { readConfigFile } from "../../config/config.ts";
import { messageOf, UserError } from "../../support/errors.ts";
import type { Log } from "../../support/log.ts";
import { Turns } from "../../support/turns.ts";
import type { Launched } from "./launch.ts";
import { Member, type MemberHost } from "./member.ts";
import { Ports } from "./ports.ts";
import type { ConfigSource, MainCalls, MainSettings } from "./protocol.ts";

const READY_TIMEOUT_MS = 30_000;
const FIRST_REPLACE_DELAY_MS = 100;
const MAX_REPLACE_DELAY_MS = 5000;
/** A worker that lasted this long was not in a crash loop. */
const STABLE_AFTER_MS = 60_000;
/** Each holds memory and connections to the nodes for as long as one of its clients stays. */
const MAX_GENERATIONS = 16;

export interface MainOptions {
  readonly log: Log;
  readonly launchChild: (main: MainCalls) => Launched;
  readonly launchInside: (main: MainCalls) => Launched;
  /** Sums what must outlast the processes that counted it. */
  readonly keepTotals: (lists: unknown[][]) => Promise<unknown[]>;
}

export class MainProcess {
  readonly #options: MainOptions;
  readonly #log: Log;
  readonly #host: MemberHost;
  readonly #members = new Set<Member>();
  #generation = 1;
  #source!: ConfigSource;
  #workers = 1;
  /** Of the workers that have ended. */
  #totals: Promise<unknown[]> = Promise.resolve([]);
  readonly #changes = new Turns();
  #isRefused = false;
  #stopping = false;

  constructor(options: MainOptions) {
    this.#options = options;
    this.#log = options.log;
    const ports = new Ports({ all: () => this.#members, current: () => this.#current }, options.log);
    this.#host = {
      ports,
      allMetrics: () => this.#allMetrics(),
      allReports: (question) => Promise.all([...this.#members].map((member) => member.report(question))),
      // At any other time, the port waits for the worker's replacement.
      onPortClosed: () => this.#stopping && ports.closeUnused(),
      onWarm: ({ generation, worker, pid }) =>
        pid === process.pid || this.#log.info({ generation, worker, pid }, "worker ready"),
    };
  }

  /** Resolves once every worker listens, whether or not a node is up. */
  start(source: ConfigSource, { workers }: MainSettings): Promise<void> {
    return this.#inTurn(async () => {
      const { launchInside, launchChild } = this.#options;
      this.#adopt(source, await this.#startGeneration(1, source, workers === 1 ? launchInside : launchChild));
      for (const member of this.#current) void this.#keep(member);
    });
  }

  /** A file that the newest generation refuses changes nothing, so a mistake in it closes no client. */
  reload(): Promise<void> {
    return this.#inTurn(async () => {
      const source = await this.#readAgain();
      const [first] = this.#current;
      if (!first) throw new UserError("no worker is running; SIGUSR2 starts some with this file");
      this.#adopt(source, await first.reload(source));
      const follow = (member: Member): Promise<unknown> =>
        member.reload(source).catch((error: unknown) => {
          // The file may take away access, which must not live on here.
          this.#logFor(
            member,
            "warn",
            error,
            "this worker cannot apply the config, so it closes its clients",
          );
          void member.stop();
        });
      await Promise.all([...this.#members].filter((member) => member !== first).map(follow));
      this.#log.info({ file: source.file }, "config reloaded");
    }).catch((error: unknown) => this.#refuse(error, "config not reloaded; the one before stays in force"));
  }

  upgrade(): Promise<void> {
    return this.#inTurn(async () => {
      if (new Set([...this.#members].map(({ identity }) => identity.generation)).size >= MAX_GENERATIONS) {
        throw new UserError(
          `${MAX_GENERATIONS} generations still have clients; set upgradeTimeout and reload`,
        );
      }
      const source = await this.#readAgain();
      const generation = this.#generation + 1;
      this.#log.info({ generation }, "upgrading");
      const settings = await this.#startReady(generation, source);
      const old = this.#current;
      this.#generation = generation;
      this.#adopt(source, settings);
      this.#host.ports.closeUnused();
      for (const member of this.#current) void this.#keep(member);
      for (const member of old) member.calls.retire(settings).catch(() => {});
      // Their clients should use the same nodes and rules as new ones, but an upgrade closes no client.
      const follow = (member: Member): Promise<unknown> =>
        member.reload(source).catch((error: unknown) => {
          if (this.#members.has(member)) this.#logFor(member, "warn", error, "this worker keeps its config");
        });
      await Promise.all([...this.#members].filter((member) => !this.#current.includes(member)).map(follow));
      this.#log.info({ generation, workers: settings.workers }, "upgraded");
    }).catch((error: unknown) => this.#refuse(error, "not upgraded; everything stays as it was"));
  }

  #refuse(error: unknown, message: string): void {
    this.#markRefused(true);
    this.#log.error({ reason: messageOf(error) }, message);
  }

  #markRefused(isRefused: boolean): void {
    this.#isRefused = isRefused;
    for (const { calls } of this.#members) calls.markRefused(isRefused).catch(() => {});
  }

  /** It waits for no upgrade or reload. */
  async stop(): Promise<void> {
    this.#stopping = true;
    this.#host.ports.closeUnused();
    await Promise.all([...this.#members].map((member) => member.stop()));
  }

  async #readAgain(): Promise<ConfigSource> {
    const { file, isSidecar } = this.#source;
    return isSidecar ? this.#source : { file, text: await readConfigFile(file) };
  }

  get #current(): Member[] {
    return this.#membersOf(this.#generation);
  }

  #membersOf(generation: number): Member[] {
    return [...this.#members]
      .filter(({ identity }) => identity.generation === generation)
      .sort((one, other) => one.identity.worker - other.identity.worker);
  }

  /** Changes go one at a time, so that each worker starts with the config that the others have. */
  #inTurn<Result>(change: () => Promise<Result>): Promise<Result | undefined> {
    return this.#changes.take(async () => (this.#stopping ? undefined : change()));
  }

  #adopt(source: ConfigSource, { workers, logLevel }: MainSettings): void {
    this.#source = source;
    this.#workers = workers;
    this.#log.level = logLevel;
    this.#markRefused(false);
  }

  /** The first goes alone: it tells how many there are, and obtains any certificate that is missing. */
  async #startGeneration(
    generation: number,
    source: ConfigSource,
    launch = this.#options.launchChild,
  ): Promise<MainSettings> {
    const settings = await this.#add(generation, 1, launch).start(source, undefined);
    const { workers } = settings;
    const rest = Array.from({ length: workers - 1 }, (_, index) => this.#add(generation, index + 2, launch));
    await Promise.all(rest.map((member) => member.start(source, workers)));
    return settings;
  }

  /** Leaves nothing of the generation behind unless all of it is ready for clients. */
  async #startReady(generation: number, source: ConfigSource): Promise<MainSettings> {
    try {
      const settings = await this.#startGeneration(generation, source);
      await Promise.all(this.#membersOf(generation).map((member) => member.untilWarm(READY_TIMEOUT_MS)));
      if (this.#membersOf(generation).length < settings.workers)
        throw new UserError("a new worker has ended");
      return settings;
    } catch (error) {
      await Promise.all(this.#membersOf(generation).map((member) => member.stop()));
      if (this.#current.some(({ ports }) => ports.size > 0)) this.#host.ports.closeUnused();
      throw error;
    }
  }

  #add(generation: number, worker: number, launch = this.#options.launchChild): Member {
    if (this.#stopping) throw new UserError("the proxy is stopping");
    const member = new Member(generation, worker, launch, this.#host);
    this.#members.add(member);
    void member.ended.then(() => {
      this.#members.delete(member);
      this.#totals = this.#totals.then((totals) =>
        this.#options.keepTotals([totals, member.metrics]).catch(() => totals),
      );
    });
    return member;
  }

  /** Replaces the worker whenever it ends, for as long as its generation is the newest. */
  async #keep(first: Member): Promise<void> {
    const { generation, worker } = first.identity;
    const isWanted = (): boolean => generation === this.#generation && !this.#stopping;
    let delayMs = FIRST_REPLACE_DELAY_MS;
    for (let member: Member | undefined = first; member;) {
      const startedMs = performance.now();
      const ending = await member.ended;
      if (!isWanted()) {
        return this.#stopping
          ? undefined
          : this.#logFor(member, "info", `it ${ending}`, "an old worker has ended");
      }
      this.#logFor(member, "error", `it ${ending}`, "a worker has ended, and is replaced");
      if (performance.now() - startedMs > STABLE_AFTER_MS) delayMs = FIRST_REPLACE_DELAY_MS;
      await sleep(delayMs);
      delayMs = Math.min(2 * delayMs, MAX_REPLACE_DELAY_MS);
      member = await this.#inTurn(async () => (isWanted() ? this.#replace(generation, worker) : undefined));
    }
  }

  async #replace(generation: number, worker: number): Promise<Member> {
    const member = this.#add(generation, worker);
    await member.start(this.#source, this.#workers).catch((error: unknown) => {
      this.#logFor(member, "error", error, "a worker cannot start");
      return member.stop();
    });
    this.#markRefused(this.#isRefused);
    return member;
  }

  async #allMetrics(): Promise<unknown[][]> {
    await Promise.all([...this.#members].map((member) => member.refreshMetrics()));
    const live = [...this.#members].map(({ metrics }) => metrics);
    return [...live, await this.#totals];
  }

  #logFor({ identity }: Member, level: "info" | "warn" | "error", reason: unknown, message: string): void {
    const { generation, worker, pid } = identity;
    this.#log[level]({ generation, worker, pid, reason: messageOf(reason) }, message);
  }
}
