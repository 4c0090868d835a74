/** Compares the nodes that could be read, and foresees what a starting proxy would make of them. */

import { labelOf, type Snapshot } from "../fleet/definitions/definitions.ts";
import { dialectOf } from "../fleet/definitions/dialects.ts";
import { itemOf, plan, type Step, unrelated } from "../fleet/definitions/plan.ts";
import { fleetsOf } from "../fleet/state/quorum.ts";
import { NOTHING } from "../fleet/definitions/reader.ts";
import { type FleetRecord, has, hasJoined } from "../fleet/state/record.ts";
import { translates } from "../translation/dialect.ts";
import { moveNotes } from "./move.ts";
import type { CheckedNode, Contents } from "./node.ts";

type ReadNode = CheckedNode & { readonly contents: Contents };
/** What the second has that the first knows nothing of. */
type Strange = (home: Snapshot, node: Snapshot) => string[];

export function compareNodes(all: readonly CheckedNode[]): void {
  const nodes = withoutTwins(all.filter((node): node is ReadNode => node.contents !== undefined));
  const expected = {
    users: ["guest", ...all.map(({ config }) => config.username)],
    vhosts: ["/", ...all.map(({ config }) => config.vhost)],
  };
  const strange: Strange = (home, node) => unrelated(home, node, expected).map(labelOf);
  const witnesses = nodes.map(({ config, contents }) => ({
    name: config.name,
    tag: "",
    found: contents.found,
  }));
  const record = fleetsOf(witnesses)[0]?.record;
  const usable = nodes.filter((node) => checkRecord(node, record));
  const home = record ? recordedHome(usable, record) : foundingHome(usable, strange);
  for (const node of usable) {
    if (!home || node === home) continue;
    if (isMember(node, record)) checkSoftware(home, node);
    checkDrift(home, node, record, strange);
  }
}

function withoutTwins(nodes: readonly ReadNode[]): ReadNode[] {
  return nodes.filter((node) => {
    const first = nodes.find(({ contents }) => contents.cluster === node.contents.cluster)!;
    if (first === node) return true;
    const advice = "give each node its own management URL, and list a cluster's brokers under one node";
    node.report.add("problem", `it is the same broker or cluster as node ${first.config.name}: ${advice}`);
    return false;
  });
}

function idOf({ contents: { found } }: ReadNode): string | undefined {
  return found.kind === "record" ? found.node : undefined;
}

function isMember(node: ReadNode, record: FleetRecord | undefined): boolean {
  const id = idOf(node);
  return record !== undefined && id !== undefined && hasJoined(record, id);
}

function checkRecord(
  { config: { name }, contents: { found }, report }: ReadNode,
  record?: FleetRecord,
): boolean {
  const adopt = `\`warren adopt ${name}\` makes it like the home`;
  if (found.kind === "newer") report.add("problem", "a newer Warren wrote its fleet record: upgrade Warren");
  else if (found.kind === "unreadable") report.add("problem", `its fleet record is damaged: ${adopt}`);
  else if (found.kind === "record" && found.record.fleet !== record?.fleet) {
    report.add("problem", `it belongs to another fleet: correct its url, or ${adopt}`);
  } else return true;
  return false;
}

function recordedHome(nodes: readonly ReadNode[], record: FleetRecord): ReadNode | undefined {
  const home = nodes.find((node) => idOf(node) === record.home.node);
  home?.report.add("ok", "it is the home");
  for (const { report } of home ? [] : nodes) {
    report.add("warning", "its drift is unknown, since the home could not be read: mend that node first");
  }
  return home;
}

function foundingHome(nodes: readonly ReadNode[], strange: Strange): ReadNode | undefined {
  const home = nodes.find((candidate) =>
    nodes.every(({ contents }) => strange(candidate.contents.snapshot, contents.snapshot).length === 0),
  );
  home?.report.add("ok", "of the nodes that answer, a first proxy would make this one the home");
  for (const { contents, report } of home ? [] : nodes) {
    const own = strange(NOTHING, contents.snapshot);
    if (own.length === 0) continue;
    const advice = "start the proxy, and choose the home with `warren promote NODE`";
    report.add("problem", `it and another node have different contents: ${advice}`, own);
  }
  return home;
}

function checkSoftware(home: ReadNode, { version, contents, report }: ReadNode): void {
  const series = (text: string): string => text.split(".", 2).join(".");
  if (version && home.version && series(version) !== series(home.version)) {
    report.add("warning", `it runs RabbitMQ ${version} and the home ${home.version}: finish the upgrade`);
  }
  const missing = home.contents.exchangeTypes.filter((type) => !contents.exchangeTypes.includes(type));
  if (missing.length > 0) {
    report.add("warning", "it lacks exchange types that the home has: enable the same plugins", missing);
  }
}

function checkDrift(home: ReadNode, node: ReadNode, record: FleetRecord | undefined, strange: Strange): void {
  const { config, contents, report } = node;
  const id = idOf(node);
  const marked = (mark: "diverged" | "draining"): boolean => !!record && !!id && has(record, id, mark);
  const adopt = `\`warren adopt ${config.name}\` lists what joining would remove`;
  const own = id ? [] : strange(home.contents.snapshot, contents.snapshot);
  if (own.length > 0) report.add("problem", `it has contents of its own: ${adopt}`, own);
  if (marked("draining"))
    report.add("warning", `it is drained: \`warren undrain ${config.name}\` brings it back`);

  const rules = { login: config.username, diverged: marked("diverged") };
  const planned = plan(home.contents.snapshot, contents.snapshot, rules);
  // Clients make their own exclusive queues on each node.
  let steps = planned.filter(({ action }) => action !== "await");
  if (steps.length === 0) report.add("ok", "its definitions match the home's");
  const isJoining = !isMember(node, record);
  const isMoving =
    !marked("draining") && translates(dialectOf(contents.snapshot), dialectOf(home.contents.snapshot));
  if (isJoining || isMoving) report.addNotes(moveNotes(home.contents, contents, isJoining ? planned : []));
  if (isJoining) steps = steps.filter(({ action }) => action !== "copy" && own.length === 0);
  const kinds = [
    [
      ["copy", "remove", "replace"],
      "it differs from the home: a running proxy syncs it, so make edits on the home",
    ],
    [["keep"], "it differs from the home in ways that sync leaves: make them alike by hand"],
    [["hold"], `it has another history than the home: ${adopt}`],
  ] as const;
  for (const [actions, message] of kinds) {
    const some = steps.filter(({ action }) => (actions as readonly string[]).includes(action));
    if (some.length > 0) report.add("warning", message, some.map(describeStep));
  }
}

function describeStep(step: Step): string {
  return `${labelOf(itemOf(step))} ${!step.node ? "is missing" : step.home ? "differs" : "is not on the home"}`;
}
