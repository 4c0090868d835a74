import { readFileSync } from "node:fs";
import { join } from "node:path";
import { connect } from "node:tls";
import { once } from "node:events";
import { Agent, request } from "undici";
import { expect, test } from "vitest";
import { reservePort, runCli, startNode, startWarren, tempDir, until } from "../support/index.ts";

test("admin and managementListen serve HTTPS with the listener's certificate, also once it is replaced", async () => {
  const dir = tempDir();
  const caDir = join(dir, "ca");
  const [node] = await Promise.all([startNode(), runCli(["certs", "init", "--ca-dir", caDir])]);
  const caFile = join(caDir, "ca.pem");
  const ca = readFileSync(caFile);
  const managementListen = await reservePort();
  const tlsOf = (name: string, https = ["admin", "managementListen"]) => ({
    listen: 0,
    cert: join(dir, `${name}.pem`),
    key: join(dir, `${name}.key`),
    clientCa: caFile,
    renew: { caDir, name, hosts: "127.0.0.1" },
    https,
  });
  const config = { nodes: [node], managementListen };
  const warren = await startWarren({ ...config, tls: tlsOf("first") }, { waitFor: "nothing" });
  const get = async (port: number, path: string) => {
    const { body } = await request(`https://127.0.0.1:${port}${path}`, {
      dispatcher: new Agent({ connect: { ca } }),
      headers: { authorization: `Basic ${btoa("guest:guest")}` },
      reset: true,
    });
    return body.text();
  };
  await until(async () => (await get(warren.adminPort, "/readyz")) === "ready\n");
  expect(JSON.parse(await get(managementListen, "/api/whoami")).name).toBe("guest");
  await expect(warren.get("/readyz")).rejects.toThrow();

  const status = (...args: string[]) => runCli(["status", "--admin", ...args]);
  const address = `127.0.0.1:${warren.adminPort}`;
  expect((await status(`https://${address}`, "--admin-ca", caFile)).stdout).toMatch(/^a +up/m);
  expect((await status(`https://${address}`)).stderr).toMatch(/certificate.*--admin-ca/);
  expect((await status(address)).stderr).toContain("https://");

  const nameAt = async (port: number) => {
    const socket = connect({ host: "127.0.0.1", port, ca });
    await once(socket, "secureConnect");
    const { subject } = socket.getPeerCertificate();
    socket.destroy();
    return subject.CN;
  };
  warren.reload({ ...config, tls: tlsOf("second") });
  await until(() => warren.logs.some(({ msg }) => msg === "config reloaded"));
  expect([await nameAt(warren.adminPort), await nameAt(managementListen)]).toEqual(["second", "second"]);

  warren.reload({ ...config, tls: tlsOf("second", ["admin"]) });
  await until(() => warren.logs.some(({ reason }) => /tls\.https.*needs a restart/.test(reason)));
});
