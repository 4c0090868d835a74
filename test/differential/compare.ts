/** Runs one seeded program, in steps and bursts, against a broker and against Warren, and compares all they send. */

import { createHash } from "node:crypto";
import { setTimeout as sleep } from "node:timers/promises";
import { encodeMethod, type Method } from "../../src/amqp/methods.ts";
import { NORMAL_CLOSE } from "../../src/amqp/refusal.ts";
import { ADMIN } from "../../src/dev/rabbit.ts";
import { startNodes, startWarren } from "../support/index.ts";
import { keysByNode } from "../support/keys.ts";
import { encodeMessage } from "../support/messages.ts";
import { Random } from "../support/random.ts";
import { movesOf, RESTLESS } from "../support/restless.ts";
import { burst } from "./burst.ts";
import {
  type ChannelView,
  type Keys,
  mayEndConnection,
  noteSent,
  Program,
  REPLY_ADDRESS,
  type Step,
} from "./program.ts";
import { untilGone, untilQueuesRest, wakeSuccessor } from "./quirks.ts";
import { type Received, Session } from "./session.ts";

const CLIENTS = 2;
const CHANNELS = 2;
const AGREE_WITHIN_MS = 10_000;
const ADDRESS = /amq\.rabbitmq\.reply-to\.[\w@+/=.-]+/;
/** A race is rare, so more programs than this that end in one are a difference. Daring ones may besides. */
const MOST_RACED = 0.2;
const UNANSWERED = /^basic\.(publish|ack|nack|reject)$/;
const BARRIER = { name: "channel.flow", active: true } as const;

/**
 * What one RabbitMQ leaves to timing. `queues`: two queues deliver to one channel, in either order. `close`: a burst
 * closes a channel that is consuming, which may or may not get its last deliveries, and so gives back more or fewer.
 * `requeue` is Warren's own: what a burst requeues can come after messages that are parked in the proxy.
 */
type Race = "queues" | "close" | "requeue";

/** One broker, or Warren, with the program's clients on it. */
class Side {
  sessions: Session[] = [];
  /** Normalised lines since the last step, by client, channel and stream. */
  lines = new Map<string, string[]>();
  /** A channel closed while deliveries may have been on their way to it, which marks them or not by chance. */
  hidesRedelivered = false;
  private inBurst = false;
  private names = new Map<string, string>();
  /** By client and channel. */
  private channels = new Map<
    string,
    ChannelView & { address?: string; published: number; unconfirmed: Set<number> }
  >();

  constructor(private readonly port: number) {}

  view(client: number, channel: number) {
    return this.channels.get(`${client}.${channel}`)!;
  }

  async reopen(client: number, channel: number, frameMax: number) {
    if (!this.sessions[client]?.open) {
      this.sessions[client] = new Session(this.port, frameMax);
      await this.sessions[client].logIn(ADMIN.username, ADMIN.password, "/");
    }
    if (this.sessions[client].channels.has(channel)) return;
    this.collect();
    await this.sessions[client].call(channel, { name: "channel.open", outOfBand: "" });
    this.channels.set(`${client}.${channel}`, {
      tags: [],
      consumers: [],
      hasReplyAddress: false,
      running: 0,
      published: 0,
      unconfirmed: new Set(),
    });
  }

  /** Sends the steps in one write, and waits for all that they must bring. */
  async perform(client: number, channel: number, steps: Step[]) {
    const session = this.sessions[client];
    const view = this.view(client, channel);
    const frames = steps.map((step) => {
      const { method, content } = step;
      noteSent(view, step);
      if (method.name !== "basic.publish")
        return encodeMethod(method.name === "connection.close" ? 0 : channel, method);
      if (view.mode === "confirm") view.unconfirmed.add(++view.published);
      const routingKey = method.routingKey === REPLY_ADDRESS ? view.address! : method.routingKey;
      return encodeMessage(
        channel,
        { ...method, routingKey },
        content!.properties,
        content!.body,
        session.frameMax,
      );
    });
    this.inBurst = steps.length > 1;
    const from = session.inbox.length;
    session.write(Buffer.concat(frames));
    const { method: last } = steps.at(-1)!;
    // A barrier is not needed behind a close, can overtake a queue's own answer, and is an error during a commit.
    if (/close|consume|cancel|commit/.test(last.name) && !("nowait" in last && last.nowait)) {
      const endings = [`${last.name}-ok`, ...(last.name.endsWith("close") ? [] : ["channel.close"])];
      await session.waitFor(() =>
        session.inbox
          .slice(from)
          .some((each) => endings.includes(each.method.name) && [0, channel].includes(each.channel)),
      );
    }
    if (last.name === "connection.close") await session.end();
    if (session.channels.has(channel)) await session.callQuietly(channel, BARRIER);
    await session.waitFor(
      () => (this.collect(), view.unconfirmed.size === 0 || !session.channels.has(channel)),
    );
  }

