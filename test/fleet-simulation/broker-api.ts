/** A modelled broker's management API, and a proxy's HTTP client for it. */

import type { HttpAgent } from "../../src/fleet/host.ts";
import { LINK_PROPERTY } from "../../src/core/layout.ts";
import { ADMIN, ALL, type Broker, typeOf } from "./broker.ts";
import { nameOf, qualify, vhostOf } from "./names.ts";
import { Lane, type Path } from "./network.ts";
import type { Process } from "./timeline.ts";

type Answer = [status: number, text: string];

const NOT_FOUND: Answer = [404, '{"error":"Object Not Found","reason":"Not Found"}'];
const DONE: Answer = [204, ""];
const found = (body: unknown): Answer => (body === undefined ? NOT_FOUND : [200, JSON.stringify(body)]);
const named = (qualified: string) => ({ name: nameOf(qualified), vhost: vhostOf(qualified) });

const LISTS: Record<string, (broker: Broker) => any[]> = {
  nodes: ({ cluster }) =>
    cluster.map(({ name, process }) => ({ name: `rabbit@${name}`, running: !!process })),
  vhosts: ({ disk }) => [...disk.vhosts].map((name) => ({ name })),
  users: ({ disk }) =>
    [...disk.users].map(([name, hash]) => ({
      name,
      password_hash: hash,
      hashing_algorithm: "none",
      tags: [],
    })),
  permissions: ({ disk }) =>
    [...disk.permissions].map(([key, patterns]) => ({ user: nameOf(key), vhost: vhostOf(key), ...patterns })),
  "topic-permissions": () => [],
  parameters: ({ disk }) =>
    [...disk.policies].map(([key, value]) => ({ ...named(key), component: "operator_policy", value })),
  "operator-policies": ({ disk }) => [...disk.policies].map(([key, value]) => ({ ...named(key), ...value })),
  policies: () => [],
  connections: ({ cluster }) =>
    (cluster.length > 1 ? cluster : []).flatMap(({ connections }) =>
      Array.from(connections, ({ vhost, proxy }) => ({
        vhost,
        client_properties: { [LINK_PROPERTY]: proxy },
      })),
    ),
  exchanges: ({ disk }) =>
    [...disk.exchanges].map(([name, { type, durable, autoDelete }]) => ({
      ...named(name),
      type,
      durable,
      auto_delete: autoDelete,
      internal: false,
      arguments: {},
    })),
  queues: (broker) =>
    [...broker.disk.queues.values()].map((queue) => ({
      ...named(queue.name),
      effective_policy_definition: broker.policyOf(queue),
      type: typeOf(queue),
      ...(broker.cluster.length > 1 && { node: `rabbit@${queue.broker.name}` }),
      state: "running",
      durable: queue.durable,
      auto_delete: queue.autoDelete,
      exclusive: queue.owner !== undefined,
      arguments: queue.arguments,
    })),
  bindings: ({ disk }) =>
    [...disk.bindings.values()].map(({ source, destination, routingKey }) => ({
      source: nameOf(source),
      vhost: vhostOf(source),
      destination: nameOf(destination),
      destination_type: "queue",
      routing_key: routingKey,
      arguments: {},
      properties_key: routingKey || "~",
    })),
};

