import { cpSync, existsSync, mkdirSync, readdirSync, readFileSync, writeFileSync } from "node:fs";
import { dirname, join, resolve } from "node:path";
import { pathToFileURL } from "node:url";
import { beforeAll, expect, test } from "vitest";
import manifest from "../../package.json" with { type: "json" };
import { Child, run } from "../../src/dev/child.ts";
import { onCleanup, reservePort, tempDir, until } from "../support/index.ts";

const PROGRAM = `
import { connect, type Message } from "warrenmq";

const mq = await connect({ url: process.argv[2]! });
await mq.sendMessage("orders", { id: 7 });
const message = await new Promise<Message<{ id: number }>>((resolve, reject) => {
  mq.consumeMessage<{ id: number }>("orders", resolve).catch(reject);
});
// @ts-expect-error The types are real, and not any.
void message.body.price;
console.log("order", message.body.id);
await mq.close();
`;

const COMMONJS_PROGRAM = `
import { connect, DeadLetterError } from "warrenmq";

async function main() {
  const mq = await connect({ url: process.argv[2]! });
  await mq.consumeMessage<number>("double", ({ body }) => 2 * body, { reply: true });
  const { body } = await mq.request<number>("double", 21);
  // @ts-expect-error The types are real, and not any.
  void body.length;
  console.log(body, DeadLetterError === (await import("warrenmq")).DeadLetterError);
  await mq.close();
}
void main();
`;

const JEST_TEST = `
const { connect, testMessage } = require("warrenmq");

test("with and without a broker", async () => {
  expect(testMessage({ id: 7 }).raw.toString()).toBe('{"id":7}');
  const mq = await connect({ url: process.env.WARREN_URL });
  await mq.sendMessage("jest", { id: 7, at: new Date(0) }, { compress: true, headers: { list: [1] } });
  const message = await new Promise((resolve) => mq.consumeMessage("jest", resolve));
  expect(message.body).toEqual({ id: 7, at: "1970-01-01T00:00:00.000Z" });
  await mq.close();
  // Redis's client is loaded on demand.
  const dedup = { redis: process.env.NO_REDIS };
  await expect(connect({ url: process.env.WARREN_URL, dedup })).rejects.toMatchObject({ code: "REDIS_UNREACHABLE" });
}, 60000);
`;

// As in a user's shell: nothing of the npm that runs these tests, and nothing of the checkout on the PATH.
const env = {
  ...Object.fromEntries(
    Object.entries(process.env).filter(([key]) => !/^npm_(package|lifecycle|config_local)/.test(key)),
  ),
  PATH: process.env
    .PATH!.split(":")
    .filter((folder) => !folder.includes("node_modules"))
    .join(":"),
  npm_config_prefer_offline: "true",
  npm_config_audit: "false",
  npm_config_fund: "false",
};
const shell = (cwd: string, ...command: string[]) => run(command, { cwd, env, timeoutMs: 400_000 });

// As a fresh clone: nothing is installed or built.
const source = tempDir();
beforeAll(async () => {
  const files = "package.json package-lock.json tsconfig.json .npmrc .gitignore LICENSE README.md";
  for (const name of `${files} CHANGELOG.md CONTRIBUTING.md src scripts deploy docs examples`.split(" "))
    cpSync(name, join(source, name), { recursive: true });
  await shell(source, "git", "init", "-q");
  await shell(source, "git", "add", ".");
  const author = ["-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"];
  await shell(source, "git", ...author, "commit", "-q", "-m", "Copy");
});

const sources = {
  "npm pack": async () => {
    await shell(source, "npm", "pack");
    return join(source, `${manifest.name}-${manifest.version}.tgz`);
  },
  "a git URL": async () => `git+${pathToFileURL(source).href}`,
};

function deadLinksIn(root: string) {
  const pages = ["README.md", ...readdirSync(join(root, "docs")).map((name) => `docs/${name}`)];
  return pages
    .filter((page) => page.endsWith(".md"))
    .flatMap((page) =>
      [...readFileSync(join(root, page), "utf8").matchAll(/\]\((?!\w+:)([^)#]+)/g)].map(([, to]) =>
        join(dirname(page), to),
      ),
    )
    .filter((path) => !existsSync(join(root, path)));
}

async function useFromCommonJs(app: string, url: string) {
  await shell(app, "npm", "install", "jest@30.5.2");
  const folder = join(app, "commonjs");
  mkdirSync(folder);
  writeFileSync(join(folder, "package.json"), "{}");
  writeFileSync(join(folder, "app.ts"), COMMONJS_PROGRAM);
  writeFileSync(join(folder, "app.test.js"), JEST_TEST);
  for (const module of ["commonjs", "node16"]) {
    const options = ["--strict", "--module", module, "--target", "es2020", "--types", "node"];
    await shell(folder, resolve("node_modules/.bin/tsc"), ...options, "app.ts");
    expect(await shell(folder, process.execPath, "app.js", url)).toBe("42 true\n");
  }
  const jestEnv = { ...env, WARREN_URL: url, NO_REDIS: `redis://127.0.0.1:${await reservePort()}` };
  const report = await run([join(app, "node_modules/.bin/jest"), "--json"], {
    cwd: folder,
    env: jestEnv,
    timeoutMs: 400_000,
  });
  expect(report).toContain('"numPassedTests":1');
}

test.for(Object.entries(sources))(
  "installed from %s, warren dev runs, and a TypeScript program that uses the SDK compiles and runs",
  { timeout: 600_000 },
  async ([from, obtain]) => {
    const app = tempDir();
    writeFileSync(join(app, "package.json"), '{"type":"module","private":true}');
    writeFileSync(join(app, "app.ts"), PROGRAM);
    const types = `@types/node@${manifest.devDependencies["@types/node"]}`;
    await shell(app, "npm", "install", await obtain(), types);
    expect(existsSync(join(app, "node_modules/warrenmq/deploy/warren.schema.json"))).toBe(true);
    expect(deadLinksIn(join(app, "node_modules/warrenmq"))).toEqual([]);

    const args = ["dev", "--nodes", "1", "--listen", "0", "--admin", "0", "--dir", "data"];
    const dev = new Child([join(app, "node_modules/.bin/warren"), ...args], { cwd: app, env });
    onCleanup(() => dev.kill());
    const options = ["--strict", "--module", "nodenext", "--target", "es2022", "--types", "node"];
    await shell(app, resolve("node_modules/.bin/tsc"), ...options, "app.ts");
    await until(() => !dev.running || dev.output.includes("Stop with Ctrl-C"), { timeoutMs: 200_000 });
    expect(dev.output).toContain("Warren is ready");

    expect(await shell(app, process.execPath, "app.js", /amqp:\S+/.exec(dev.output)![0])).toBe("order 7\n");
    if (from === "npm pack") await useFromCommonJs(app, /amqp:\S+/.exec(dev.output)![0]);
    const dashboard = /dashboard: +(\S+)/.exec(dev.output)![1];
    expect(await (await fetch(`${dashboard}main.js`)).text()).toContain("Confirm latency");
    await dev.kill();
  },
);
