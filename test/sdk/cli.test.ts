import { spawn } from "node:child_process";
import { once } from "node:events";
import { readdirSync } from "node:fs";
import { join } from "node:path";
import { text } from "node:stream/consumers";
import { beforeAll, describe, expect, test } from "vitest";
import { run } from "../../src/dev/child.ts";
import { CLI, onCleanup, type Rabbit, startNode, until } from "../support/index.ts";
import { freshName, inspector, open, range, redisServer, ROOT } from "./support.ts";

let node: Rabbit;
let broker: Awaited<ReturnType<typeof inspector>>;

beforeAll(async () => {
  node = await startNode("a", { management: false });
  broker = await inspector(node.url);
});

function start(args: string[]) {
  const child = spawn(process.execPath, [CLI, ...args], { env: { ...process.env, WARREN_URL: node.url } });
  child.stdin.on("error", () => {});
  onCleanup(() => child.kill("SIGKILL"));
  return child;
}

async function warren(args: string[], input: string | Buffer = "") {
  const child = start(args);
  child.stdin.end(input);
  const [stdout, stderr, [code]] = await Promise.all([
    text(child.stdout),
    text(child.stderr),
    once(child, "close"),
  ]);
  return { code, stdout, stderr };
}

describe("commands", () => {
  test("send takes an argument or lines as people save them, and consume prints just the count", async () => {
    const queue = freshName();
    const big = '{"id": 12345678901234567890}';
    const first = await warren(["send", queue, big, "--key", "k", "--header", "a=b=c", "--id", "one"]);
    expect(first).toEqual({ code: 0, stdout: "sent 1 message\n", stderr: "" });
    expect((await warren(["send", queue], "\uFEFFé 1\r\n\r\n  \n[two\n3")).stdout).toBe("sent 3 messages\n");

    expect(JSON.parse((await warren(["consume", queue, "--json", "--count", "1"])).stdout)).toMatchObject({
      body: big,
      messageId: "one",
      key: "k",
      properties: { contentType: "application/json", headers: { a: "b=c" } },
    });
    expect(await warren(["consume", queue, "-n", "2"])).toEqual({
      code: 0,
      stdout: "é 1\n[two\n",
      stderr: "",
    });
    expect(await broker.take(queue)).toMatchObject({
      content: Buffer.from("3"),
      properties: { contentType: "text/plain" },
    });
  });

  test("send names the line that is wrong, and --whole keeps any bytes", async () => {
    const queue = freshName();
    const bytes = Buffer.from([0x61, 0x0a, 0xff, 0x0d, 0x0a]);
    expect(await warren(["send", queue, "--json"], "1\n\n{oops\n4\n")).toMatchObject({
      code: 1,
      stderr: expect.stringMatching(/^error: line 3: the body is not JSON.*sent 1 message in all\)\n$/),
    });
    expect((await warren(["send", queue], bytes)).stderr).toMatch(
      /line 2: it is not UTF-8 text; convert it with iconv/,
    );
    await broker.use((channel) => channel.purgeQueue(queue));
    await warren(["send", queue, "--whole"], bytes);
    expect((await broker.take(queue)).content).toEqual(bytes);
  });

  test("send takes JSON that spans lines as one message, unless --lines", async () => {
    const queue = freshName();
    const json = '{\n  "id": 1234567890123456789\n}';
    for (const args of [[], ["--json"]]) {
      expect((await warren(["send", queue, ...args], `${json}\n`)).stdout).toBe("sent 1 message\n");
      expect(await broker.take(queue)).toMatchObject({
        content: Buffer.from(json),
        properties: { contentType: "application/json" },
      });
    }
    expect(await warren(["send", queue], json.slice(0, -1))).toMatchObject({
      code: 1,
      stderr: expect.stringMatching(/^error: line 1: .*not JSON.*sent 0 messages/),
    });
    expect((await warren(["send", queue, "--lines"], json)).stdout).toBe("sent 3 messages\n");
  });

  test("send reads UTF-16, as PowerShell saves it", async () => {
    const queue = freshName();
    // The second byte of "Ċ" is that of a newline.
    const saved = (text: string) => Buffer.from(`\uFEFF${text}`, "utf16le");
    const lines = '{"a":"Ċ🐇"}\r\n\r\n[2]\r\n';
    await warren(["send", queue, "--json"], saved(lines));
    await warren(["send", queue], saved(lines).swap16());
    await warren(["send", queue, "--json", "--whole"], saved('{"é":\r\n3}'));
    expect((await warren(["consume", queue, "-n", "5"])).stdout).toBe(
      '{"a":"Ċ🐇"}\n[2]\n{"a":"Ċ🐇"}\n[2]\n{"é":\r\n3}\n',
    );
    for (const input of [Buffer.from("no mark\n", "utf16le"), saved("cut").subarray(0, -1)]) {
      expect((await warren(["send", queue], input)).stderr).toMatch(/line 1: it is not UTF-.*iconv/);
    }
    expect(await broker.depth(queue)).toBe(0);
  });

  test("a wrong login or URL is one line without the password", async () => {
    for (const url of [
      `amqp://warren:hunter2@${node.host}:${node.port}`,
      "amqp://warren:hunter2#@127.0.0.1",
    ]) {
      const { code, stderr } = await warren(["send", "q", "body", "--url", url]);
      expect([code, stderr]).toEqual([1, expect.stringMatching(/^error: .*(refused the login|URL).*\n$/)]);
      expect(stderr).not.toContain("hunter2");
    }
  });

  test("consume loses nothing on SIGTERM, nor when its reader has gone", async () => {
    const queue = freshName();
    const lines = range(3000).map(String);
    await warren(["send", queue], lines.join("\n"));
    // Node gives a child a socket, in which nobody can see what has been read.
    expect(await warren(["consume", queue])).toEqual({
      code: 1,
      stdout: "",
      stderr: expect.stringMatching(/^error: .*would lose messages.*--ack-unread\n$/),
    });
    const deaf = start(["consume", queue, "--ack-unread"]);
    deaf.stdout.destroy();
    expect(await once(deaf, "exit")).toEqual([0, null]);
    await expect.poll(() => broker.depth(queue)).toBe(3000);

    const child = start(["consume", queue, "--ack-unread"]);
    let output = "";
    child.stdout.on("data", (chunk) => (output += chunk)).once("data", () => child.kill("SIGTERM"));
    expect(await once(child, "close")).toEqual([0, null]);
    const printed = output.trimEnd().split("\n");
    expect(printed).toEqual(lines.slice(0, printed.length));
    await expect.poll(() => broker.depth(queue)).toBe(3000 - printed.length);
  });

  test("replay moves dead letters back", async () => {
    const queue = freshName();
    const { mq, count } = await open({ url: node.url });
    await mq.consumeMessage(queue, () => Promise.reject(new Error("no")), { retry: { attempts: 1 } });
    await Promise.all(range(3).map((n) => mq.sendMessage(queue, n)));
    await until(() => count("dead-lettered") === 3);
    await mq.close();
    expect((await warren(["replay", queue, "--count", "2"])).stdout).toBe("replayed 2 messages\n");
    expect([await broker.depth(queue), await broker.depth(`${queue}.dead`)]).toEqual([2, 1]);
  });
});

describe("examples", () => {
  const folder = join(ROOT, "examples/sdk");
  const outputs: Record<string, string> = {
    "hello.js": "shipping order 7\n",
    "retries.js": "attempt 1\nattempt 2\nattempt 3\ndead letter: the bank is closed\nattempt 1\ncharged 20\n",
    "topics.js": "audit: order.paid, order.sent\nmail: order.sent\n",
    "duplicates.js": "handled\nduplicate\n",
  };

  test.each(readdirSync(folder))("%s runs and exits", async (name) => {
    const env = {
      ...process.env,
      WARREN_URL: node.url,
      REDIS_URL: name === "duplicates.js" ? (await redisServer()).url : "",
    };
    expect(await run([process.execPath, join(folder, name)], { env })).toBe(outputs[name]);
  });
});
