import { createHmac } from "node:crypto";
import { renameSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { inspect } from "node:util";
import { beforeAll, expect, test } from "vitest";
import { connect } from "../../src/sdk/index.ts";
import { type Rabbit, startNode, startWarren, tempDir, until } from "../support/index.ts";
import { TestWorker } from "../worker/harness.ts";
import { errorOf, freshName, open, startRelay } from "./support.ts";

const KEY = "a signing key of thirty-two bytes";
let node: Rabbit;

const base64 = (value: unknown) => Buffer.from(JSON.stringify(value)).toString("base64url");

function token(lifeS: number) {
  const exp = Math.ceil(Date.now() / 1000) + lifeS;
  const scope = ["configure", "read", "write"].map((right) => `rabbitmq.${right}:*/*`);
  const signed = `${base64({ alg: "HS256", typ: "JWT", kid: "test" })}.${base64({ sub: "app", aud: ["rabbitmq"], scope, exp })}`;
  return { exp, text: `${signed}.${createHmac("sha256", KEY).update(signed).digest("base64url")}` };
}

beforeAll(async () => {
  const jwk = `#{<<"alg">> => <<"HS256">>, <<"kty">> => <<"oct">>, <<"k">> => <<"${Buffer.from(KEY).toString("base64url")}">>}`;
  node = await startNode("a", {
    plugins: ["rabbitmq_auth_backend_oauth2"],
    extraConfig: "auth_backends.1 = internal\nauth_backends.2 = rabbit_auth_backend_oauth2",
  });
  await node.ctl(
    "eval",
    `application:set_env(rabbitmq_auth_backend_oauth2, resource_server_id, <<"rabbitmq">>),
     application:set_env(rabbitmq_auth_backend_oauth2, key_config, [{signing_keys, #{<<"test">> => {map, ${jwk}}}}]).`,
  );
});

const asApp = (url: string) => url.replace(/\/\/([^@]*@)?/, "//app@");

test.concurrent.for(["a broker", "Warren"])(
  "tokens are renewed in place on %s, also after the function has failed",
  async (peer) => {
    const { url } = peer === "Warren" ? await startWarren({ nodes: [node] }) : node;
    const tokens: ReturnType<typeof token>[] = [];
    let failures = 0;
    const password = () => {
      if (tokens.length === 2 && failures++ === 0) throw new Error("the issuer is away");
      tokens.push(token(8));
      return tokens.at(-1)!.text;
    };
    const { mq, count, statuses } = await open({ url: asApp(url), password });
    await mq.consumeMessage(freshName(), () => {});
    const { exp } = tokens.at(-1)!;
    await until(() => Date.now() > (exp + 1) * 1000);
    // A new queue, since a channel remembers what it has been allowed.
    const queue = freshName();
    await mq.consumeMessage(queue, () => {});
    await mq.sendMessage(queue, 1);
    await until(() => count("handled") === 1);
    const types = statuses.map(({ type }) => type);
    expect(types.filter((type) => /disconnected|interrupted|failed/.test(type))).toEqual(["password-failed"]);
    expect(statuses).toContainEqual({ type: "password-renewed", role: "send" });
    expect(statuses).toContainEqual({ type: "password-renewed", role: "consume" });
    await mq.close();
  },
);

test.concurrent("a worker renews the token of --password-file in place", async () => {
  const dir = tempDir();
  const save = (text: string) => {
    writeFileSync(join(dir, "next"), `${text}\n`);
    renameSync(join(dir, "next"), join(dir, "token"));
  };
  // Short-lived ones, until the worker has logged in with one.
  const [queue, out] = [freshName(), freshName()];
  let last = token(8);
  save(last.text);
  const args = [
    "--url",
    asApp(node.url),
    "--password-file",
    "token",
    "--publish",
    out,
    "--log-level",
    "debug",
  ];
  const worker = new TestWorker([queue, ...args, "--", "cat"], dir, {});
  await until(
    () => {
      save((last = token(8)).text);
      return worker.logged({ msg: "started" })[0];
    },
    { intervalMs: 250 },
  );
  save(token(3600).text);
  await until(() => Date.now() > (last.exp + 1) * 1000);
  await (await open({ url: node.url })).mq.sendMessage(queue, "x");
  await worker.untilLogged({ outcome: "handled" });
  expect(worker.logged({ level: "warn" })).toEqual([]);
  expect(worker.logged({ msg: "password-renewed" }).map(({ role }) => role)).toEqual(
    expect.arrayContaining(["send", "consume"]),
  );
  expect(await worker.stop()).toBe(0);
});

test("each new connection asks again", async () => {
  const relay = await startRelay(node);
  let calls = 0;
  const password = async () => ({
    password: token(3600 + calls++).text,
    expiresAt: new Date(Date.now() + 3_600_000),
  });
  const { mq, untilStatus } = await open({ url: asApp(relay.url), password });
  relay.cut();
  await untilStatus("disconnected");
  await mq.sendMessage(freshName(), 1);
  expect(calls).toBe(2);
});

test("an expired token, or a function that gives none, fails the connect and shows no token", async () => {
  const expired = token(-10).text;
  const cases: [() => any, string, RegExp][] = [
    [() => expired, "LOGIN_REFUSED", /refused the login of "app"/],
    [() => ({ token: expired }), "PASSWORD", /must return a string/],
    [() => Promise.reject(new Error("503")), "PASSWORD", /cannot get the password: 503/],
    [() => new Promise(() => {}), "PASSWORD", /no answer in 100 ms/],
  ];
  for (const [password, code, message] of cases) {
    const connectTimeout = /no answer/.test(message.source) ? 100 : undefined;
    const error = await errorOf(connect({ url: asApp(node.url), password, connectTimeout }));
    expect([error.code, error.message]).toEqual([code, expect.stringMatching(message)]);
    expect(inspect(error, { depth: 9 })).not.toContain(expired);
  }
});
