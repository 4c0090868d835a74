/** The other proxies of the fleet, met on the nodes: who is there, and questions and answers. */

import type { Clock, Endpoint } from "../host.ts";
import { Wakeup } from "../wakeup.ts";
import { Mailbox } from "./mailbox.ts";

const MESSAGE_VERSION = 1;
const HELLO_EVERY_MS = 1000;
const HEARTBEAT_S = 3;
const QUIET_HEARTBEAT_S = 60;
/** Not counting time in which this proxy was stalled. */
const ABSENT_AFTER_MS = 3500;
/** Each message comes through every node, and this many are remembered to know the copies. */
const REMEMBERED_MESSAGES = 10_000;

interface Message {
  readonly version: number;
  readonly from: string;
  readonly id: number;
  readonly kind: "hello" | "goodbye" | "announce" | "ask" | "answer";
  readonly topic?: string;
  /** The id of the question that it answers. */
  readonly to?: number;
  readonly body?: unknown;
}

export interface Answers<Answer> {
  /** By peer. */
  readonly answers: ReadonlyMap<string, Answer>;
  /** Those that did not answer in time, do not know the topic, or failed over it. */
  readonly silent: readonly string[];
}

type Handler = (body: never, from: string) => unknown;

export class Peers {
  /** This process's id. A restarted proxy has a new one. */
  readonly self: string;
  readonly #clock: Clock;
  readonly #failed: (topic: string, error: unknown) => void;
  readonly #mailboxes = new Set<Mailbox>();
  readonly #handlers = new Map<string, Handler>();
  /** Sidecars are too many to greet each other. They know of no peers, and only answer. */
  readonly #isQuiet: boolean;
  readonly #greeters: ((peer: string) => void)[] = [];
  readonly #listeners: (() => void)[] = [];
  /** For how long each has been silent. */
  readonly #present = new Map<string, number>();
  readonly #seen = new Set<string>();
  readonly #questions = new Map<number, (from: string, body: unknown) => void>();
  #lastId = 0;
  /** Infinite until another proxy has been met, so that one alone publishes nothing. */
  #helloInMs = Infinity;

  constructor(self: string, clock: Clock, failed: (topic: string, error: unknown) => void, isQuiet = false) {
    this.#isQuiet = isQuiet;
    this.self = self;
    this.#clock = clock;
    this.#failed = failed;
  }

  /** The other proxies that have been heard lately. */
  present(): string[] {
    return [...this.#present.keys()];
  }

  get hasPresent(): boolean {
    return this.#present.size > 0;
  }

  /** Called when a peer comes or goes. */
  onChange(listener: () => void): void {
    this.#listeners.push(listener);
  }

  /** Called when a proxy that may have missed announcements has a way to hear them. */
  onHello(listener: (peer: string) => void): void {
    this.#greeters.push(listener);
  }

  /** Handles a topic's announcements and questions. Bodies and answers are JSON. */
  answer<Body>(topic: string, handler: (body: Body, from: string) => unknown): void {
    this.#handlers.set(topic, handler);
  }

  /** It may be lost, come late, or overtake an earlier one. */
  announce(topic: string, body: unknown, peers: readonly string[] = this.present()): void {
    this.#send(peers, { kind: "announce", topic, body });
  }

  /** Resolves once all have answered, or the time is up. With nobody to ask, that is at once. */
  async ask<Answer>(
    topic: string,
    body: unknown,
    timeoutMs: number,
    peers: readonly string[] = this.present(),
  ): Promise<Answers<Answer>> {
    const answers = new Map<string, Answer>();
    const awaited = new Set(peers);
    if (awaited.size > 0) {
      const done = new Wakeup(this.#clock);
      const id = this.#send(this.#isQuiet ? [undefined] : peers, { kind: "ask", topic, body });
      this.#questions.set(id, (from, answer) => {
        if (awaited.delete(from)) answers.set(from, answer as Answer);
        if (awaited.size === 0) done.wake();
      });
      await done.wait(timeoutMs);
      this.#questions.delete(id);
    }
    return { answers, silent: [...awaited] };
  }

  /** The caller runs its turns until the signal. */
  newMailbox(endpoint: Endpoint, slot: number, signal: AbortSignal): Mailbox {
    const mailbox = new Mailbox(this.self, endpoint, slot, {
      heartbeatS: this.#isQuiet ? QUIET_HEARTBEAT_S : HEARTBEAT_S,
      opened: (opened) => opened.send(undefined, this.#encode({ kind: "hello" })),
      received: (text) => this.#received(text),
    });
    this.#mailboxes.add(mailbox);
    signal.addEventListener("abort", () => this.#mailboxes.delete(mailbox));
    return mailbox;
  }

  tick(elapsedMs: number): void {
    for (const [peer, silentMs] of this.#present) {
      if (silentMs + elapsedMs < ABSENT_AFTER_MS) this.#present.set(peer, silentMs + elapsedMs);
      else this.#left(peer);
    }
    this.#helloInMs -= elapsedMs;
    if (this.#helloInMs <= 0) this.#hello();
  }

  async leave(): Promise<void> {
    this.#send(this.present(), { kind: "goodbye" });
    await Promise.all([...this.#mailboxes].map((mailbox) => mailbox.close()));
  }

  #hello(): void {
    this.#helloInMs = HELLO_EVERY_MS;
    this.#send([undefined], { kind: "hello" });
  }

  #encode(message: Omit<Message, "version" | "from" | "id">): Buffer {
    return Buffer.from(
      JSON.stringify({ version: MESSAGE_VERSION, from: this.self, id: ++this.#lastId, ...message }),
    );
  }

  /** Through every broker, since any one of them may be the only one that two proxies share. */
  #send(peers: readonly (string | undefined)[], message: Omit<Message, "version" | "from" | "id">): number {
    const body = this.#encode(message);
    for (const peer of peers) for (const mailbox of this.#mailboxes) mailbox.send(peer, body);
    return this.#lastId;
  }

  #received(text: string): void {
    const { version, from, id, kind, topic = "", to = 0, body } = JSON.parse(text) as Message;
    if (version !== MESSAGE_VERSION || from === this.self || this.#seen.has(`${from} ${id}`)) return;
    this.#seen.add(`${from} ${id}`);
    if (this.#seen.size > REMEMBERED_MESSAGES) this.#seen.delete(this.#seen.values().next().value!);
    if (kind === "goodbye") return this.#left(from);
    const isNew = !this.#present.has(from);
    if (!this.#isQuiet) this.#present.set(from, 0);
    if (isNew && !this.#isQuiet) {
      this.#hello();
      this.#changed();
    }
    if (isNew && kind === "hello") for (const greet of this.#greeters) greet(from);
    if (kind === "answer") this.#questions.get(to)?.(from, body);
    else if (kind !== "hello") void this.#handle(topic, body, from, kind === "ask" ? id : undefined);
  }

  async #handle(topic: string, body: unknown, from: string, question: number | undefined): Promise<void> {
    const handler = this.#handlers.get(topic);
    try {
      const answer = await handler?.(body as never, from);
      if (handler && question !== undefined)
        this.#send([from], { kind: "answer", to: question, body: answer });
    } catch (error) {
      this.#failed(topic, error);
    }
  }

  #left(peer: string): void {
    if (this.#present.delete(peer)) this.#changed();
  }

  #changed(): void {
    for (const listener of this.#listeners) listener();
  }
}
