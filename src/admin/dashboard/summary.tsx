/** One line that says whether all is well, and if not, what is wrong. */

import type { VNode } from "preact";
import { useEffect } from "preact/hooks";
import { drainsOf } from "../drain-facts.ts";
import { drainMark } from "../node-facts.ts";
import { proxyTrouble } from "../proxy-facts.ts";
import type { Overview } from "../overview.ts";
import type { ApiError } from "./api.ts";
import { certificateWarning } from "./certificates.tsx";
import { clock, plural, sentence } from "./format.ts";
import { Prose, type Tone } from "./parts.tsx";

interface Headline {
  readonly tone: Tone;
  readonly title: string;
  readonly detail: string;
}

export function Summary({ overview, error }: { overview?: Overview; error?: ApiError }): VNode {
  const { tone, title, detail } = headlineOf(overview, error);
  useEffect(() => {
    document.title = tone === "good" ? "Warren" : `${title} · Warren`;
  }, [tone, title]);
  return (
    <p class={`summary ${tone}`} role="status">
      <strong>{title}</strong>{" "}
      <span>
        <Prose text={detail} />
      </span>
    </p>
  );
}

function headlineOf(overview: Overview | undefined, error: ApiError | undefined): Headline {
  if (error) {
    const shown = overview ? ` What you see is from ${clock(overview.timeMs)}.` : "";
    return { tone: "bad", title: "No contact", detail: `${sentence(error.message)}.${shown}` };
  }
  if (!overview) return { tone: "quiet", title: "Loading", detail: "" };
  const { ready, reason, nodes, proxies, drift, failures, certificates, timeMs } = overview;
  // Each card has its own reason.
  if (nodes.every(({ state }) => state === "down"))
    return { tone: "bad", title: "Not serving", detail: "Every node is down." };
  if (!ready) return { tone: "bad", title: "Not serving", detail: `${sentence(reason)}.` };

  const away = nodes.filter(({ state }) => state !== "up");
  const faults = [
    ...nodes.flatMap((node) =>
      node.state === "up" && node.reason ? [`node ${node.name} needs attention`] : [],
    ),
    ...nodes.flatMap(({ name, state, brokers }) =>
      state === "up" && brokers.some(({ alive }) => !alive) ? [`a broker of node ${name} is down`] : [],
    ),
    ...nodes.flatMap((node) =>
      drainMark(node) === "drain unfinished"
        ? [`the drain of node ${node.name} did not finish, with ${plural(node.messages!, "message")} left`]
        : [],
    ),
    ...proxies.flatMap((row) => {
      const trouble = row.retired ? undefined : proxyTrouble(row, proxies);
      return trouble ? [`proxy ${row.name} ${trouble}`] : [];
    }),
    ...drift.flatMap(({ node, differences }) =>
      differences.length > 0 ? [`node ${node} differs from the home`] : [],
    ),
    ...failures.map(({ message }) => message),
    ...certificates.flatMap((row) => certificateWarning(row, timeMs) ?? []),
  ];
  const migrations = nodes.flatMap(drainsOf).filter(({ vhost }) => vhost !== undefined);
  const notes = [
    ...away.map(({ name, state }) => `node ${name} is ${state}`),
    ...migrations.map(({ title }) => `the ${title} is under way`),
    ...new Set(faults),
  ];
  if (notes.length === 0) {
    const detail =
      ["The node is up.", "Both nodes are up."][nodes.length - 1] ?? `All ${nodes.length} nodes are up.`;
    return { tone: "good", title: "Healthy", detail };
  }
  // A drained node is expected to be switched off.
  const isPlanned = faults.length === 0 && away.every(({ draining }) => draining);
  const served =
    away.length > 0 ? ` Serving from ${nodes.length - away.length} of ${nodes.length} nodes.` : "";
  return {
    tone: isPlanned ? "busy" : "warn",
    title: isPlanned ? "In maintenance" : "Degraded",
    detail: `${sentence(notes.join("; "))}.${away.length < nodes.length ? served : ""}`,
  };
}
