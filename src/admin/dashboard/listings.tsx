import type { ComponentChildren, VNode } from "preact";
import { useState } from "preact/hooks";
import { describeTarget, type Listing, MAX_ROWS } from "../listing.ts";
import { staleAgeMs } from "../node-facts.ts";
import type { Overview } from "../overview.ts";
import type { ClientRow } from "../proxies/proxies.ts";
import type { ClientSort } from "../proxies/report.ts";
import type { QueueListing, QueueRow, QueueSort } from "../queues.ts";
import { usePoll } from "./api.ts";
import { count, duration, sentence } from "./format.ts";
import { Button, type Column, Named, Panel, Table } from "./parts.tsx";

const EVERY_MS = 2000;

const CLIENT_FIGURES: readonly (readonly [ClientSort, string])[] = [
  ["publishRate", "Publishes/s"],
  ["deliveryRate", "Deliveries/s"],
  ["consumers", "Consumers"],
  ["unacked", "Unacked"],
  ["unconfirmed", "Unconfirmed"],
  ["ageMs", "Age"],
];

/** The state of a list's order, and a column whose heading sorts by it. */
function useSort<Key extends string>(
  first: Key,
): [Key, (key: Key, name: string) => Pick<Column<never>, "name" | "heading">] {
  const [sort, setSort] = useState(first);
  const sorting = (key: Key, name: string): Pick<Column<never>, "name" | "heading"> => ({
    name,
    heading: (
      <button type="button" class="sort" aria-pressed={key === sort} onClick={() => setSort(key)}>
        {name}
      </button>
    ),
  });
  return [sort, sorting];
}

export function Queues({ overview }: { overview: Overview }): VNode {
  const [sort, sorting] = useSort<QueueSort>("messages");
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
      ...sorting("name", "Name"),
      cell: ({ name, vhost, type }) => (
        <>
          <Named name={name} vhost={vhost} /> {type !== "classic" && <span class="tag">{type}</span>}
        </>
      ),
    },
    {
      ...sorting("consumers", "Consumers"),
      cell: ({ consumers }) => (consumers === null ? "–" : count(consumers)),
    },
    { ...sorting("ready", "Ready"), cell: ({ ready }) => count(ready) },
    { ...sorting("unacked", "Unacked"), cell: ({ unacked }) => count(unacked) },
    ...(overview.nodes.some(({ state }) => state === "down")
      ? [
          {
            name: "Unavailable",
            cell: ({ unavailable }: QueueRow) => (unavailable === null ? "unknown" : count(unavailable)),
          },
        ]
      : []),
    {
      ...sorting("messages", "Total"),
      cell: ({ messages, unavailable }) => (
        <b>
          {count(messages)}
          {unavailable === null && "+"}
        </b>
      ),
    },
    ...nodes.map(({ name }, index) => nodeColumn(name, index)),
  ];
  return (
    <ListPanel<QueueListing>
      title="Queues"
      empty={
        overview.nodes.some(({ countAgeMs }) => countAgeMs !== undefined)
          ? "No queues yet. They appear here as clients declare them."
          : "Queues have not been counted. That takes the management API, which a sidecar does not use."
      }
      query={{ sort }}
    >
      {(listing) => <Table label="Table of queues" columns={columnsOf(listing)} rows={listing.rows} />}
    </ListPanel>
  );
}

export function Clients({ overview: { url, proxies } }: { overview: Overview }): VNode {
  const [sort, sorting] = useSort<ClientSort>("publishRate");
  const isShared = new Set(proxies.map(({ name }) => name)).size > 1;
  const columns: Column<ClientRow>[] = [
    { name: "Name", cell: ({ name }) => (name ? <bdi>{name}</bdi> : <span class="muted">unnamed</span>) },
    { name: "User", kind: "text", cell: ({ user, vhost }) => <Named name={user} vhost={vhost} /> },
    {
      name: "Address",
      kind: "text",
      cell: ({ address, proxy, connectionRate }) => (
        <>
          {address}
          {connectionRate && <small class="muted">{count(connectionRate)} short connections a second</small>}
          {isShared && <small class="muted">through {proxy}</small>}
        </>
      ),
    },
    {
      name: "Publishes to",
      kind: "text",
      cell: ({ publishesTo: to }) => (to ? <bdi>{describeTarget(to)}</bdi> : "–"),
    },
    ...CLIENT_FIGURES.map(([key, name]) => ({
      ...sorting(key, name),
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

function ListPanel<T extends Listing<unknown> & { page?: number }>(props: {
  title: string;
  empty: ComponentChildren;
  query?: Record<string, string>;
  children: (listing: T) => VNode;
}): VNode {
  const { title, empty, query, children } = props;
  const noun = title.toLowerCase();
  const [filter, setFilter] = useState("");
  const order = String(new URLSearchParams({ ...query, filter }));
  // Another filter or order begins at its first page.
  const [turned, setTurned] = useState({ order, page: 1 });
  const { data, error } = usePoll<T>(
    `${noun}?${order}&page=${turned.order === order ? turned.page : 1}`,
    EVERY_MS,
  );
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
      {error && (
        <p class="problem more" role="alert">
          {sentence(`the ${noun} cannot be listed: ${error.message}`)}.
          {data && " What you see is from before that."}
        </p>
      )}
      <div class={error && "stale"}>
        {data?.total
          ? children(data)
          : !error && <p class="empty">{!data ? "Loading" : filter ? `No ${noun} match.` : empty}</p>}
      </div>
      {data && data.total > data.rows.length && (
        <More listing={data} turn={(page) => setTurned({ order, page })} />
      )}
    </Panel>
  );
}

function More({
  listing,
  turn,
}: {
  listing: Listing<unknown> & { page?: number };
  turn: (page: number) => void;
}): VNode {
  const { total, rows, page } = listing;
  if (page === undefined)
    return (
      <p class="muted more">
        {rows.length} of {count(total)} are shown. Sort or filter to find the rest.
      </p>
    );
  const before = (page - 1) * MAX_ROWS;
  return (
    <p class="muted more">
      <Button label="Previous page" off={page === 1} onPress={() => turn(page - 1)}>
        Previous
      </Button>{" "}
      {count(before + 1)} to {count(before + rows.length)} of {count(total)}{" "}
      <Button label="Next page" off={before + rows.length === total} onPress={() => turn(page + 1)}>
        Next
      </Button>
    </p>
  );
}
