import type { ComponentChildren, VNode } from "preact";
import { useState } from "preact/hooks";
import type { ClientRow } from "../clients.ts";
import type { Listing } from "../listing.ts";
import type { QueueListing } from "../queues.ts";
import type { Overview } from "../overview.ts";
import { usePoll } from "./api.ts";
import { count, duration } from "./format.ts";
import { Panel, Table } from "./parts.tsx";

const EVERY_MS = 2000;
/** An older count is marked with its age. */
const FRESH_MS = 15_000;

export function Queues({ overview }: { overview: Overview }): VNode {
  const columnsOf = ({ nodes }: QueueListing): { name: string; note: string }[] =>
    nodes.map(({ name, countedAt }) => {
      if (countedAt === undefined) return { name, note: "never seen" };
      const ageMs = overview.timeMs - Date.parse(countedAt);
      const isDown = overview.nodes.some((node) => node.name === name && node.state === "down");
      return { name, note: isDown || ageMs > FRESH_MS ? `seen ${duration(ageMs)} ago` : "" };
    });
  return (
    <ListPanel<QueueListing> title="Queues" empty="No queues yet. They appear here as clients declare them.">
      {(listing) => {
        const columns = columnsOf(listing);
        return (
          <>
            <thead>
              <tr>
                <th scope="col">Name</th>
                {columns.map(({ name, note }) => (
                  <th key={name} scope="col" class="number">
                    Node {name}
                    {note && <small class="old">{note}</small>}
                  </th>
                ))}
                <th scope="col" class="number">
                  Total
                </th>
              </tr>
            </thead>
            <tbody>
              {listing.rows.map(({ vhost, name, type, depths, messages }) => (
                <tr key={`${vhost} ${name}`}>
                  <th scope="row">
                    <bdi>{name}</bdi> {vhost !== "/" && <bdi class="tag">{vhost}</bdi>}{" "}
                    {type !== "classic" && <span class="tag">{type}</span>}
                  </th>
                  {depths.map((depth, index) => (
                    <td
                      class={columns[index]!.note ? "number old" : "number"}
                      title={
                        depth ? `${count(depth.ready)} ready, ${count(depth.unacked)} unacked` : undefined
                      }
                    >
                      {depth ? count(depth.ready + depth.unacked) : "–"}
                    </td>
                  ))}
                  <td class="number">
                    <b>{count(messages)}</b>
                  </td>
                </tr>
              ))}
            </tbody>
          </>
        );
      }}
    </ListPanel>
  );
}

export function Clients({ url }: { url: string }): VNode {
  const empty = (
    <>
      No clients yet. Connect any AMQP 0-9-1 client to <code>{url}</code>.
    </>
  );
  return (
    <ListPanel<Listing<ClientRow>> title="Clients" empty={empty}>
      {({ rows }) => (
        <>
          <thead>
            <tr>
              {["Name", "Address", "User"].map((name) => (
                <th scope="col">{name}</th>
              ))}
              {["Consumers", "Unacked", "Unconfirmed", "Age"].map((name) => (
                <th scope="col" class="number">
                  {name}
                </th>
              ))}
            </tr>
          </thead>
          <tbody>
            {rows.map(({ name, address, user, vhost, consumers, unacked, unconfirmed, ageMs }) => (
              <tr>
                <th scope="row">{name ? <bdi>{name}</bdi> : <span class="muted">unnamed</span>}</th>
                <td>{address}</td>
                <td>
                  <bdi>{user}</bdi> {vhost !== "/" && <bdi class="tag">{vhost}</bdi>}
                </td>
                {[count(consumers), count(unacked), count(unconfirmed), duration(ageMs)].map((text) => (
                  <td class="number">{text}</td>
                ))}
              </tr>
            ))}
          </tbody>
        </>
      )}
    </ListPanel>
  );
}

function ListPanel<T extends Listing<unknown>>(props: {
  title: string;
  empty: ComponentChildren;
  children: (listing: T) => VNode;
}): VNode {
  const { title, empty, children } = props;
  const noun = title.toLowerCase();
  const [filter, setFilter] = useState("");
  const { data } = usePoll<T>(`${noun}?${new URLSearchParams({ filter })}`, EVERY_MS);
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
        <Table label={`Table of ${noun}`}>{children(data)}</Table>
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
