import { writeFileSync } from "node:fs";
import { join } from "node:path";
import { connect } from "amqplib";
import { afterEach, beforeAll, describe, expect, test } from "vitest";
import { stringify } from "yaml";
import { type Ca, makeCa } from "../certs/pki.ts";
import { afterTest, endTest, startProxy } from "../fleet/harness.ts";
import { ADMIN, nodeEntry, type Rabbit, reservePort, runCli, startNode, tempDir } from "../support/index.ts";

afterEach(endTest);

describe("a node that takes the PROXY protocol", () => {
  let ca: Ca;
  let node: Rabbit;
  let tlsPort: number;
  beforeAll(async () => {
    ca = await makeCa();
    const { files } = await ca.issue("rabbit", { hosts: ["localhost"] });
    tlsPort = await reservePort();
    const extraConfig = [
      `listeners.ssl.1 = 127.0.0.1:${tlsPort}`,
      `ssl_options.certfile = ${files.cert}`,
      `ssl_options.keyfile = ${files.key}`,
      "ssl_options.verify = verify_none",
      "ssl_options.fail_if_no_peer_cert = false",
    ].join("\n");
    node = await startNode("a", { proxyProtocol: true, extraConfig });
  });

  test.each(["amqp", "amqps"])(
    "sees each client's own address over %s, also in quick succession",
    async (scheme) => {
      const secure = { url: `amqps://${ADMIN.username}:${ADMIN.password}@localhost:${tlsPort}` };
      const warren = await startProxy({
        nodes: [{ ...nodeEntry(node), ...(scheme === "amqps" && secure), proxyProtocol: true }],
        ...(scheme === "amqps" && { nodeTls: { ca: ca.file } }),
      });
      const net = scheme === "amqp" ? "127.0.2" : "127.0.3";
      // Its link would otherwise pass to the next client of this login.
      await (await connect(warren.url, { localAddress: `${net}.1` })).close();
      const client = (await connect(warren.url, { localAddress: `${net}.2` })).on("error", () => {});
      afterTest(() => client.close());
      const sources = async () =>
        (await node.api<any[]>("GET", "/connections?disable_stats=true&columns=name"))
          .map(({ name }) => name.split(":")[0])
          .filter((host) => host.startsWith(net));
      await expect.poll(sources).toEqual([`${net}.2`]);
      expect(await runCli(["check", "--config", warren.configFile])).toMatchObject({ code: 0 });
    },
  );
});

test.each([
  ["fails where a node would take remote clients for local ones", { listen: "0.0.0.0:5672" }, 1],
  ["fails behind a balancer on the same machine too", { proxyProtocol: { from: ["127.0.0.1"] } }, 1],
  ["passes once the local users are listed", { listen: "0.0.0.0:5672", loopbackUsers: ["guest"] }, 0],
  ["passes when only local clients can connect", {}, 0],
])("check %s", async (_, config, code) => {
  const file = join(tempDir(), "warren.yaml");
  writeFileSync(file, stringify({ ...config, nodes: [{ name: "a", url: "amqp://localhost" }] }));
  const result = await runCli(["check", "--offline", "--config", file]);
  expect(result.stdout.includes("takes remote clients for local ones")).toBe(code === 1);
  expect(result.code).toBe(code);
});
