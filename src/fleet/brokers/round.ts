/** Leads one round: pauses a vhost on every proxy, has queues carried, and says what can be trusted. */

import { fromText, toText } from "../../amqp/text.ts";
import type { Answers, Order, Orders } from "../../core/drain-orders.ts";
import { CARRIED_MESSAGES, REST_MS } from "../../core/limits.ts";
import { exchangeDelete } from "../definitions/methods.ts";
import { PROBE_EXCHANGE } from "../own.ts";
import { AmqpError, ByteChannel } from "../rabbit/byte-channel.ts";
import { ManagementError } from "../rabbit/management.ts";
import type { Contact } from "../record/member.ts";
import { within } from "../wakeup.ts";
import { type ListedQueue, readShared } from "./listing.ts";
import type { Marks } from "./marks.ts";
import type { Proxies } from "./proxies.ts";

/** The longest pause, if a proxy fails in the middle of it, and what each message that may be carried adds to that. */
const HOLD_MS = 4000;
const MESSAGE_MS = 0.5;
const ANSWER_MS = 500;
/** The end of the pause is kept for the brokers to catch up. */
const CATCH_UP_MS = 1000;

export interface Work {
  readonly vhost: string;
  /** All that have answered the survey. */
  readonly proxies: readonly string[];
  readonly queues: readonly ListedQueue[];
  readonly quotas: Orders["carry"]["quotas"];
  readonly deadLetters: Orders["carry"]["deadLetters"];
  /** In the vhost's temporary queues on the broker. */
  readonly messages: number;
}

export interface Outcome {
  readonly pausedMs: number;
  /** Why nothing was carried, if it did not come to that. */
  readonly problem?: string;
  /** The shared queues that were made again. */
  readonly carried: readonly string[];
  /** Why each shared queue stays, or may have been lost. */
  readonly failures: ReadonlyMap<string, string>;
  /** Those that may have been lost. */
  readonly broken: readonly string[];
}

export async function leadRound(
  contact: Contact,
  marks: Marks,
  proxies: Proxies,
  work: Work,
): Promise<Outcome> {
  const { host, member, signal } = contact;
  const { clock } = host;
  const channels = member.probe
    .inUse()
    .map(
      ({ address }) =>
        new ByteChannel(
          { ...contact.endpoint, address },
          { purpose: "drain", timeoutMs: CATCH_UP_MS, signal },
        ),
    );
  const round = host.randomId();
  const forMs = HOLD_MS + MESSAGE_MS * Math.min(work.messages, CARRIED_MESSAGES);
  const names = work.queues.map(({ name }) => fromText(name));
  const hold = { step: "hold", round, vhost: fromText(work.vhost), forMs, queues: names } as const;
  const news = { mark: proxies.mark, order: hold as Order };
  const failures = new Map<string, string>();
  const remade: string[] = [];
  const verdict = { sound: [] as string[], broken: [] as string[] };
  let beganMs: number | undefined;
  const leftMs = (): number => beganMs! + forMs - clock.nowMs();
  const agree = (answers: ReadonlyMap<string, unknown>): boolean =>
    work.proxies.every((proxy) => answers.get(proxy));

  /** A broker answers a change only once it has applied all before it, and so routes by the new bindings. */
  const catchUp = (): Promise<unknown> =>
    Promise.all(
      channels.map((channel) => channel.call(exchangeDelete(PROBE_EXCHANGE), "exchange.delete-ok")),
    );

  const run = async (): Promise<string | undefined> => {
    await Promise.all(channels.map((channel) => channel.open()));
    await catchUp();
    beganMs = clock.nowMs();
    marks.holds.add(news);
    const held = await proxies.ask(hold, REST_MS + ANSWER_MS, work.proxies);
    if (!agree(held)) return "the vhost's publishes and commands did not come to rest on every proxy";
    const keepers = keepersOf(names, held);
    const kept = work.queues.filter((_, index) => keepers.some(([name]) => name === names[index]));
    const queues = await Promise.all(kept.map((queue) => readShared(contact.management, queue)));
    if (
      kept.length > 0 &&
      !agree(await proxies.ask({ step: "prepare", round, keepers }, ANSWER_MS, work.proxies))
    )
      return "its consumers did not let go of it in time";

    verdict.broken = keepers.map(([name]) => name);
    for (const { name } of kept) failures.set(name, "a proxy or a broker failed while it was being carried");
    const busy = [...new Set([...keepers.map(([, proxy]) => proxy), ...work.quotas.map(([proxy]) => proxy)])];
    const carry = {
      step: "carry",
      round,
      queues,
      quotas: work.quotas,
      deadLetters: work.deadLetters,
    } as const;
    const carried = await proxies.ask(carry, leftMs() - CATCH_UP_MS, busy);
    await catchUp();
    if (leftMs() <= 0) return undefined;
    verdict.sound = [...carried.keys()];
    verdict.broken = keepers.flatMap(([name, proxy]) => {
      const failure = carried.get(proxy)?.find(({ queue }) => queue === name);
      if (failure) failures.set(toText(name), toText(failure.why));
      else if (carried.has(proxy) && failures.delete(toText(name))) remade.push(toText(name));
      return !carried.has(proxy) || failure?.isBroken ? name : [];
    });
    return undefined;
  };

  let problem: string | undefined;
  try {
    problem = await run();
  } catch (error) {
    if (!(error instanceof AmqpError || error instanceof ManagementError)) throw error;
    problem = error.message;
  } finally {
    marks.holds.delete(news);
    if (beganMs !== undefined) await proxies.ask({ step: "end", round, ...verdict }, ANSWER_MS);
    await within(clock, Promise.all(channels.map((channel) => channel.close())), ANSWER_MS);
  }
  return {
    pausedMs: clock.nowMs() - (beganMs ?? clock.nowMs()),
    carried: remade,
    failures,
    broken: verdict.broken.map(toText),
    ...(problem !== undefined && { problem }),
  };
}

/** For each queue that a client uses, the proxy that has the fittest to carry it. */
function keepersOf(names: readonly string[], held: ReadonlyMap<string, Answers["hold"]>): [string, string][] {
  return names.flatMap((name, index): [string, string][] => {
    const [proxy, fitness] = [...held].reduce((best, each) =>
      each[1]![index]! > best[1]![index]! ? each : best,
    );
    return fitness![index]! > 0 ? [[name, proxy]] : [];
  });
}
