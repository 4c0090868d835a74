/** Each drain that is under way: how far it is, and for each queue why it waits and what to do. */

import type { VNode } from "preact";
import { useRef } from "preact/hooks";
import type { WaitingQueue } from "../../fleet/drain-progress.ts";
import type { NodeStatus } from "../../fleet/status.ts";
import { drainsOf, type NamedDrain } from "../drain-facts.ts";
import { count, plural, sentence } from "./format.ts";
import { type Column, Named, Panel, Prose, Table } from "./parts.tsx";

const COLUMNS: readonly Column<WaitingQueue>[] = [
  { name: "Queue", cell: ({ name, vhost }) => <Named name={name} vhost={vhost} /> },
  { name: "Ready", cell: ({ ready, counted }) => (counted ? count(ready) : "–") },
  { name: "Unacked", cell: ({ unacked, counted }) => (counted ? count(unacked) : "–") },
  { name: "Why it waits", kind: "text", cell: ({ note = "" }) => <Prose text={sentence(note)} /> },
  { name: "What to do", kind: "text", cell: ({ remedy = "" }) => <Prose text={sentence(remedy)} /> },
];

export function Drains({ nodes }: { nodes: readonly NodeStatus[] }): VNode {
  return (
    <>
      {nodes.flatMap(drainsOf).map((drain) => (
        <Drain key={drain.title} drain={drain} />
      ))}
    </>
  );
}

function Drain({ drain }: { drain: NamedDrain }): VNode {
  const { messages, moved, queues, problem } = drain;
  const title = sentence(drain.title);
  const most = useRef(1);
  most.current = Math.max(most.current, messages + moved);
  const unlisted = queues.reduce((left, { ready, unacked }) => left - ready - unacked, messages);
  return (
    <Panel title={title}>
      <div class="drain">
        <progress aria-label={title} max={most.current} value={most.current - messages} />
        <p>
          {stageOf(drain)}
          {moved > 0 && ` · ${count(moved)} moved`}
        </p>
        {problem && (
          <p class="problem">
            <Prose text={sentence(problem)} />
          </p>
        )}
        {queues.length > 0 && <Table label="Queues that it waits for" columns={COLUMNS} rows={queues} />}
        {unlisted > 0 && <p class="muted">{plural(unlisted, "more message")} in other queues.</p>}
      </div>
    </Panel>
  );
}

function stageOf({ returning, handedOver, messages, queues, problem }: NamedDrain): string {
  if (returning) return "Its publishes are on their way back";
  const publishes = handedOver ? "Publishes have moved" : "Publishes have not all moved yet";
  if (queues.length > 0) return `${publishes} · ${plural(messages, "message")} left`;
  return handedOver && !problem ? "Empty; making sure that it stays so" : publishes;
}
