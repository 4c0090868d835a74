import { once } from "node:events";
import { connect } from "node:net";
import { PassThrough } from "node:stream";
import fc from "fast-check";
import { describe, expect, onTestFinished, test, vi } from "vitest";
import { parseConfig } from "../../src/config/config.ts";
import { Gate } from "../../src/proxy/listener.ts";
import { readProxyHeader } from "../../src/proxy/proxy-protocol.ts";
import { listen } from "../../src/support/listen.ts";
import { createLog } from "../../src/support/log.ts";
import { until } from "../support/index.ts";

const v1 = (line: string) => Buffer.from(`PROXY ${line}\r\n`);
function v2(command: number, transport: number, hex: string) {
  const body = Buffer.from(hex.replaceAll(" ", ""), "hex");
  const fixed = Buffer.from([command, transport, body.length >> 8, body.length & 0xff]);
  return Buffer.concat([Buffer.from("\r\n\r\n\0\r\nQUIT\n"), fixed, body]);
}
const LOCAL = v2(0x20, 0, "");
const FAR = v1("TCP4 192.0.2.7 192.0.2.1 40000 5672");
const IPV6 = "20010db8000000000000000000000007";

describe("a PROXY header", () => {
  test.each([
    ["v1, IPv4", FAR, "192.0.2.7"],
    ["v1, IPv6", v1("TCP6 2001:DB8:0:0:0:0:0:7 ::1 40000 5672"), "2001:db8::7"],
    ["v1, unknown", v1("UNKNOWN"), undefined],
    ["v2, IPv4", v2(0x21, 0x11, "c0000207 c0000201 9c40 1628"), "192.0.2.7"],
    ["v2, with an extension", v2(0x21, 0x11, "c0000207 c0000201 9c40 1628 ea0003616263"), "192.0.2.7"],
    ["v2, IPv6", v2(0x21, 0x21, `${IPV6} ${"0".repeat(32)} 9c40 1628`), "2001:db8::7"],
    ["v2, local", LOCAL, undefined],
  ])("%s is read once it is whole", (_, header, host) => {
    for (let size = 0; size < header.length; size++) {
      expect(readProxyHeader(header.subarray(0, size))).toBe("incomplete");
    }
    expect(readProxyHeader(Buffer.concat([header, Buffer.from("AMQP\r\n")]))).toEqual({
      sizeBytes: header.length,
      source: host && { host, port: 40000 },
    });
  });

  test.each([
    v1("TCP4 192.0.2.7 192.0.2.1 70000 5672"),
    v1("TCP4 ::1 ::1 1 2"),
    v1("TCP4 192.0.2.7"),
    v1("UNKNOWN ".padEnd(200, "x")),
    v2(0x31, 0x11, "c0000207 c0000201 9c40 1628"),
    v2(0x21, 0x21, "c0000207 c0000201 9c40 1628"),
  ])("that is malformed is refused (%#)", (header) => {
    expect(readProxyHeader(header)).toBe("malformed");
  });

  test("with any byte changed is read or refused, and nothing throws", () => {
    const headers = fc.constantFrom(FAR, v1("TCP6 ::7 ::1 1 2"), v2(0x21, 0x21, `${IPV6}${IPV6}00010002`));
    const property = fc.property(headers, fc.nat(), fc.nat(255), (header, at, byte) => {
      const changed = Buffer.from(header);
      changed[at % changed.length] = byte;
      const reading = readProxyHeader(changed);
      return typeof reading === "string" || reading.sizeBytes <= changed.length;
    });
    fc.assert(property, { seed: 1, numRuns: 5000 });
  });
});

const configOf = (keys: object) => parseConfig({ nodes: [{ name: "a", url: "amqp://a" }], ...keys });

/** Two listeners behind one gate. Each answers with the client's origin and its first bytes. */
async function startGate(keys: object) {
  const logs: any[] = [];
  const stream = new PassThrough().on("data", (line) => logs.push(JSON.parse(line)));
  const gate = new Gate(configOf(keys), createLog({ stream }));
  const ports = await Promise.all(
    [0, 1].map(async () => {
      const server = gate.createServer((socket, origin) =>
        socket.on("data", (data) => socket.write(JSON.stringify({ ...origin, data: String(data) }))),
      );
      onTestFinished(() => void server.close());
      return (await listen(server, { host: "127.0.0.1", port: 0 })).port;
    }),
  );
  let turn = 0;
  const open = () => {
    const socket = connect({ port: ports[turn++ % 2], host: "127.0.0.1", noDelay: true });
    onTestFinished(() => void socket.destroy());
    const answer = new Promise<any>((resolve) => {
      socket.on("data", (data) => resolve(JSON.parse(String(data))));
      socket.on("error", () => {}).on("close", () => resolve("closed"));
    });
    return { socket, answer };
  };
  const say = (header: Buffer | string = "") => {
    const { socket, answer } = open();
    socket.write(Buffer.concat([Buffer.from(header), Buffer.from("AMQP")]));
    return answer;
  };
  return { gate, logs, open, say };
}