  /** A round trip on every channel, until two in a row bring nothing. */
  async rest() {
    for (let quiet = 0; quiet < 2;) {
      await Promise.all(
        this.sessions.map(async (session) => {
          for (const channel of session.channels) await session.callQuietly(channel, BARRIER);
          if (session.inbox.some(({ method }) => method.name === "connection.close"))
            await session.waitFor(() => false);
        }),
      );
      quiet = this.collect() ? 0 : quiet + 1;
    }
  }

  private collect() {
    let any = false;
    this.sessions.forEach((session, client) => {
      if (session.open && session.inbox.some(({ method }) => method.name === "connection.close")) return;
      for (const received of session.inbox.splice(0)) {
        any = true;
        this.record(client, received);
      }
    });
    return any;
  }

  private record(client: number, { channel, method, content }: Received) {
    const view = this.view(client, channel);
    const add = (stream: string, line: string) => {
      const key = `client ${client} channel ${channel} ${stream}`;
      this.lines.set(key, [...(this.lines.get(key) ?? []), line]);
    };
    if (method.name === "basic.ack" || method.name === "basic.nack") {
      const covered = [...view.unconfirmed].filter((each) =>
        method.multiple ? each <= method.deliveryTag : each === method.deliveryTag,
      );
      if (covered.length === 0) add("confirms", `${method.name} ${method.deliveryTag} settles nothing`);
      for (const sequence of covered) {
        view.unconfirmed.delete(sequence);
        add("confirms", `${method.name} ${sequence}`);
      }
      return;
    }
    // A queue answers a declare ahead of the messages in its mailbox.
    if (this.inBurst && method.name === "queue.declare-ok") method = { ...method, messageCount: 0 };
    let line = this.normalise(show(method));
    if (content) {
      const properties = content.properties.toString("latin1");
      const address = ADDRESS.exec(properties)?.[0];
      if (address)
        Object.assign(view, {
          address: address.slice(0, properties.charCodeAt(properties.indexOf(address) - 1)),
          hasReplyAddress: method.name !== "basic.return",
        });
      const plain = address
        ? properties.replace(new RegExp(`[^]${ADDRESS.source}`), REPLY_ADDRESS)
        : properties;
      const digest = createHash("sha256").update(content.body).digest("hex").slice(0, 8);
      line += ` ${JSON.stringify(plain)} ${content.body.toString("latin1", 0, 6)} ${digest} [${content.frameSizes.join()}]`;
    }
    if ("deliveryTag" in method && !("consumerTag" in method && method.consumerTag === "replies"))
      view.tags.push(method.deliveryTag);
    // A queue's own messages and a channel's answers come from different processes, in no fixed order.
    add(
      method.name === "basic.deliver"
        ? "deliveries"
        : method.name === "basic.cancel"
          ? `cancel of ${this.normalise(method.consumerTag)}`
          : "answers",
      line,
    );
  }

  private normalise(text: string) {
    return text
      .replace(ADDRESS, REPLY_ADDRESS)
      .replace(/(?:amq|warren)\.(gen|ctag)-[\w-]{22}/g, (name, kind) => {
        if (!this.names.has(name)) this.names.set(name, `<${kind} ${this.names.size}>`);
        return this.names.get(name)!;
      });
  }

  /** `race` says what is left to timing, and so hidden. */
  text(race?: Race) {
    return [...this.lines]
      .sort(([a], [b]) => a.localeCompare(b))
      .flatMap(([key, lines]) => {
        const [, client, , channel, stream] = key.split(" ");
        const isClosed = !this.sessions[Number(client)].channels.has(Number(channel));
        // A confirm that is still owed as its channel closes may or may not be sent.
        if (stream === "confirms") lines = isClosed ? [] : lines.toSorted();
        if (race === "close" && isClosed && (stream === "deliveries" || stream === "cancel")) return [];
        if (race && stream === "deliveries") {
          const view = this.view(Number(client), Number(channel));
          // Under a global prefetch, the queue that loses the race may deliver nothing.
          const sharesCredit = view.sharesCredit && new Set(Object.values(view.queues ?? {})).size > 1;
          const queues = lines.map((line) => view.queues?.[consumerOf(line)] ?? consumerOf(line));
          if (race === "close") lines = lines.map(() => "");
          else if (sharesCredit || race === "requeue") lines = lines.map(tagOf);
          else if (new Set(queues).size > 1) lines = [...lines.map(tagOf), ...byConsumer(lines)];
        }
        return lines.map((line) => `    ${key}: ${line}`);
      })
      .map((line) => (this.hidesRedelivered ? line.replace(" redelivered=true", "") : line))
      .join("\n");
  }
}

