import { ADMIN, type Rabbit, startNode } from "../support/index.ts";

/** As close as 4.2 comes to the defaults of 4.3, with quorum queues. */
export function startNewNode(plugins: string[] = []) {
  const denied = ["transient_nonexcl_queues", "global_qos", "queue_master_locator"];
  const lines = [
    "default_queue_type = quorum",
    ...denied.map((name) => `deprecated_features.permit.${name} = false`),
  ];
  return startNode("new", { version: "4.2.5", plugins, extraConfig: lines.join("\n") });
}

export async function addMirroredVhost(broker: Rabbit, vhost: string) {
  await broker.api("PUT", `/vhosts/${vhost}`, {});
  await broker.api("PUT", `/permissions/${vhost}/${ADMIN.username}`, {
    configure: ".*",
    write: ".*",
    read: ".*",
  });
  const definition = { "ha-mode": "all", "ha-sync-mode": "automatic" };
  await broker.api("PUT", `/policies/${vhost}/mirror`, { pattern: "", definition });
}

/** Each queue's type, by its name. */
export async function typesOn(broker: Rabbit, vhost: string) {
  const queues = await broker.api<{ name: string; type: string }[]>(
    "GET",
    `/queues/${vhost}?disable_stats=true`,
  );
  return Object.fromEntries(queues.map(({ name, type }) => [name, type]));
}
