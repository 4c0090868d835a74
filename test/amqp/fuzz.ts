/** Damages valid client streams and feeds them to the table decoder and to the real core. */

import fc from "fast-check";
import { PROTOCOL_HEADER } from "../../src/amqp/frames.ts";
import { EMPTY, encodeMethod } from "../../src/amqp/methods.ts";
import { Refusal } from "../../src/amqp/refusal.ts";
import { decodeTable, encodeTable, findField, stringOf } from "../../src/amqp/tables.ts";
import { Hub } from "../../src/core/hub.ts";
import type { Link } from "../../src/core/upstream/link.ts";
import { encodeMessage, encodeProperties } from "../support/messages.ts";
import { Random } from "../support/random.ts";
import { entries, method } from "./arbitraries.ts";

const tables = fc.sample(entries, { seed: 1, numRuns: 300 }).map(encodeTable);
const keyed = fc
  .sample(entries, { seed: 2, numRuns: 100 })
  .map((list) => encodeTable(list.map(([, field]) => ["x-warren-key", field])));
const methods = fc.sample(method, { seed: 3, numRuns: 1000 });

const NODE_HANDSHAKE = {
  connecting: encodeMethod(0, {
    name: "connection.start",
    major: 0,
    minor: 9,
    properties: EMPTY,
    mechanisms: EMPTY,
    locales: EMPTY,
  }),
  authenticating: encodeMethod(0, { name: "connection.tune", channelMax: 0, frameMax: 131072, heartbeat: 0 }),
  opening: encodeMethod(0, { name: "connection.open-ok", knownHosts: "" }),
};

function damage(random: Random, original: Buffer) {
  let bytes = Buffer.from(original);
  for (let count = random.below(4); count > 0 && bytes.length > 0; count--) {
    const at = random.below(bytes.length);
    const kind = random.below(4);
    if (kind === 0) bytes[at] = random.below(256);
    else if (kind === 1) bytes.fill(random.pick([0, 0x7f, 0xff]), at, Math.min(bytes.length, at + 4));
    else if (kind === 2) bytes[at] += random.pick([1, -1]);
    else bytes = Buffer.concat([bytes.subarray(0, at), bytes.subarray(random.below(bytes.length))]);
  }
  return bytes;
}

function clientStream(random: Random) {
  const amqplain = random.chance(0.2);
  const response = amqplain ? random.pick(tables) : Buffer.from("\0app\0secret");
  const mechanism = amqplain ? "AMQPLAIN" : "PLAIN";
  const handshake = Buffer.concat([
    PROTOCOL_HEADER,
    encodeMethod(0, {
      name: "connection.start-ok",
      properties: random.pick(tables),
      mechanism,
      response,
      locale: "",
    }),
    encodeMethod(0, { name: "connection.tune-ok", channelMax: 9, frameMax: 8192, heartbeat: 0 }),
    encodeMethod(0, { name: "connection.open", vhost: "/", capabilities: "", insist: false }),
    encodeMethod(1, { name: "channel.open", outOfBand: "" }),
  ]);
  const commands = Array.from({ length: 4 }, () => {
    if (random.chance(0.3)) return encodeMethod(random.below(2), random.pick(methods));
    const routingKey = random.pick(["q", "amq.rabbitmq.reply-to.@a@x", "amq.rabbitmq.reply-to.@"]);
    const publish = {
      name: "basic.publish",
      ticket: 0,
      exchange: "",
      routingKey,
      mandatory: false,
      immediate: false,
    } as const;
    const properties = encodeProperties({ headers: damage(random, random.pick(keyed)), replyTo: "r" });
    return encodeMessage(1, publish, properties, Buffer.alloc(random.below(60)), 28);
  });
  return Buffer.concat([
    random.chance(0.2) ? damage(random, handshake) : handshake,
    damage(random, Buffer.concat(commands)),
  ]);
}

/** One core takes all the runs, so whatever a run leaves behind is found. Its nodes log in, then say nothing. */
export function fuzz(firstSeed: number, runs: number) {
  const counts = { refused: 0, accepted: 0 };
  const transport = {
    write() {},
    backlogBytes: () => 0,
    pause() {},
    resume() {},
    end() {},
    destroy() {},
  };
  const links: Link[] = [];
  let failure: unknown;
  const hub = new Hub(
    {
      connect: (_, peer) => (links.push(peer as Link), transport),
      clockMs: () => hub.nowMs,
      randomName: () => "name",
      scheduleFlush() {},
      suspect() {},
      repair() {},
      changed: () => true,
      log: (level, fields: { err?: unknown }) => (failure ??= level === "error" ? fields.err : undefined),
    },
    {
      spread: [{ routingKey: "q*", by: "routing-key" }],
      loopbackUsers: [],
      holdForMs: 0,
      clientBytes: 1e6,
      processBytes: 1e8,
      messageBytes: 1e6,
    },
  );
  const setNodes = (mode: "up" | "down") => {
    const nodes = ["a", "b"].map((name) => ({ name, id: name, mode, generation: 0 }));
    hub.setFleet({ home: mode === "up" ? "a" : undefined, reason: "", nodes });
  };

  for (let seed = firstSeed; seed < firstSeed + runs; seed++) {
    const random = new Random(seed);
    const table = damage(random, random.pick(tables));
    try {
      findField(table, "x-warren-key");
      for (const field of decodeTable(table).values()) stringOf(field);
    } catch (error) {
      if (!(error instanceof Refusal)) failure ??= error;
    }

    setNodes("up");
    const client = hub.accept(transport, { address: "fuzz", loopback: true });
    const stream = clientStream(random);
    for (let offset = 0; offset < stream.length;) {
      client.receive(stream.subarray(offset, (offset += 1 + random.below(600))));
      for (const link of links) {
        while (link.stage in NODE_HANDSHAKE) link.receive(NODE_HANDSHAKE[link.stage]);
      }
    }
    counts[client.isRunning ? "accepted" : "refused"]++;
    client.closed();
    setNodes("down");
    hub.tick(100);
    hub.outbox.flush();
    links.length = 0;
    if (hub.clients.size + hub.heldBytes !== 0) failure ??= new Error("a client was left behind");
    if (failure) throw new Error(`seed ${seed} broke an invariant`, { cause: failure });
  }
  return counts;
}
