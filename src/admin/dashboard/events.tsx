import type { VNode } from "preact";
import type { FleetEvent } from "../../fleet/journal.ts";
import { clock, sentence } from "./format.ts";
import { Panel, Prose } from "./parts.tsx";

const TONES = { info: "quiet", warn: "warn", error: "bad" } as const;
const DAY_MS = 86_400_000;

export function Events({ events }: { events: readonly FleetEvent[] }): VNode {
  return (
    <Panel title="Events">
      {events.length === 0 && <p class="empty">Nothing has happened yet.</p>}
      <ol class="events scroll" tabIndex={0} aria-label="Recent events, newest first">
        {events.map(({ id, time, level, message, details }) => (
          <li key={id} class={TONES[level]}>
            <time dateTime={time}>
              {Date.now() - Date.parse(time) >= DAY_MS && `${new Date(time).toDateString().slice(4, 10)} `}
              {clock(time)}
            </time>
            {details.length === 0 ? (
              <span>
                <Prose text={sentence(message)} />
              </span>
            ) : (
              <details>
                <summary>{sentence(message)}</summary>
                <ul>
                  {details.map((text) => (
                    <li>{text}</li>
                  ))}
                </ul>
              </details>
            )}
          </li>
        ))}
      </ol>
    </Panel>
  );
}
