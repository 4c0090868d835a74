import type { VNode } from "preact";
import type { NodeOutsider, NodeStatus } from "../../fleet/status.ts";
import { abridge } from "../../support/text.ts";
import { count } from "./format.ts";
import { type Column, Named, Panel, Table } from "./parts.tsx";

const QUEUES_NAMED = 5;

const COLUMNS: readonly Column<NodeOutsider & { node: string }>[] = [
  { name: "User", cell: ({ user, vhost }) => <Named name={user} vhost={vhost} /> },
  { name: "Node", kind: "text", cell: ({ node }) => node },
  { name: "Address", kind: "text", cell: ({ address }) => address },
  { name: "Protocol", kind: "text", cell: ({ protocol }) => protocol },
  { name: "Connections", cell: ({ connections }) => count(connections) },
  { name: "Publishes", kind: "text", cell: ({ publishes }) => (publishes ? "yes" : "not seen") },
  {
    name: "Consumes",
    kind: "text",
    cell: ({ queues, starved }) => (
      <>
        <bdi>{abridge(queues, QUEUES_NAMED).join(", ") || "nothing"}</bdi>
        {starved.length > 0 && (
          <small class="old">
            It gets nothing from <bdi>{abridge(starved, QUEUES_NAMED).join(", ")}</bdi>, whose publishes go to
            another node
          </small>
        )}
      </>
    ),
  },
];

export function Outsiders({ nodes }: { nodes: readonly NodeStatus[] }): VNode | null {
  const rows = nodes.flatMap(({ name, outsiders }) => outsiders.map((each) => ({ ...each, node: name })));
  return rows.length === 0 ? null : (
    <Panel title="Clients that bypass Warren">
      <Table label="Table of clients that bypass Warren" columns={COLUMNS} rows={rows} />
    </Panel>
  );
}
