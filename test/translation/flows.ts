/**
 * Clients that were written for RabbitMQ 3, and never reconnect. Each flow numbers its messages from 0.
 * Programs print "sent FLOW N" and "received FLOW N"; any other line is an error.
 */

import { existsSync, readdirSync } from "node:fs";
import { join } from "node:path";
import { createInterface } from "node:readline";
import { setTimeout as sleep } from "node:timers/promises";
import { fileURLToPath } from "node:url";
import { type ConfirmChannel, connect, type ConsumeMessage, type Options } from "amqplib";
import { Child } from "../../src/dev/child.ts";
import { fetchDebianPackages, findProgram } from "../../src/dev/debian-packages.ts";
import { onCleanup, until } from "../support/index.ts";

export class Flows {
  readonly sent: Record<string, number> = {};
  readonly received: Record<string, number[]> = {};
  readonly errors: string[] = [];
  longestConfirmMs = 0;
  #sending = true;
  readonly #senders: Promise<unknown>[] = [];

  receive(flow: string, number: number) {
    (this.received[flow] ??= []).push(number);
  }

  /** Fails at once if a client has met an error. */
  async until(condition: () => unknown, what: string) {
    await until(async () => this.errors.length > 0 || (await condition()), { what, timeoutMs: 120_000 });
    if (this.errors.length > 0) throw new Error(`before ${what}: ${this.errors.join("\n")}`);
  }

  async channel(url: string, name?: string) {
    const connection = await connect(url, { clientProperties: name ? { connection_name: name } : {} });
    onCleanup(() => connection.close().catch(() => {}));
    connection.on("error", (error) => this.errors.push(`connection: ${error.message}`));
    connection.on("close", () => this.errors.push("a connection closed"));
    const channel = await connection.createConfirmChannel();
    channel.on("error", (error) => this.errors.push(`channel: ${error.message}`));
    channel.on("return", ({ fields }) => this.errors.push(`returned: ${fields.routingKey}`));
    return channel;
  }

  async send(
    channel: ConfirmChannel,
    flow: string,
    exchange: string,
    key: string,
    options: Options.Publish = {},
  ) {
    const number = this.sent[flow] ?? 0;
    this.sent[flow] = number + 1;
    const began = performance.now();
    const body = Buffer.from(`${flow} ${number}`);
    await new Promise<void>((resolve, reject) =>
      channel.publish(exchange, key, body, { persistent: true, mandatory: true, ...options }, (error) =>
        error ? reject(error) : resolve(),
      ),
    );
    this.longestConfirmMs = Math.max(this.longestConfirmMs, performance.now() - began);
  }

  keepSending(round: () => Promise<unknown>, everyMs: number) {
    const run = async () => {
      while (this.#sending) await Promise.all([round(), sleep(everyMs)]);
    };
    this.#senders.push(run().catch((error) => this.errors.push(`publish: ${error}`)));
  }

  async stopSending() {
    this.#sending = false;
    await Promise.all(this.#senders);
  }

  /** `settle` is given the flow that the body names, and by default notes the message and acks it. */
  consume(
    channel: ConfirmChannel,
    queue: string,
    settle?: (message: ConsumeMessage, flow: string, number: number) => unknown,
  ) {
    return channel.consume(queue, (message) => {
      if (!message) return void this.errors.push(`the consumer of ${queue} was cancelled`);
      const [flow, number] = message.content.toString().split(" ");
      if (settle) return void settle(message, flow, Number(number));
      this.receive(flow, Number(number));
      channel.ack(message);
    });
  }

  async python(args: string[], url: string) {
    const { root, env } = await fetchDebianPackages(["python3-celery", "python3-pika"]);
    return this.#run([findProgram("python3", `${root}/usr/bin:/usr/bin`)!, "-B", "-u", ...args], env, url);
  }

  async symfony(url: string) {
    const { root, env } = await fetchDebianPackages(["php-cli", "php-amqp", "php-symfony-amqp-messenger"]);
    const find = (folder: string, name: RegExp) =>
      [root, "/"]
        .map((base) => join(base, folder))
        .filter((path) => existsSync(path))
        .flatMap((path) =>
          readdirSync(path, { recursive: true, encoding: "utf8" }).map((file) => join(path, file)),
        )
        .find((file) => name.test(file))!;
    const extension = `extension=${find("usr/lib/php", /\/amqp\.so$/)}`;
    const autoload = find("usr/share/php", /Bridge\/Amqp\/autoload\.php$/);
    const paths = `include_path=${root}/usr/share/php:/usr/share/php`;
    const php = [find("usr/bin", /\/php\d[\d.]*$/), "-n", "-d", extension, "-d", paths];
    return this.#run([...php, "old_symfony.php", autoload], env, url);
  }

  #run(command: string[], env: object, url: string) {
    const child = new Child(command, {
      cwd: fileURLToPath(new URL(".", import.meta.url)),
      env: { ...process.env, ...env, AMQP_URL: url },
      onLine: (line) => {
        const [event, flow, number] = line.split(" ");
        if (event === "sent") this.sent[flow] = Number(number) + 1;
        else if (event === "received") this.receive(flow, Number(number));
        else this.errors.push(line);
      },
    });
    createInterface({ input: child.process.stderr }).on("line", (line) => {
      if (/(ERROR|CRITICAL)\/|Connection to broker lost/.test(line)) this.errors.push(line);
    });
    void child.exited.then(
      ({ code }) => code && this.errors.push(`${command.join(" ")} failed: ${child.output.slice(-2000)}`),
    );
    onCleanup(() => child.kill());
    return child;
  }

  celeryWorker(url: string) {
    const options = ["--concurrency", "1", "--loglevel", "warning", "--without-mingle"];
    return this.python(["-m", "celery", "--quiet", "--app", "old_celery", "worker", ...options], url);
  }
}