export function answer(broker: Broker, method: string, url: string, body: string | null): Answer {
  const [path, query = ""] = url.split("?");
  const [kind, ...names] = path.split("/").slice(2).map(decodeURIComponent);
  if (kind === "global-parameters") return parameters(broker, method, names[0], query, body);
  if (kind === "overview" && broker.defaultsToQuorum)
    return found({ rabbitmq_version: "4.2.5", default_queue_type: "quorum" });
  if (kind === "health") return broker.alarm && names[1] === "alarms" ? [503, "{}"] : [200, "{}"];
  if (method === "DELETE") return remove(broker, kind, names, query);
  if (method === "PUT" && kind === "users") {
    const { password, password_hash = password } = JSON.parse(body!);
    return take(broker, { users: [{ name: names[0], password_hash }] });
  }
  if (method === "PUT" && kind === "permissions")
    return take(broker, { permissions: [{ ...JSON.parse(body!), vhost: names[0], user: names[1] }] });
  if (method === "PUT" && kind === "vhosts") return take(broker, { vhosts: [{ name: names[0] }] });
  if (method === "PUT" && kind === "operator-policies")
    return take(broker, { parameters: [{ vhost: names[0], name: names[1], value: JSON.parse(body!) }] });
  if (method === "POST" && kind === "bindings") {
    const [source, destination] = [names[2], names[4]].map((name) => qualify(names[0], name));
    return broker.bind({ source, destination, routingKey: JSON.parse(body!).routing_key }) ? DONE : NOT_FOUND;
  }
  if (method === "POST" && kind === "definitions") return take(broker, JSON.parse(body!));
  if (kind === "queues" && names[2] === "bindings")
    return found(LISTS.bindings(broker).filter(({ destination }) => destination === names[1]));
  if (kind === "users" && names.length === 2)
    return broker.disk.users.has(names[0])
      ? found(LISTS[names[1]](broker).filter(({ user }) => user === names[0]))
      : NOT_FOUND;
  const rows = LISTS[kind]?.(broker);
  if (kind === "queues" && query.includes("totals")) {
    for (const row of rows) {
      const { ready, unacked, subscriptions } = broker.disk.queues.get(qualify(row.vhost, row.name))!;
      const counts = { messages_ready: ready.length, messages_unacknowledged: unacked.size };
      Object.assign(row, counts, { messages: ready.length + unacked.size, consumers: subscriptions.length });
    }
  }
  if (names.length === 0 || !rows) return found(rows);
  if (kind === "vhosts" || kind === "users") return found(rows.find(({ name }) => name === names[0]));
  if (kind === "parameters") names.shift();
  const own = rows.filter(({ vhost }) => vhost === (names[0] ?? vhost));
  if (names.length < 2) return found(own);
  if (kind === "bindings")
    return found(own.filter(({ source, destination }) => source === names[2] && destination === names[4]));
  return found(own.find(({ name, user }) => (name ?? user) === names[1]));
}

function parameters(
  { disk }: Broker,
  method: string,
  name: string,
  query: string,
  body: string | null,
): Answer {
  const text = (key: string) => `{"name":"${key}"${query ? "" : `,"value":${disk.parameters.get(key)}`}}`;
  if (name === undefined) return [200, `[${[...disk.parameters.keys()].map(text).join()}]`];
  if (method === "PUT") disk.parameters.set(name, body!.slice(body!.indexOf('"value":') + 8, -1));
  else if (!disk.parameters.has(name)) return NOT_FOUND;
  else if (method === "DELETE") disk.parameters.delete(name);
  else return [200, text(name)];
  return DONE;
}

function take(broker: Broker, lists: Record<string, any[]>): Answer {
  const { disk } = broker;
  const { vhosts = [], users = [], permissions = [], parameters = [] } = lists;
  const { exchanges = [], queues = [], bindings = [] } = lists;
  for (const { name } of vhosts) {
    if (disk.vhosts.has(name)) continue;
    broker.change(`makes vhost ${name}`);
    disk.vhosts.add(name);
    disk.permissions.set(qualify(name, ADMIN.username), ALL);
  }
  for (const { name, password_hash } of users) {
    broker.change(`sets user ${name}`);
    disk.users.set(name, password_hash);
  }
  if (permissions.some(({ user }) => !disk.users.has(user))) return [400, '{"reason":"no_such_user"}'];
  if (
    [permissions, parameters, exchanges, queues, bindings].flat().some(({ vhost }) => !disk.vhosts.has(vhost))
  )
    return [400, '{"reason":"no_such_vhost"}'];
  for (const { vhost, user, configure, write, read } of permissions) {
    broker.change(`lets ${qualify(vhost, user)} configure ${configure}`);
    disk.permissions.set(qualify(vhost, user), { configure, write, read });
  }
  for (const { vhost, name, value } of parameters) disk.policies.set(qualify(vhost, name), value);
  for (const { vhost, name, type, durable, auto_delete: autoDelete } of exchanges)
    if (!disk.exchanges.has(qualify(vhost, name)))
      disk.exchanges.set(qualify(vhost, name), { type, durable, autoDelete });
  for (const { vhost, name, durable, auto_delete, arguments: given } of queues)
    broker.declareQueue(qualify(vhost, name), durable, auto_delete, undefined, given);
  for (const { vhost, source, destination, routing_key: routingKey } of bindings)
    broker.bind({ source: qualify(vhost, source), destination: qualify(vhost, destination), routingKey });
  return DONE;
}

