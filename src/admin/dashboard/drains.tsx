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
  const { messages, moved, queues, problem, stage } = drain;
  const title = sentence(drain.title);
  const most = useRef(1);
  most.current = Math.max(most.current, messages + moved);
  const unlisted = queues.reduce((left, { ready, unacked }) => left - ready - unacked, messages);
  return (
    <Panel title={title}>
      <div class="drain">
        {/* A full bar would say that it is done. */}
        {messages > 0 && <progress aria-label={title} max={most.current} value={most.current - messages} />}
        <p>{sentence(stage)}</p>
        {problem && (
          <p class="problem">
            <Prose text={sentence(problem)} />
          </p>
        )}
        {queues.length > 0 && <Table label="Queues that it waits for" columns={COLUMNS} rows={queues} />}
        {queues.length > 0 && unlisted > 0 && (
          <p class="muted">{plural(unlisted, "more message")} in other queues.</p>
        )}
      </div>
    </Panel>
  );
}
