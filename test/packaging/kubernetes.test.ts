import { mkdirSync, readdirSync, readFileSync, writeFileSync } from "node:fs";
import { once } from "node:events";
import { type AddressInfo, createServer } from "node:net";
import { dirname, join } from "node:path";
import { Certificate, Issuer } from "@kubernetes-models/cert-manager/cert-manager.io/v1";
import { connect } from "amqplib";
import { Deployment } from "kubernetes-models/apps/v1";
import { PodDisruptionBudget } from "kubernetes-models/policy/v1";
import { ConfigMap, Pod, Service } from "kubernetes-models/v1";
import { Agent, request } from "undici";
import { beforeAll, describe, expect, onTestFinished, test } from "vitest";
import { parse, parseAllDocuments, stringify } from "yaml";
import { loadConfig } from "../../src/config/config.ts";
import { Child } from "../../src/dev/child.ts";
import { makeCa } from "../certs/pki.ts";
import {
  ADMIN,
  CLI,
  onCleanup,
  type Rabbit,
  reservePort,
  runCli,
  startNode,
  tempDir,
  until,
} from "../support/index.ts";
import { addSidecarLogin, SIDECAR, sidecarPasswordFile, startSidecar } from "../support/sidecar.ts";

const MODELS: Record<string, any> = {
  Certificate,
  ConfigMap,
  Deployment,
  Issuer,
  Pod,
  PodDisruptionBudget,
  Service,
};

const manifestsIn = (dir: string): any[] =>
  readdirSync(dir)
    .filter((file) => file.endsWith(".yaml"))
    .flatMap((file) =>
      parseAllDocuments(readFileSync(join(dir, file), "utf8")).map((document) => document.toJS()),
    );
const manifests = manifestsIn("deploy/kubernetes");
const [application] = manifestsIn("deploy/kubernetes/examples");
const ofKind = (kind: string) => manifests.filter((manifest) => manifest.kind === kind);
const { metadata: podMetadata, spec: pod } = ofKind("Deployment")[0].spec.template;
const [container] = pod.containers;
const configText = ofKind("ConfigMap")[0].data["warren.yaml"];
const [cluster] = ofKind("RabbitmqCluster");
const brokerPod = cluster.spec.override.statefulSet.spec.template.spec;
const hook: string[] = brokerPod.containers[0].lifecycle.preStop.exec.command;
const [sidecar] = application.spec.template.spec.initContainers;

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
  const all = [
    ...manifests.filter((manifest) => manifest !== cluster),
    application,
    { apiVersion: "v1", kind: "Pod", spec: brokerPod },
  ];
  expect(new Set(all.map(({ kind }) => kind))).toEqual(new Set(Object.keys(MODELS)));
  for (const manifest of all) validate(manifest);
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

  // The operator's names for its pods and their Service.
  const { name } = cluster.metadata;
  const hosts = Array.from(
    { length: cluster.spec.replicas },
    (_, index) => `${name}-server-${index}.${name}-nodes`,
  );
  expect(config.nodes[0].addresses).toEqual(hosts.map((host) => ({ host, port: 5672, tls: false })));
  expect(sidecar.args.slice(2).map((url: string) => new URL(url).host)).toEqual(hosts);
  const [, host, port] = /admin=(.*):(.*)/.exec(hook[2])!;
  expect(ofKind("Service").find(({ metadata }) => metadata.name === host).spec.ports[0].port).toBe(
    Number(port),
  );
  expect(ofKind("Certificate")[0].spec.dnsNames).toContain(host);
  expect(ofKind("Deployment")).toHaveLength(1);
});

const TOKEN = "a-token-of-some-length";
const OPERATORS_HOOK = ["await_online_quorum_plus_one", "await_online_synchronized_mirror", "drain"].map(
  (command) => `${command} -t ${cluster.spec.terminationGracePeriodSeconds}`,
);

/** Writes the Secrets' files as a projected volume has them. */
function project({ projected }: any, secrets: Record<string, string>) {
  const dir = tempDir();
  for (const item of projected.sources.flatMap((source: any) => source.secret?.items ?? [])) {
    mkdirSync(dirname(join(dir, item.path)), { recursive: true });
    if (item.key in secrets) writeFileSync(join(dir, item.path), secrets[item.key]);
  }
  return dir;
}

/** Runs the brokers' hook with other paths and addresses. Returns the pod's log, in which `rabbitmq-upgrade` only writes its arguments. */
async function runHook(
  adminPort: number,
  secrets: Record<string, string>,
  { brokerPort = 1, marker = "" } = {},
) {
  const dir = project(brokerPod.volumes[0], secrets);
  writeFileSync(join(dir, "skipPreStopChecks"), marker);
  writeFileSync(join(dir, "log"), "");
  writeFileSync(join(dir, "rabbitmq-upgrade"), `#!/bin/sh\necho "$@" >>${dir}/log\n`, { mode: 0o755 });
  const changes = [
    [brokerPod.containers[0].volumeMounts[0].mountPath, dir],
    ["/etc/pod-info", dir],
    ["/proc/1/fd/1", `${dir}/log`],
    ["warren-admin:15680", `localhost:${adminPort}`],
    [":5672", `:${brokerPort}`],
  ];
  const script = changes.reduce(
    (text, [from, to]) => (expect(text).toContain(from), text.replaceAll(from, to)),
    hook[2],
  );
  const env = { PATH: `${dir}:${process.env.PATH}`, MY_POD_NAME: "127.0", K8S_SERVICE_NAME: "0.1" };
  const child = new Child([hook[0], hook[1], script], { env });
  expect((await child.endWithin(100_000)).code).toBe(0);
  const log = readFileSync(join(dir, "log"), "utf8");
  expect(log + child.output).not.toContain(TOKEN);
  return log.split("\n").filter(Boolean);
}

