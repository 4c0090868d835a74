/** Each drain that is under way: how far it is, and for each queue why it waits and what to do. */

import type { VNode } from "preact";
import { useRef } from "preact/hooks";
import type { DrainProgress } from "../../fleet/drain-progress.ts";
import type { NodeStatus } from "../../fleet/status.ts";
import { count, plural, sentence } from "./format.ts";
import { type Column, Named, Panel, Prose, Table } from "./parts.tsx";

type WaitingQueue = DrainProgress["queues"][number];

const COLUMNS: readonly Column<WaitingQueue>[] = [
  { name: "Queue", cell: ({ name, vhost }) => <Named name={name} vhost={vhost} /> },
  { name: "Ready", cell: ({ ready, counted }) => (counted ? count(ready) : "–") },
  { name: "Unacked", cell: ({ unacked, counted }) => (counted ? count(unacked) : "–") },
  { name: "Why it waits", kind: "text", cell: ({ note = "" }) => <Prose text={sentence(note)} /> },
];

export function Drains({ nodes }: { nodes: readonly NodeStatus[] }): VNode {
  return (
    <>
      {nodes.map(
        ({ name, drain }) =>
          drain && !drain.drained && <Drain key={name} title={`Drain of node ${name}`} drain={drain} />,
      )}
    </>
  );
}

function Drain({ title, drain }: { title: string; drain: DrainProgress }): VNode {
  const { messages, moved, queues, problem } = drain;
  const most = useRef(1);
  most.current = Math.max(most.current, messages + moved);
  const unlisted = queues.reduce((left, { ready, unacked }) => left - ready - unacked, messages);
  return (
    <Panel title={title}>
      <div class="drain">
        <progress aria-label={title} max={most.current} value={most.current - messages} />
        <p>
          {queues.length > 0
            ? `${plural(messages, "message")} left`
            : !problem && "Empty; making sure that it stays so"}
          {moved > 0 && ` · ${count(moved)} moved`}
        </p>
        {problem && (
          <p class="problem">
            <Prose text={sentence(problem)} />
          </p>
        )}
        {queues.length > 0 && <Table label="Queues that it waits for" columns={COLUMNS} rows={queues} />}
        {unlisted > 0 && <p class="muted">{plural(unlisted, "more message")} in smaller queues.</p>}
      </div>
    </Panel>
  );
}
