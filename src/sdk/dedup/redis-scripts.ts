/** What runs in Redis. All the calls of one turn of the event loop share a command. */

import type { Redis } from "ioredis";
import { REDIS_BATCH } from "../base/limits.ts";
import type { DedupSettings } from "./settings.ts";

/** Each is run for `KEYS[i]` and its `lease`, and gives an `answer`. */
const STEPS = {
  claim: `
    local key = KEYS[3 * i - 2]
    local held = redis.call('GET', key) or redis.call('GET', KEYS[3 * i - 1]) or redis.call('GET', KEYS[3 * i])
    if held == 'done' then answer = 'done'
    elseif held and held ~= lease then answer = 'busy'
    else redis.call('SET', key, lease, 'PX', ARGV[1]) answer = 'claimed' end`,
  // It writes even if the lease is gone, because the work was done.
  complete: `
    local held = redis.call('GET', KEYS[i])
    redis.call('SET', KEYS[i], 'done', 'PX', ARGV[1])
    answer = held == lease and 'ok' or held == 'done' and 'already' or 'lease-lost'`,
  release: `
    if redis.call('GET', KEYS[i]) == lease then redis.call('DEL', KEYS[i]) end
    answer = 'ok'`,
};

export type ScriptName = keyof typeof STEPS;

/** `ARGV` is a time in milliseconds and the tokens. Lists go as text, which costs both sides far less. */
function luaOf(step: string): string {
  return `
    local answers, i = {}, 0
    for token in string.gmatch(ARGV[2], '%S+') do
      i = i + 1
      local lease, answer = 'lease:' .. token, nil
      ${step}
      answers[i] = answer
    end
    return table.concat(answers, ' ')`;
}

interface Batch {
  readonly keys: string[];
  readonly tokens: string[];
  readonly answers: Promise<string[]>;
}

type Commands = Record<`warren-${ScriptName}`, (...args: unknown[]) => Promise<string>>;

export class Scripts {
  readonly #commands: Commands;
  readonly #timesMs: Record<ScriptName, number>;
  readonly #onError: (error: unknown) => void;
  readonly #open = new Map<ScriptName, Batch>();

  constructor(redis: Redis, { leaseMs, retentionMs }: DedupSettings, onError: (error: unknown) => void) {
    for (const [name, step] of Object.entries(STEPS))
      redis.defineCommand(`warren-${name}`, { lua: luaOf(step) });
    this.#commands = redis as unknown as Commands;
    this.#timesMs = { claim: leaseMs, complete: retentionMs, release: 0 };
    this.#onError = onError;
  }

  run(name: ScriptName, keys: readonly string[], token: string): Promise<string> {
    const batch = this.#open.get(name) ?? this.#begin(name);
    batch.keys.push(...keys);
    const count = batch.tokens.push(token);
    if (count === REDIS_BATCH) this.#open.delete(name);
    return batch.answers.then((answers) => answers[count - 1]!);
  }

  #begin(name: ScriptName): Batch {
    const send = async (): Promise<string[]> => {
      await new Promise((resolve) => setImmediate(resolve));
      if (this.#open.get(name) === batch) this.#open.delete(name);
      const { keys, tokens } = batch;
      const answering = this.#commands[`warren-${name}`](
        keys.length,
        keys,
        this.#timesMs[name],
        tokens.join(" "),
      );
      answering.catch(this.#onError);
      return (await answering).split(" ");
    };
    const batch: Batch = { keys: [], tokens: [], answers: send() };
    this.#open.set(name, batch);
    return batch;
  }
}
