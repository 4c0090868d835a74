/** What befalls the brokers. Each fault has healed when it resolves. */

import { setTimeout as sleep } from "node:timers/promises";
import type { Relay } from "../fleet/relay.ts";
import { type Rabbit, until } from "../support/index.ts";

export const APP = { username: "app", password: "app-secret" };
export const OWN = { username: "own", password: "own-secret" };
const ALL = { configure: ".*", write: ".*", read: ".*" };

export interface Scene {
  brokers: Rabbit[];
  /** Both proxies reach the brokers through these. */
  relays: Relay[];
  victim: number;
  vhost: string;
  forMs: number;
  /** A fault that deletes the queues, one by one, sets this when the last has gone. */
  deletedAtMs?: number;
}

export function putUser(broker: Rabbit, { username, password }: typeof APP) {
  return broker.api("PUT", `/users/${username}`, {
    password,
    tags: username === OWN.username ? "administrator" : "",
  });
}

export function permit(broker: Rabbit, vhost: string, { username }: typeof APP, rights = ALL) {
  return broker.api("PUT", `/permissions/${encodeURIComponent(vhost)}/${username}`, rights);
}

export async function putVhost(broker: Rabbit, vhost: string) {
  await broker.api("PUT", `/vhosts/${vhost}`, {});
  for (const user of [OWN, APP]) await permit(broker, vhost, user);
}

async function lasting(forMs: number, begin: () => unknown, end: () => unknown) {
  await begin();
  await sleep(forMs);
  await end();
}

function pause({ brokers, victim, forMs }: Scene) {
  return lasting(
    forMs,
    () => brokers[victim].freeze(),
    () => brokers[victim].thaw(),
  );
}

function cut(relays: Relay[], forMs: number) {
  return lasting(
    forMs,
    () => relays.forEach((relay) => relay.cut()),
    () => relays.forEach((relay) => relay.heal()),
  );
}

async function reset({ relays, victim }: Scene) {
  relays[victim].breakSockets();
}

/** A connection outlives its login, so the change shows only once connections break. */
async function thenReset(scene: Scene, change: () => Promise<unknown>, undo: () => Promise<unknown>) {
  await lasting(scene.forMs / 2, change, () => reset(scene));
  await sleep(scene.forMs / 2);
  await undo();
}

const changePassword = (user: typeof APP) => (scene: Scene) =>
  thenReset(
    scene,
    () => putUser(scene.brokers[0], { ...user, password: "changed" }),
    () => putUser(scene.brokers[0], user),
  );

export const FAULTS: Record<string, (scene: Scene) => Promise<unknown>> = {
  pause,
  cut: ({ relays, victim, forMs }) => cut([relays[victim]], forMs),
  "cut-all": ({ relays, forMs }) => cut(relays, forMs),
  reset,
  kill: ({ brokers, victim, forMs }) =>
    lasting(
      forMs,
      () => brokers[victim].kill(),
      () => brokers[victim].start(),
    ),
  restart: ({ brokers, victim }) =>
    lasting(
      0,
      () => brokers[victim].stop(),
      () => brokers[victim].start(),
    ),
  maintenance({ brokers, victim, forMs }) {
    // RabbitMQ 3 gives up a drain if a connection closes by itself just then.
    const call = (name: string) => () =>
      until(() => brokers[victim].ctl("eval", `rabbit_maintenance:${name}().`).then(() => true));
    return lasting(forMs, call("drain"), call("revive"));
  },
  alarm({ brokers, victim, forMs }) {
    const set = (share: string) => () => brokers[victim].ctl("set_vm_memory_high_watermark", share);
    return lasting(forMs, set("0"), set("0.4"));
  },
  async "dead-api"(scene) {
    for (const { api } of scene.relays) api.cut();
    await pause(scene);
    // It stays dead while clients recover.
    await sleep(3000);
    for (const { api } of scene.relays) api.heal();
  },
  password: changePassword(APP),
  "own-password": changePassword(OWN),
  permissions: ({ brokers: [broker], vhost, forMs }) =>
    lasting(
      forMs,
      () => permit(broker, vhost, APP, { configure: "", write: "", read: "" }),
      () => permit(broker, vhost, APP),
    ),
  "own-vhost": (scene) =>
    thenReset(
      scene,
      () => scene.brokers[0].api("DELETE", `/permissions/%2F/${OWN.username}`),
      () => permit(scene.brokers[0], "/", OWN),
    ),
  async vhost(scene) {
    const [broker] = scene.brokers;
    await broker.api("DELETE", `/vhosts/${scene.vhost}`);
    scene.deletedAtMs = performance.now();
    await sleep(scene.forMs);
    await putVhost(broker, scene.vhost);
  },
};
