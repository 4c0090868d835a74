import { execFileSync } from "node:child_process";
import { chownSync, readFileSync, statSync, symlinkSync, writeFileSync } from "node:fs";
import { join, resolve } from "node:path";
import { Ajv } from "ajv";
import { describe, expect, test } from "vitest";
import { parse, stringify } from "yaml";
import { loadConfig } from "../../src/config/config.ts";
import { configJsonSchema } from "../../src/config/json-schema.ts";
import { RABBIT_4 } from "../../src/dev/rabbit4-install.ts";
import { promtool } from "../admin/promtool.ts";
import { tempDir } from "../support/index.ts";

const read = (file: string) => readFileSync(file, "utf8");

describe("the JSON Schema", () => {
  const schema = JSON.parse(read("deploy/warren.schema.json"));
  const accepts = new Ajv({ allowUnionTypes: true }).compile(schema);
  const nodes = [{ name: "a", url: "amqp://a" }];

  test("is in step with the config (if not: npm run schema)", () => {
    expect(schema).toEqual(configJsonSchema());
  });

  test("accepts the example, variables and empty sections, and refuses mistakes", () => {
    expect(accepts(parse(read("deploy/warren.yaml")))).toBe(true);
    expect(accepts({ nodes, adminToken: "${T}", logLevel: "${LEVEL}", health: null })).toBe(true);
    for (const mistake of [{ lisen: 1 }, { logLevel: "loud" }, { adminToken: "short" }, { nodes: [] }]) {
      expect(accepts({ nodes, ...mistake }), JSON.stringify(mistake)).toBe(false);
    }
  });

  test("has no key that docs/configuration.md lacks", () => {
    const page = read("docs/configuration.md");
    const inner = (key: string) =>
      Object.keys(schema.properties[key].properties).map((name) => `${key}.${name}`);
    for (const key of [...Object.keys(schema.properties), ...["health", "limits"].flatMap(inner)]) {
      expect(page).toContain(`\`${key}`);
    }
  });
});

test("the Compose file gives its config the hosts, login, variables and ports that it uses, and a tested RabbitMQ", async () => {
  const { warren, ...brokers } = parse(read("deploy/compose.yaml"), { merge: true }).services;
  const env = Object.fromEntries(Object.keys(warren.environment).map((name) => [name, `${name}@/#-value`]));
  const config = await loadConfig("deploy/warren.yaml", env);
  expect(
    config.nodes.map(({ addresses, username, password }) => [addresses[0].host, username, password]),
  ).toEqual(
    Object.entries<any>(brokers).map(([name, { environment }]) => [
      name,
      environment.RABBITMQ_DEFAULT_USER,
      env[/\w+/.exec(environment.RABBITMQ_DEFAULT_PASS)![0]],
    ]),
  );
  expect(warren.ports.map((mapping: string) => Number(mapping.split(":").at(-1)))).toEqual(
    [config.listen, config.admin, config.managementListen].map((address) => address?.port),
  );
  for (const { image } of Object.values<any>(brokers)) expect(image).toContain(`:-${RABBIT_4}}`);
  expect(parseInt(warren.stop_grace_period) * 1000).toBeGreaterThan(config.shutdownTimeoutMs);
});

test("the alert rules pass promtool, and tell a failed node from a drained or blocked one", async () => {
  expect(await promtool("check", "rules", "--lint-fatal", "deploy/alerts.yaml")).toContain("SUCCESS");

  const steady = (series: string, value: number) => ({ series, values: `${value}+0x10` });
  const node = (name: string, state: string, draining: number) => [
    ...["up", "blocked", "down"].map((each) =>
      steady(`warren_node_state{node="${name}",state="${each}"}`, Number(each === state)),
    ),
    steady(`warren_node_draining{node="${name}"}`, draining),
  ];
  const firing = (alert: string, ...labels: string[]) => ({
    expr: `sum without (alertname, alertstate, severity, state) (ALERTS{alertname="${alert}",alertstate="firing"})`,
    eval_time: "5m",
    exp_samples: labels.map((text) => ({ labels: text, value: 1 })),
  });
  const input_series = [
    ...node("a", "up", 0),
    ...node("b", "down", 0),
    ...node("c", "down", 1),
    ...node("d", "blocked", 0),
    ...node("e", "down", 1),
    ...[
      ["a", 1, 1],
      ["b", 2, 0],
      ["c", 3, 0],
      ["d", 0, 1],
    ].flatMap(([name, out, majority]) => [
      steady(`warren_node_brokers_out{node="${name}"}`, Number(out)),
      steady(`warren_node_majority{node="${name}"}`, Number(majority)),
    ]),
    steady('warren_node_login_refused{node="a"}', 1),
    steady('warren_node_peers_unheard{node="a"}', 1),
    steady('warren_node_peers_unheard{node="d"}', 1),
    steady('warren_service{instance="1",state="not served"}', 1),
    steady('warren_service{instance="2",state="degraded"}', 1),
    steady('warren_node_messages{node="c"}', 0),
    steady('warren_node_messages{node="e"}', 15_500),
    steady('warren_node_home{job="warren",instance="1",node="a"}', 1),
    steady('warren_node_home{job="warren",instance="2",node="d"}', 1),
    ...[
      ["near", 320],
      ["far", 3600],
    ].flatMap(([use, expiry]) => [
      steady(`warren_certificate_start_time_seconds{use="${use}"}`, 0),
      steady(`warren_certificate_expiry_time_seconds{use="${use}"}`, Number(expiry)),
    ]),
  ];
  const promql_expr_test = [
    firing("WarrenNodeOut", '{node="b"}'),
    firing("WarrenDrainUnfinished", '{node="e"}'),
    firing("WarrenNotServing", '{instance="1"}'),
    firing("WarrenBrokerOut", '{node="a"}'),
    firing("WarrenMajorityLost", '{node="b"}'),
    firing("WarrenLoginRefused", '{node="a"}'),
    firing("WarrenPeersUnheard", '{node="d"}'),
    firing("WarrenNodeBlocked", '{node="d"}'),
    firing("WarrenProxiesDisagree", '{job="warren"}'),
    firing("WarrenCertificateExpiring", '{use="near"}'),
  ];
  const file = join(tempDir(), "test.yaml");
  const tests = [{ interval: "1m", input_series, promql_expr_test }];
  writeFileSync(file, stringify({ rule_files: [resolve("deploy/alerts.yaml")], tests }));
  expect(await promtool("test", "rules", file)).toContain("SUCCESS");
});

