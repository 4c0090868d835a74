import { existsSync } from "node:fs";
import { join } from "node:path";
import { connect } from "amqplib";
import { run } from "../../src/dev/child.ts";
import { fetchDebianPackages, findProgram } from "../../src/dev/debian-packages.ts";
import { obtainPika } from "../support/pika.ts";
import { ADMIN, type Rabbit } from "../support/index.ts";

export const ADMIN_LOGIN = `${ADMIN.username}:${ADMIN.password}`;

/** Calls RabbitMQ's API on this port. */
export async function callApi(
  port: number,
  method: string,
  path: string,
  body?: unknown,
  login = ADMIN_LOGIN,
) {
  const answer = await fetch(`http://127.0.0.1:${port}/api${path}`, {
    method,
    headers: {
      authorization: `Basic ${btoa(login)}`,
      "content-type": "application/json",
      connection: "close",
    },
    body: body === undefined ? null : JSON.stringify(body),
  });
  const text = await answer.text();
  return { status: answer.status, headers: answer.headers, text, json: text && JSON.parse(text) };
}

/** Publishes straight to one node. Each body is the node's name and a number. */
export async function fill(node: Rabbit, vhost: string, queue: string, count: number) {
  const connection = await connect(`${node.url}/${encodeURIComponent(vhost)}`);
  const channel = await connection.createConfirmChannel();
  for (let number = 0; number < count; number++)
    channel.sendToQueue(queue, Buffer.from(`${node.name}${number}`), { persistent: true });
  await channel.waitForConfirms();
  await connection.close();
}

/** Debian's own, which comes in the broker's package. */
export async function rabbitmqadmin(port: number, ...args: string[]) {
  const script =
    findProgram("rabbitmqadmin") ??
    join((await fetchDebianPackages(["rabbitmq-server"])).root, "usr/bin/rabbitmqadmin");
  if (!existsSync(script)) throw new Error("this test needs rabbitmqadmin on the PATH");
  const login = ["-u", ADMIN.username, "-p", ADMIN.password];
  return run([(await obtainPika()).python, script, "-H", "127.0.0.1", "-P", String(port), ...login, ...args]);
}