describe("the gate", () => {
  test("believes listed balancers only, and demands their header", async () => {
    const { gate, logs, say } = await startGate({ proxyProtocol: { from: ["127.0.0.0/31"] } });
    expect(await say(FAR)).toEqual({ address: "192.0.2.7:40000", loopback: false, data: "AMQP" });
    expect(await say(v1("TCP6 ::ffff:127.0.0.9 ::1 7 8"))).toMatchObject({
      address: "127.0.0.9:7",
      loopback: true,
    });
    expect(await say(v1("UNKNOWN"))).toMatchObject({ loopback: false });
    expect(await say()).toBe("closed");
    expect(await say(v1("TCP4 nonsense"))).toBe("closed");

    gate.configure(configOf({ proxyProtocol: { from: "192.0.2.1" } }));
    expect(await say(FAR)).toBe("closed");
    expect(await say()).toMatchObject({ loopback: true, data: "AMQP" });
    expect(logs.map(({ reason }) => reason)).toEqual([
      expect.stringContaining("sent no PROXY header"),
      expect.stringContaining("malformed"),
      expect.stringContaining("not in proxyProtocol.from"),
    ]);
  });

  test("takes a header that comes a byte at a time", async () => {
    const { open } = await startGate({ proxyProtocol: { from: "127.0.0.1" } });
    const { socket, answer } = open();
    for (const byte of FAR)
      await new Promise((done) => socket.write(Buffer.of(byte), () => setTimeout(done)));
    socket.write("AMQP");
    expect(await answer).toMatchObject({ address: "192.0.2.7:40000", data: "AMQP" });
  });

  test("closes a connection whose header never ends", async () => {
    const { gate, open } = await startGate({ proxyProtocol: { from: "127.0.0.1" } });
    vi.useFakeTimers({ toFake: ["setTimeout", "clearTimeout"] });
    onTestFinished(() => void vi.useRealTimers());
    const { socket, answer } = open();
    socket.write("PROXY TCP4");
    while (gate.open === 0) await new Promise(setImmediate);
    vi.advanceTimersByTime(10_000);
    expect(await answer).toBe("closed");
  });

  test("Q8: health checks leave nothing, log nothing and spend none of the rate", async () => {
    const keys = { proxyProtocol: { from: "127.0.0.1" }, limits: { connectionsPerSecond: 1 } };
    const { gate, logs, open, say } = await startGate(keys);
    for (const header of ["", LOCAL, FAR, "PROX"]) {
      for (const ending of ["end", "resetAndDestroy"] as const) {
        const { socket, answer } = open();
        await once(socket, "connect");
        await new Promise((done) => socket.write(header, done));
        socket[ending]();
        await answer;
      }
    }
    await until(() => gate.open === 0, { timeoutMs: 5000 });
    expect(await say(FAR)).toMatchObject({ data: "AMQP" });
    expect(logs).toEqual([]);
  });

  test("limits connections over all its listeners, and takes a new limit at once", async () => {
    const { gate, logs, say } = await startGate({ limits: { connections: 2 } });
    const answers = [await say(), await say(), await say(), await say()];
    expect(answers).toMatchObject([{ data: "AMQP" }, { data: "AMQP" }, "closed", "closed"]);
    expect(gate.refused.limit).toBe(2);
    expect(logs).toMatchObject([{ reason: "limits.connections is reached" }]);
    gate.configure(configOf({ limits: { connections: 3 } }));
    expect([await say(), await say()]).toMatchObject([{ data: "AMQP" }, "closed"]);
  });

  test("limits their rate", async () => {
    vi.useFakeTimers({ toFake: ["performance"] });
    onTestFinished(() => void vi.useRealTimers());
    const { gate, say } = await startGate({ limits: { connectionsPerSecond: 4 } });
    const admitted = async () =>
      (await Promise.all(Array.from({ length: 10 }, () => say()))).filter((each) => each !== "closed").length;
    expect(await admitted()).toBe(4);
    vi.advanceTimersByTime(500);
    expect(await admitted()).toBe(2);
    vi.advanceTimersByTime(60_000);
    expect(await admitted()).toBe(4);
    expect(gate.refused.rate).toBe(20);
  });
});