function remove(broker: Broker, kind: string, names: string[], query: string): Answer {
  const { disk } = broker;
  const { sentAtMs } = broker.timeline;
  if (kind === "users") {
    broker.change(`deletes user ${names[0]}`);
    for (const key of disk.permissions.keys()) if (nameOf(key) === names[0]) disk.permissions.delete(key);
    return disk.users.delete(names[0]) ? DONE : NOT_FOUND;
  }
  if (kind === "vhosts") return broker.deleteVhost(names[0], sentAtMs) ? DONE : NOT_FOUND;
  if (kind === "parameters") names.shift();
  const at = (index: number) => qualify(names[0], names[index]);
  if (kind === "parameters" || kind === "operator-policies")
    return disk.policies.delete(at(1)) ? DONE : NOT_FOUND;
  if (kind === "permissions") return disk.permissions.delete(at(1)) ? DONE : NOT_FOUND;
  if (kind === "exchanges") broker.deleteExchange(at(1));
  else if (kind === "bindings")
    broker.unbind({ source: at(2), destination: at(4), routingKey: names[5].replace("~", "") });
  else {
    const queue = disk.queues.get(at(1));
    if (!queue) return NOT_FOUND;
    const held =
      (query.includes("if-empty") && queue.ready.length > 0) ||
      (query.includes("if-unused") && queue.subscriptions.length > 0);
    if (held) return [400, '{"reason":"PRECONDITION_FAILED"}'];
    if (names[2] === "contents") broker.purge(queue, sentAtMs);
    else broker.deleteQueue(queue, sentAtMs);
  }
  return DONE;
}

/** A request that has been given up may still reach the broker. */
export function httpAgent(from: Process, wayTo: (origin: string) => [Path, Broker]): HttpAgent {
  const pending = new Set<{ reset(): void }>();
  const agent = {
    destroyed: false,
    async destroy() {
      agent.destroyed = true;
      for (const request of pending) request.reset();
    },
    request: ({ origin, method, path: url, body, headersTimeout }: any) =>
      new Promise<any>((resolve, reject) => {
        const [path, broker] = wayTo(origin);
        const end = (finish: () => void) => {
          cancel();
          pending.delete(request);
          path.streams.delete(request);
          finish();
        };
        const request = {
          reset: () => from.clock.after(0.5, () => end(() => reject(new Error("connect ECONNREFUSED")))),
        };
        const cancel = from.clock.after(headersTimeout, () =>
          end(() => reject(new Error("Headers Timeout Error"))),
        );
        if (agent.destroyed || path.state === "reset" || !broker.process) return void request.reset();
        pending.add(request);
        path.streams.add(request);
        const isRemoval = method === "DELETE" && !url.includes("global-parameters");
        new Lane(path, broker.process, false, isRemoval ? path.detour : undefined).send(() => {
          const [statusCode, text] = answer(broker, method, url, body);
          new Lane(path, from, true).send(() =>
            end(() => resolve({ statusCode, body: { text: async () => text } })),
          );
        });
      }),
  };
  return agent;
}
