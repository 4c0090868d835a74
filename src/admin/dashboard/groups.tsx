import type { VNode } from "preact";
import type { Overview } from "../overview.ts";
import { count, sentence } from "./format.ts";
import { type Column, Named, Panel, Prose, Table } from "./parts.tsx";

const COLUMNS: readonly Column<Overview["groups"][number]>[] = [
  { name: "Group", cell: ({ name, vhost }) => <Named name={name} vhost={vhost} /> },
  { name: "Publishes/s", cell: ({ perSecond }) => count(Math.round(perSecond)) },
  { name: "Node", kind: "text", cell: ({ node }) => node },
  { name: "Why it stays", kind: "text", cell: ({ note = "" }) => <Prose text={sentence(note)} /> },
];

/** Where balancing has put each busy group of queues. */
export function Groups({ groups }: Pick<Overview, "groups">): VNode {
  return (
    <Panel title="Busy groups">
      <Table label="Table of busy groups" columns={COLUMNS} rows={groups} />
    </Panel>
  );
}
