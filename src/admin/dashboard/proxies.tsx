import type { VNode } from "preact";
import type { ProxyRow } from "../proxies/proxies.ts";
import { processName, proxyState, proxyTrouble } from "../proxy-facts.ts";
import { count } from "./format.ts";
import { Badge, type Column, Panel, Prose, Table } from "./parts.tsx";

const TONES = { ready: "good", retired: "quiet", silent: "warn", "not ready": "bad" } as const;

export function Proxies({ proxies }: { proxies: readonly ProxyRow[] }): VNode {
  const name = (row: ProxyRow): VNode => {
    const trouble = proxyTrouble(row, proxies);
    return (
      <>
        <bdi>{row.name}</bdi> {row.self && proxies.length > 1 && <span class="tag">this one</span>}
        <small class="muted">{processName(row, proxies)}</small>
        {trouble && (
          <p class="old">
            <Prose text={`It ${trouble}`} />
          </p>
        )}
      </>
    );
  };
  const columns: Column<ProxyRow>[] = [
    { name: "Name", cell: name },
    { name: "State", cell: (row) => <Badge tone={TONES[proxyState(row)]}>{proxyState(row)}</Badge> },
    { name: "Version", cell: ({ version }) => version },
    { name: "Clients", cell: ({ clients }) => count(clients) },
    { name: "Publishes/s", cell: ({ publishRate }) => count(publishRate) },
    { name: "Deliveries/s", cell: ({ deliveryRate }) => count(deliveryRate) },
  ];
  return (
    <Panel title="Proxies">
      <Table label="Table of proxies" columns={columns} rows={proxies} />
    </Panel>
  );
}
