import { once } from "node:events";
import { connect as connectSocket } from "node:net";
import { describe, expect, test } from "vitest";
import { BODY_FRAME, METHOD_FRAME, PROTOCOL_HEADER, frame } from "../../../src/amqp/frames.ts";
import { methodFrame } from "../../support/raw-client.ts";
import { uint } from "../../support/raw-content.ts";
import { connect, declare, depths, dial, open, roundTrip, sum, warren } from "../fleet.ts";

const GARBAGE = Buffer.from("\x93garbage that is no frame\xff".repeat(40), "latin1");
/** Only its head: the refusal must not wait for two gigabytes. */
const HUGE_FRAME = Buffer.concat([Buffer.of(METHOD_FRAME, 0, 0), uint(2 ** 31, 4)]);

describe("bad input ends that one connection", () => {
  test.each([
    ["garbage", GARBAGE],
    ["an HTTP request", Buffer.from("GET / HTTP/1.1\r\nHost: localhost\r\n\r\n")],
    ["an AMQP 1.0 TLS header", Buffer.from("AMQP\x02\x01\x00\x00")],
    ["a line shorter than a header", Buffer.from("hi\n")],
  ])("%s is answered with the header that Warren speaks", async (_, bytes) => {
    const bystander = await connect();
    const socket = connectSocket(warren.port, "127.0.0.1");
    const answer: Buffer[] = [];
    socket.on("data", (chunk: Buffer) => answer.push(chunk)).write(bytes);
    await once(socket, "close");
    expect(Buffer.concat(answer)).toEqual(PROTOCOL_HEADER);
    await roundTrip(bystander);
  });

  test.each([
    ["garbage", GARBAGE, 501],
    ["an oversized frame", HUGE_FRAME, 501],
    ["a method out of turn", methodFrame(0, "connection.open", { vhost: "/" }), 503],
    ["an unknown mechanism", methodFrame(0, "connection.start-ok", { mechanism: "TELEPATHY" }), 503],
    ["a login with no password", methodFrame(0, "connection.start-ok", { mechanism: "PLAIN" }), 403],
  ])("%s in the handshake", async (_, bytes, replyCode) => {
    const client = await dial();
    client.write(PROTOCOL_HEADER);
    await client.control.next("connection.start");
    client.write(bytes);
    expect(await client.closed()).toMatchObject({ replyCode });
  });

  test.each([
    ["garbage", GARBAGE, 501],
    ["an oversized frame", HUGE_FRAME, 501],
    ["a frame one byte over what RabbitMQ tolerates", frame(BODY_FRAME, 1, Buffer.alloc(131_073)), 501],
    ["a frame with no end marker", Buffer.of(8, 0, 0, 0, 0, 0, 0, 0), 501],
    ["a truncated method", frame(METHOD_FRAME, 1, Buffer.of(0, 50, 0, 10, 0)), 501],
    ["a method on a channel that is not open", methodFrame(7, "basic.qos"), 504],
    ["a body with no publish", frame(BODY_FRAME, 1, Buffer.from("stray")), 505],
  ])("%s on an open connection, whose earlier publish is kept", async (_, bytes, replyCode) => {
    const bystander = await connect();
    const channel = await open();
    const queue = await declare(channel, "plain");
    channel.publish(queue, "kept");
    channel.client.write(bytes);
    expect(await channel.client.closed()).toMatchObject({ replyCode });
    await expect.poll(async () => sum(await depths(queue))).toBe(1);
    await roundTrip(bystander);
  });

  test("half a message, and then EOF, reaches no node", async () => {
    const channel = await open();
    const queue = await declare(channel, "plain");
    channel.publish(queue, "whole");
    channel.client.socket.end(channel.frames(queue, Buffer.alloc(300_000)).subarray(0, 200_000));
    await channel.client.closed();
    await expect.poll(async () => sum(await depths(queue))).toBe(1);
    const reader = await open();
    expect(await reader.call("basic.get", { queue })).toMatchObject({ text: "whole", messageCount: 0 });
  });
});
