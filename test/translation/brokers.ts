import { once } from "node:events";
import { createServer, request } from "node:http";
import type { AddressInfo } from "node:net";
import { ADMIN, onCleanup, type Rabbit, startNode } from "../support/index.ts";

const DENIED = ["transient_nonexcl_queues", "global_qos", "queue_master_locator"];

/** As close as 4.2 comes to the defaults of 4.3, with quorum queues. */
export function startNewNode(plugins: string[] = [], extraConfig = "default_queue_type = quorum") {
  const lines = [extraConfig, ...DENIED.map((name) => `deprecated_features.permit.${name} = false`)];
  return startNode("new", { version: "4.2.5", plugins, extraConfig: lines.join("\n") });
}

/** Its management API like that of 4.0, which does not say what the configuration denies. */
export async function hideDenials(broker: Rabbit) {
  const server = createServer((incoming, outgoing) => {
    const { url, method, headers } = incoming;
    if (url === "/api/deprecated-features") {
      const features = DENIED.map((name) => ({ name, deprecation_phase: "permitted_by_default" }));
      return void outgoing.end(JSON.stringify(features));
    }
    const forwarded = request(broker.managementUrl + url, { method, headers }, (answer) =>
      answer.pipe(outgoing.writeHead(answer.statusCode!, answer.headers)),
    );
    incoming.pipe(forwarded.on("error", () => outgoing.destroy()));
  });
  await once(server.listen(0, "127.0.0.1"), "listening");
  onCleanup(() => server.close().closeAllConnections());
  return `http://127.0.0.1:${(server.address() as AddressInfo).port}`;
}

export async function addVhost(broker: Rabbit, vhost: string, settings = {}) {
  await broker.api("PUT", `/vhosts/${vhost}`, settings);
  await broker.api("PUT", `/permissions/${vhost}/${ADMIN.username}`, {
    configure: ".*",
    write: ".*",
    read: ".*",
  });
}

export async function addMirroredVhost(broker: Rabbit, vhost: string) {
  await addVhost(broker, vhost);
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