test("the Grafana dashboard's queries are valid, and count a queue once however many proxies report it", async () => {
  const { panels } = JSON.parse(read("deploy/grafana.json"));
  const queriesOf = ({ targets }: any): string[] =>
    targets.map(({ expr }: any) => expr.replaceAll("$__rate_interval", "1m").replace(/\$(job|vhost)/g, ".*"));
  const rules = panels
    .flatMap(queriesOf)
    .map((expr: string, index: number) => ({ record: `q${index}`, expr }));
  const rulesFile = join(tempDir(), "rules.yaml");
  writeFileSync(rulesFile, stringify({ groups: [{ name: "panels", rules }] }));

  const input_series = ["1", "2"].flatMap((instance) =>
    Object.entries({
      'warren_queue_messages{vhost="/",queue="jobs"': 40,
      'warren_node_messages{node="a"': 40,
      'warren_node_messages{node="b"': 7,
      'warren_node_state{node="a",state="down"': 0,
      'warren_node_state{node="b",state="down"': 1,
    }).map(([start, value]) => ({ series: `${start},instance="${instance}"}`, values: `${value}+0x2` })),
  );
  const shows = (title: string, labels: string, value: number) => ({
    expr: queriesOf(panels.find((panel: any) => panel.title === title))[0],
    eval_time: "1m",
    exp_samples: [{ labels, value }],
  });
  const promql_expr_test = [
    shows("Fullest queues", '{vhost="/",queue="jobs"}', 40),
    shows("Messages on dead nodes", "{}", 7),
  ];
  const file = join(tempDir(), "test.yaml");
  const tests = [{ interval: "1m", input_series, promql_expr_test }];
  writeFileSync(file, stringify({ rule_files: [rulesFile], tests }));
  expect(await promtool("test", "rules", file)).toContain("SUCCESS");
});

test.each(["ExecStartPre", "ExecReload"])(
  "the unit's first %s gives the service a key that root put in its folder, and follows no link",
  (key) => {
    const [state, elsewhere] = [tempDir(), join(tempDir(), "other")];
    const me = process.getuid!();
    // Only root can give a file away. Anyone else still sees which files the command reaches.
    const service = me === 0 ? 61234 : me;
    chownSync(state, service, -1);
    for (const file of [join(state, "server.key"), elsewhere]) writeFileSync(file, "", { mode: 0o600 });
    symlinkSync(elsewhere, join(state, "link"));

    const [, line] = new RegExp(`^${key}=(.*)`, "m").exec(read("deploy/warren.service"))!;
    expect(line, "it must run as root").toMatch(/^\+/);
    const [program, ...args] = line.slice(1).replaceAll("/var/lib/warren", state).split(" ");
    expect(String(execFileSync(program, ["--verbose", ...args]))).toContain("server.key");
    expect([statSync(join(state, "server.key")).uid, statSync(elsewhere).uid]).toEqual([service, me]);
  },
);

test("the README's three configs are valid", async () => {
  const configs = [...read("README.md").matchAll(/```yaml\n(.*?)```/gs)].map(([, text]) => text);
  expect(configs).toHaveLength(3);
  for (const text of configs) {
    const file = join(tempDir(), "warren.yaml");
    writeFileSync(file, text);
    expect((await loadConfig(file, { PASSWORD: "p@ss" })).nodes[0].password).toBe("p@ss");
  }
});
