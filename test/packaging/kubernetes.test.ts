import { mkdirSync, readdirSync, readFileSync, writeFileSync } from "node:fs";
import { dirname, join } from "node:path";
import { Certificate, Issuer } from "@kubernetes-models/cert-manager/cert-manager.io/v1";
import { Deployment } from "kubernetes-models/apps/v1";
import { PodDisruptionBudget } from "kubernetes-models/policy/v1";
import { ConfigMap, Service } from "kubernetes-models/v1";
import { Agent, request } from "undici";
import { expect, onTestFinished, test } from "vitest";
import { parse, parseAllDocuments, stringify } from "yaml";
import { loadConfig } from "../../src/config/config.ts";
import { Child } from "../../src/dev/child.ts";
import { makeCa } from "../certs/pki.ts";
import { ADMIN, CLI, reservePort, runCli, startNode, tempDir, until } from "../support/index.ts";

const MODELS: Record<string, any> = {
  Certificate,
  ConfigMap,
  Deployment,
  Issuer,
  PodDisruptionBudget,
  Service,
};

const manifests: any[] = readdirSync("deploy/kubernetes").flatMap((file) =>
  parseAllDocuments(readFileSync(join("deploy/kubernetes", file), "utf8")).map((document) => document.toJS()),
);
const ofKind = (kind: string) => manifests.filter((manifest) => manifest.kind === kind);
const { metadata: podMetadata, spec: pod } = ofKind("Deployment")[0].spec.template;
const [container] = pod.containers;
const configText = ofKind("ConfigMap")[0].data["warren.yaml"];

/** The schemas allow any further field, which the API server refuses. One that they never look at is such a field. */
function validate(manifest: any) {
  const unread = new Set<string>();
  const watch = (value: any, path: string): any => {
    if (typeof value !== "object" || value === null) return value;
    const copy = Array.isArray(value) ? [] : {};
    for (const [key, inner] of Object.entries(value)) {
      const watched = watch(inner, `${path}.${key}`);
      unread.add(`${path}.${key}`);
      Object.defineProperty(copy, key, {
        enumerable: true,
        get: () => (unread.delete(`${path}.${key}`), watched),
      });
    }
    return copy;
  };
  Object.setPrototypeOf(watch(manifest, ""), MODELS[manifest.kind].prototype).validate();
  if (unread.size > 0) throw new Error(`unknown fields: ${[...unread].join(", ")}`);
}

test("the manifests match the schemas of Kubernetes and cert-manager, which do refuse mistakes", () => {
  expect(new Set(manifests.map(({ kind }) => kind))).toEqual(new Set(Object.keys(MODELS)));
  for (const manifest of manifests) validate(manifest);
  const changed = (from: string, to: string) =>
    JSON.parse(JSON.stringify(ofKind("Deployment")[0]).replace(from, to));
  expect(() => validate(changed('"periodSeconds":2', '"periodSeconds":"2s"'))).toThrow(/periodSeconds/);
  expect(() => validate(changed("readinessProbe", "readynessProbe"))).toThrow(/readynessProbe/);
});

test("the manifests agree with each other and with their config", async () => {
  const file = join(tempDir(), "warren.yaml");
  writeFileSync(file, configText);
  mkdirSync(join(dirname(file), "rabbitmq"));
  writeFileSync(join(dirname(file), "rabbitmq/password"), "secret");
  const config = await loadConfig(
    file,
    Object.fromEntries(container.env.map(({ name }: any) => [name, name])),
  );
  const ports = Object.fromEntries(
    container.ports.map(({ name, containerPort }: any) => [name, containerPort]),
  );
  expect(ports).toEqual({
    amqp: config.listen!.port,
    amqps: config.tls!.listen.port,
    management: config.managementListen!.port,
    admin: config.admin.port,
  });
  for (const { spec } of ofKind("Service")) {
    expect(spec.selector).toEqual(podMetadata.labels);
    for (const { port, targetPort } of spec.ports) expect(ports[targetPort]).toBe(port);
  }
  expect(ofKind("PodDisruptionBudget")[0].spec.selector.matchLabels).toEqual(podMetadata.labels);
  const preStopMs = 1000 * Number(container.lifecycle.preStop.exec.command[1]);
  expect(1000 * pod.terminationGracePeriodSeconds).toBeGreaterThan(preStopMs + config.shutdownTimeoutMs);
});

test("a proxy with the pod's config, files and variables passes its probes, and is alive while RabbitMQ is not", async () => {
  const [node, ca] = await Promise.all([startNode(), makeCa()]);
  const { secret } = pod.volumes[0].projected.sources[1];
  const { spec } = ofKind("Certificate").find(({ spec }) => spec.secretName === secret.name);
  const { cert, key } = await ca.issue("warren", { hosts: spec.dnsNames });
  const secrets: Record<string, string> = {
    ...ADMIN,
    token: "a-token-of-some-length",
    "tls.crt": cert,
    "tls.key": key,
    "ca.crt": ca.pem,
  };
  const dir = tempDir();
  for (const item of pod.volumes[0].projected.sources.flatMap((source: any) => source.secret?.items ?? [])) {
    mkdirSync(dirname(join(dir, item.path)), { recursive: true });
    writeFileSync(join(dir, item.path), secrets[item.key]);
  }

  // Only the addresses differ from a pod's.
  const admin = await reservePort();
  const config = parse(configText);
  const url = config.nodes[0].url[0].replace(/@.*/, `@127.0.0.1:${node.port}`);
  const nodes = [{ ...config.nodes[0], url, management: node.managementUrl }];
  const file = join(dir, "warren.yaml");
  writeFileSync(
    file,
    stringify({ ...config, nodes, admin, listen: 0, managementListen: 0, tls: { ...config.tls, listen: 0 } }),
  );
  const env = Object.fromEntries(
    container.env.map(({ name, value, valueFrom }: any) => [
      name,
      value?.replace(container.volumeMounts[0].mountPath, dir).replace("15680", admin) ??
        secrets[valueFrom.secretKeyRef.key],
    ]),
  );
  const proxy = new Child([process.execPath, CLI, "proxy", "--config", file], { env });
  onTestFinished(() => proxy.kill());

  const probe = async ({ httpGet: { scheme, path } }: any) => {
    const dispatcher = new Agent({ connect: { ca: ca.pem } });
    const { statusCode, body } = await request(`${scheme}://localhost:${admin}${path}`, {
      dispatcher,
      reset: true,
    });
    await body.dump();
    return statusCode;
  };
  await until(async () => (await probe(container.readinessProbe)) === 200);
  expect((await runCli(["status"], { env })).stdout).toMatch(/^main +up/m);
  await node.kill();
  await until(async () => (await probe(container.readinessProbe)) === 503);
  expect(await probe(container.livenessProbe)).toBe(200);
});
