import type { ComponentChildren, VNode } from "preact";
import { useState } from "preact/hooks";
import type { Listing } from "../listing.ts";
import { staleAgeMs } from "../node-facts.ts";
import type { Overview } from "../overview.ts";
import type { ClientRow } from "../proxies/proxies.ts";
import type { ClientSort } from "../proxies/report.ts";
import type { QueueListing, QueueRow } from "../queues.ts";
import { usePoll } from "./api.ts";
import { count, duration } from "./format.ts";
import { type Column, Named, Panel, Table } from "./parts.tsx";

const EVERY_MS = 2000;

const CLIENT_FIGURES: readonly (readonly [ClientSort, string])[] = [
  ["publishRate", "Publishes/s"],
  ["deliveryRate", "Deliveries/s"],
  ["consumers", "Consumers"],
  ["unacked", "Unacked"],
  ["unconfirmed", "Unconfirmed"],
  ["ageMs", "Age"],
];

export function Queues({ overview }: { overview: Overview }): VNode {
  const nodeColumn = (name: string, index: number): Column<QueueRow> => {
    const node = overview.nodes.find((each) => each.name === name);
    const ageMs = node && staleAgeMs(node);
    const age = ageMs === undefined ? undefined : `seen ${duration(ageMs)} ago`;
    return {
      name: `Node ${name}`,
      note: node?.countAgeMs === undefined ? "never seen" : age,
      cell: ({ depths: { [index]: depth } }) => (depth ? count(depth.ready + depth.unacked) : "–"),
    };
  };
  const columnsOf = ({ nodes }: QueueListing): Column<QueueRow>[] => [
    {
      name: "Name",
      cell: ({ name, vhost, type }) => (
        <>
          <Named name={name} vhost={vhost} /> {type !== "classic" && <span class="tag">{type}</span>}
        </>
      ),
    },
    { name: "Consumers", cell: ({ consumers }) => (consumers === null ? "–" : count(consumers)) },
    { name: "Ready", cell: ({ ready }) => count(ready) },
    { name: "Unacked", cell: ({ unacked }) => count(unacked) },
    ...(overview.nodes.some(({ state }) => state === "down")
      ? [{ name: "Unavailable", cell: ({ unavailable }: QueueRow) => count(unavailable) }]
      : []),
    { name: "Total", cell: ({ messages }) => <b>{count(messages)}</b> },
    ...nodes.map(({ name }, index) => nodeColumn(name, index)),
  ];
  return (
    <ListPanel<QueueListing> title="Queues" empty="No queues yet. They appear here as clients declare them.">
      {(listing) => <Table label="Table of queues" columns={columnsOf(listing)} rows={listing.rows} />}
    </ListPanel>
  );
}

export function Clients({ overview: { url, proxies } }: { overview: Overview }): VNode {
  const [sort, setSort] = useState<ClientSort>("publishRate");
  const isShared = new Set(proxies.map(({ name }) => name)).size > 1;
  const columns: Column<ClientRow>[] = [
    { name: "Name", cell: ({ name }) => (name ? <bdi>{name}</bdi> : <span class="muted">unnamed</span>) },
    { name: "User", kind: "text", cell: ({ user, vhost }) => <Named name={user} vhost={vhost} /> },
    {
      name: "Address",
      kind: "text",
      cell: ({ address, proxy }) => (
        <>
          {address}
          {isShared && <small class="muted">through {proxy}</small>}
        </>
      ),
    },
    ...CLIENT_FIGURES.map(([key, name]) => ({
      name,
      heading: (
        <button type="button" class="sort" aria-pressed={key === sort} onClick={() => setSort(key)}>
          {name}
        </button>
      ),
      cell: (row: ClientRow) => (key === "ageMs" ? duration(row[key]) : count(row[key])),
    })),
  ];
  const empty = (
    <>
      No clients yet. Connect any AMQP 0-9-1 client to <code>{url}</code>.
    </>
  );
  return (
    <ListPanel<Listing<ClientRow>> title="Clients" empty={empty} query={{ sort }}>
      {({ rows }) => <Table label="Table of clients" columns={columns} rows={rows} />}
    </ListPanel>
  );
}

function ListPanel<T extends Listing<unknown>>(props: {
  title: string;
  empty: ComponentChildren;
  query?: Record<string, string>;
  children: (listing: T) => VNode;
}): VNode {
  const { title, empty, query, children } = props;
  const noun = title.toLowerCase();
  const [filter, setFilter] = useState("");
  const { data } = usePoll<T>(`${noun}?${new URLSearchParams({ ...query, filter })}`, EVERY_MS);
  const aside = (
    <>
      <span class="muted">{data && count(data.total)}</span>
      <input
        type="search"
        aria-label={`Filter ${noun}`}
        placeholder="Filter"
        maxLength={255}
        onInput={(event) => setFilter(event.currentTarget.value.trim())}
      />
    </>
  );
  return (
    <Panel title={title} aside={aside}>
      {data?.total ? (
        children(data)
      ) : (
        <p class="empty">{!data ? "Loading" : filter ? `No ${noun} match.` : empty}</p>
      )}
      {data && data.total > data.rows.length && (
        <p class="muted more">
          {data.rows.length} of {count(data.total)} are shown. Filter to find the rest.
        </p>
      )}
    </Panel>
  );
}
