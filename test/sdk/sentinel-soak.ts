/** `npm run soak:sentinel -- [--rounds 21] [--quick]`. It fails if a message is skipped or a resume is slow. */

import { parseArgs } from "node:util";
import { cleanup, startNode } from "../support/index.ts";
import { rotate } from "./rotation.ts";
import { sentinelGroup } from "./support.ts";

const RESUME_TARGET_MS = 2000;

const { values } = parseArgs({
  options: { rounds: { type: "string", default: "21" }, quick: { type: "boolean" } },
});
const rounds = Number(values.rounds);
if (!Number.isInteger(rounds) || rounds < 1) throw new Error("--rounds takes a whole number");

try {
  const [node, group] = await Promise.all([startNode("a", { management: false }), sentinelGroup()]);
  const { rounds: report, ...totals } = await rotate({
    url: node.url,
    group,
    rounds,
    quick: values.quick,
    onRound: ({ fault, switchMs, resumeMs, repeats }) =>
      console.log(
        `${fault.padEnd(6)} switch after ${Math.round(switchMs)} ms, resumed ${Math.round(resumeMs)} ms later, ${repeats} repeats`,
      ),
  });
  const slowestResumeMs = Math.round(Math.max(...report.map(({ resumeMs }) => resumeMs)));
  console.log({ rounds, ...totals, slowestResumeMs });
  if (totals.skipped > 0 || totals.left > 0 || slowestResumeMs > RESUME_TARGET_MS) process.exitCode = 1;
} finally {
  await cleanup();
}