const consumerOf = (line: string) => /consumerTag="([^"]*)"/.exec(line)![1];
const tagOf = (line: string) => /deliveryTag=\d+/.exec(line)![0];

/** Each consumer's deliveries in their order, without the tags that say how they were interleaved. */
function byConsumer(lines: string[]) {
  return lines
    .map((line) => line.replace(/ deliveryTag=\d+/, ""))
    .sort((a, b) => consumerOf(a).localeCompare(consumerOf(b)));
}

function show({ name, ...fields }: Method) {
  const shown = Object.entries(fields).map(([key, value]) => [
    key,
    Buffer.isBuffer(value) ? value.toString("hex") : value,
  ]);
  return [
    name,
    ...shown.filter(([, value]) => value).map(([key, value]) => `${key}=${JSON.stringify(value)}`),
  ].join(" ");
}

/** Each side went its own way in a race, so they cannot be compared further. */
class Raced extends Error {
  constructor(readonly race: Race) {
    super();
  }
}

export interface Options {
  steps: number;
  /** The share of programs whose bursts may close a channel that is consuming. Many of those end in a race. */
  daring?: number;
  /** Groups change nodes every second. */
  moves?: boolean;
  onProgress?: (programs: number) => void;
  onDifference?: (transcript: string) => void;
}

/** Resolves to the number of lines that agreed, or rejects with the transcript up to the first difference. */
export async function compare(
  seed: number,
  { steps, daring = 0, moves = false }: Options,
  ports: { broker: number; warren: number; nodes: number[] },
  keys: Keys,
) {
  const random = new Random(seed);
  const isDaring = random.chance(daring) && !moves;
  const program = new Program(random, `s${seed}`, keys, moves);
  const sides = [new Side(ports.broker), new Side(ports.warren)];
  const [broker, warren] = sides;
  const both = (work: (side: Side) => Promise<unknown>) => Promise.all(sides.map(work));
  const transcript: string[] = [];
  let compared = 0;
  let bursts = 0;

  const run = async (client: number, channel: number, choose: () => Step | Step[]) => {
    const frameMax = random.pick([8192, 131072]);
    await both((side) => side.reopen(client, channel, frameMax));
    const chosen = [choose()].flat();
    const view = broker.view(client, channel);
    if (chosen.some(({ method }) => mayEndConnection(method, view))) {
      for (const other of broker.sessions[client].channels) {
        if (other !== channel)
          await run(client, other, () => ({ method: { name: "channel.close", ...NORMAL_CLOSE } }));
      }
    }
    const wasConsuming = view.running > 0;
    transcript.push(
      `client ${client} channel ${channel}: ${chosen.map(({ method }) => show(method)).join("\n  and at once: ")}`,
    );
    await both((side) => side.perform(client, channel, chosen));
    if (chosen.some(({ method }) => UNANSWERED.test(method.name)))
      await untilQueuesRest(ports.broker, program.queues);
    await both((side) => side.rest());
    if (!broker.sessions[client].open)
      await Promise.all([ports.broker, ...ports.nodes].map((port) => untilGone(port, `s${seed}.own`)));
    if (chosen.length > 1) bursts++;
    // A commit, like a burst, may both bring deliveries and fail.
    const isSeveral = chosen.length > 1 || chosen[0].method.name === "tx.commit";
    const closedAtWork = isSeveral && wasConsuming && !broker.sessions[client].channels.has(channel);
    if (closedAtWork) for (const side of sides) side.hidesRedelivered = true;
    const races: Race[] = [closedAtWork ? "close" : "queues"];
    if (isSeveral && wasConsuming && chosen.some(({ method }) => "requeue" in method && method.requeue))
      races.push("requeue");
    // No round trip proves that a queue has nothing more to send, so the slower side gets time to catch up.
    for (const deadlineMs = Date.now() + AGREE_WITHIN_MS; broker.text() !== warren.text(); await sleep(10)) {
      const race = races.find((each) => broker.text(each) === warren.text(each));
      if (race) throw new Raced(race);
      if (Date.now() > deadlineMs)
        throw new Error(`RabbitMQ sent\n${broker.text()}\nWarren sent\n${warren.text()}`);
      if (chosen.some(({ method }) => method.name === "basic.cancel"))
        await wakeSuccessor(ports.broker, `s${seed}.single`);
      await both((side) => side.rest());
    }
    if (broker.lines.size > 0) transcript.push(broker.text());
    compared += [...broker.lines.values()].flat().length;
    for (const side of sides) side.lines.clear();
  };

  const close = { method: { name: "connection.close", ...NORMAL_CLOSE } } as const;
  try {
    for (const method of program.prelude()) await run(0, 1, () => ({ method }));
    for (let step = 0; step < steps; step++) {
      const [client, channel] = [random.below(CLIENTS), 1 + random.below(CHANNELS)];
      const isBurst = random.chance(0.2);
      // Its deliveries stay unacked, so a burst that is refused still has acks to void.
      if (isBurst && !isDaring && random.chance(0.3) && broker.sessions[client]?.channels.has(channel)) {
        for (const consumerTag of broker.view(client, channel).consumers)
          await run(client, channel, () => ({
            method: { name: "basic.cancel", consumerTag, nowait: false },
          }));
      }
      await run(client, channel, () => {
        const view = broker.view(client, channel);
        if (random.chance(0.005)) return close;
        if (!isBurst || view.mode === "tx") return program.next(view);
        return burst(program, random, view, view.running > 0 && !isDaring);
      });
      while (broker.view(client, channel).uncommitted && broker.sessions[client].channels.has(channel)) {
        await run(client, channel, () => program.next(broker.view(client, channel)));
      }
    }
    // What each queue still holds is part of the result.
    for (let client = 0; client < CLIENTS; client++) await run(client, 1, () => close);
    const flags = { ticket: 0, ifUnused: false, ifEmpty: false, nowait: false };
    for (const queue of program.queues)
      await run(0, 1, () => ({ method: { name: "queue.delete", queue, ...flags } }));
    for (const exchange of program.exchanges)
      await run(0, 1, () => ({ method: { name: "exchange.delete", exchange, ...flags } }));
    return { compared, bursts, race: undefined };
  } catch (error) {
    if (error instanceof Raced) return { compared, bursts, race: error.race };
    throw new Error(`seed ${seed}:\n${transcript.join("\n")}\n${(error as Error).message}`, { cause: error });
  } finally {
    await both((side) => Promise.all(side.sessions.map((session) => session.end())));
  }
}

