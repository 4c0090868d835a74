/** One line that says whether all is well, and if not, what is wrong. */

import type { VNode } from "preact";
import { useEffect } from "preact/hooks";
import type { Health } from "../health.ts";
import type { Overview } from "../overview.ts";
import type { ApiError } from "./api.ts";
import { clock, sentence } from "./format.ts";
import { Prose, type Tone } from "./parts.tsx";

const TONES: Record<Health["title"], Tone> = {
  "Not serving": "bad",
  Degraded: "warn",
  "In maintenance": "busy",
  Healthy: "good",
};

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
  const { title, detail } = overview.health;
  return { tone: TONES[title], title, detail };
}