describe("with the pods' configs, files and variables", () => {
  let brokers: Rabbit[];
  let secrets: Record<string, string>;
  let env: Record<string, string>;
  let admin: number;

  const probe = async ({ httpGet: { scheme, path } }: any) => {
    const dispatcher = new Agent({ connect: { ca: secrets["ca.crt"] } });
    const { statusCode, body } = await request(`${scheme}://localhost:${admin}${path}`, {
      dispatcher,
      reset: true,
    });
    await body.dump();
    return statusCode;
  };

  beforeAll(async () => {
    const ca = await makeCa();
    brokers = [await startNode("a")];
    await addSidecarLogin(brokers[0]);
    brokers.push(await startNode("b", { clusterWith: brokers[0] }));
    const { secret } = pod.volumes[0].projected.sources[1];
    const { spec } = ofKind("Certificate").find(({ spec }) => spec.secretName === secret.name);
    const { cert, key } = await ca.issue("warren", { hosts: spec.dnsNames });
    secrets = { ...ADMIN, token: TOKEN, "tls.crt": cert, "tls.key": key, "ca.crt": ca.pem };
    const dir = project(pod.volumes[0], secrets);

    // Only the addresses differ from a pod's.
    admin = await reservePort();
    const config = parse(configText.replace("# sidecars:", "sidecars:"));
    const url = brokers.map(({ port }) => config.nodes[0].url[0].replace(/@.*/, `@127.0.0.1:${port}`));
    const nodes = [
      { ...config.nodes[0], url, management: brokers.map(({ managementUrl }) => managementUrl) },
    ];
    const file = join(dir, "warren.yaml");
    writeFileSync(
      file,
      stringify({
        ...config,
        nodes,
        admin,
        listen: 0,
        managementListen: 0,
        tls: { ...config.tls, listen: 0 },
      }),
    );
    env = Object.fromEntries(
      container.env.map(({ name, value, valueFrom }: any) => [
        name,
        value?.replace(container.volumeMounts[0].mountPath, dir).replace("15680", admin) ??
          (valueFrom.secretKeyRef.name === "warren-sidecar" ? SIDECAR : secrets)[valueFrom.secretKeyRef.key],
      ]),
    );
    const proxy = new Child([process.execPath, CLI, "proxy", "--config", file], { env });
    onCleanup(() => proxy.kill());
    await until(async () => (await probe(container.readinessProbe)) === 200);
  });

  test("a broker's hook goes on to the operator's whatever Warren does, and does nothing if the cluster is deleted", async () => {
    const silent = createServer((socket) => socket.resume()).listen(0, "127.0.0.1");
    onTestFinished(() => void silent.close());
    await once(silent, "listening");
    const brokerPort = brokers[0].port;
    const cases = {
      "Connection refused": runHook(await reservePort(), secrets),
      "no answer": runHook((silent.address() as AddressInfo).port, secrets),
      "has no broker": runHook(admin, secrets),
      "the one given is wrong": runHook(admin, { ...secrets, token: "another" }, { brokerPort }),
      "certificate verify failed": runHook(
        admin,
        { ...secrets, "ca.crt": (await makeCa()).pem },
        { brokerPort },
      ),
      "No such file": runHook(admin, {}, { brokerPort }),
    };
    for (const [reason, running] of Object.entries(cases)) {
      const log = await running;
      expect(log[0]).toMatch(/^Warren did not drain 127\.0\.0\.1:/);
      expect(log.join("\n")).toContain(reason);
      expect(log.slice(-3)).toEqual(OPERATORS_HOOK);
    }
    expect(await runHook(admin, secrets, { brokerPort, marker: "true" })).toEqual([]);
    expect((await runCli(["status"], { env })).stdout).toMatch(/^Healthy.*^main +up/ms);
  });

  test("the hook drains its broker, and a sidecar's client keeps its exclusive queue when that stops", async () => {
    const [, flag, ...urls] = sidecar.args;
    const running = await startSidecar(
      brokers.map(({ port }, index) => urls[index].replace(/@[^/]*/, `@127.0.0.1:${port}`)),
      { args: [flag.split("=")[0], sidecarPasswordFile()] },
    );
    const [, ...startupProbe] = sidecar.startupProbe.exec.command.map((word: string) =>
      word.replace("15680", String(running.adminPort)),
    );
    const startup = async () => (await new Child([process.execPath, ...startupProbe]).exited).code;
    expect(await startup()).toBe(0);

    await until(async () => (await running.nodes())[0].brokers.every(({ alive }: any) => alive));
    const connection = (await connect(running.url)).on("error", () => {});
    const channel = await connection.createConfirmChannel();
    await channel.assertQueue("own", { exclusive: true });
    channel.sendToQueue("own", Buffer.from("kept"));
    await channel.waitForConfirms();
    const { node } = await brokers[0].api<{ node: string }>("GET", "/queues/%2F/own?disable_stats=true");
    const broker = brokers.find(({ erlangName }) => erlangName === node)!;

    expect(await runHook(admin, secrets, { brokerPort: broker.port })).toEqual([
      expect.stringMatching(/^Warren drained .*"closed":\[\].*"lost":\[\].*"silent":\[\]/),
      ...OPERATORS_HOOK,
    ]);
    await broker.kill();
    expect(await channel.get("own")).toMatchObject({ content: Buffer.from("kept") });

    await Promise.all(brokers.map((each) => each.kill()));
    await until(async () => (await startup()) === 1);
  });

  test("a proxy is alive while RabbitMQ is not", async () => {
    await Promise.all(brokers.map((broker) => broker.kill()));
    await until(async () => (await probe(container.readinessProbe)) === 503);
    expect(await probe(container.livenessProbe)).toBe(200);
  });
});