/** Starts one broker, and Warren on three more, and compares these seeds, several at a time. */
export async function compareSeeds(seeds: readonly number[], options: Options) {
  const [broker, ...nodes] = await startNodes(4);
  const warren = await (options.moves
    ? startWarren({ nodes, ...RESTLESS.config }, { nodeArgs: RESTLESS.nodeArgs })
    : startWarren({ nodes }));
  const byNode = await keysByNode(warren, nodes);
  const ports = { broker: broker.port, warren: warren.port, nodes: nodes.map(({ port }) => port) };
  const totals = {
    programs: seeds.length,
    raced: { queues: 0, close: 0, requeue: 0 },
    bursts: 0,
    lines: 0,
    differences: [] as string[],
  };
  const left = [...seeds];
  let done = 0;
  const work = async () => {
    for (let seed = left.shift(); seed !== undefined; seed = left.shift()) {
      // The messages of two programs in three lie on another node than the home. A key would keep them from moving.
      const keys = { own: seed % 3 === 0 || options.moves ? undefined : byNode[seed % 3], byNode };
      await compare(seed, options, ports, keys).then(
        ({ compared, bursts, race }) => {
          totals.lines += compared;
          totals.bursts += bursts;
          if (race) totals.raced[race]++;
        },
        (error: Error) => {
          totals.differences.push(error.message);
          options.onDifference?.(error.message);
        },
      );
      options.onProgress?.(++done);
    }
  };
  await Promise.all([work(), work(), work(), work()]);
  const raced = totals.raced.queues + totals.raced.close + totals.raced.requeue;
  // A few seeds alone are too small a sample.
  if (raced > Math.max(3, seeds.length * (MOST_RACED + (options.daring ?? 0))))
    totals.differences.push(`${raced} of ${seeds.length} programs ended in a race`);
  const moved = movesOf(warren).flatMap(({ group }) => /^s\d+/.exec(group) ?? []);
  return { ...totals, moves: moved.length, programsMoved: new Set(moved).size };
}
