import type { VNode } from "preact";
import { certificateWarning } from "../certificate-facts.ts";
import type { CertificateRow } from "../certificates.ts";
import type { Overview } from "../overview.ts";
import { duration } from "./format.ts";
import { Badge, type Column, Panel, Table } from "./parts.tsx";

export function Certificates({ overview: { certificates, timeMs } }: { overview: Overview }): VNode {
  const expiry = (row: CertificateRow): VNode => {
    const leftMs = Date.parse(row.expiresAt) - timeMs;
    return (
      <>
        <Badge tone={leftMs <= 0 ? "bad" : certificateWarning(row, timeMs) ? "warn" : "good"}>
          {leftMs <= 0 ? "expired" : `in ${duration(leftMs)}`}
        </Badge>
        <small class="muted">{new Date(row.expiresAt).toLocaleString()}</small>
      </>
    );
  };
  const columns: Column<CertificateRow>[] = [
    {
      name: "Name",
      cell: ({ identity, problem }) => (
        <>
          <bdi>{identity}</bdi>
          {problem && <p class="problem">{problem}</p>}
        </>
      ),
    },
    { name: "Use", kind: "text", cell: ({ use }) => use },
    {
      name: "Renews",
      cell: ({ renewsAt }) => (renewsAt ? `in ${duration(Date.parse(renewsAt) - timeMs)}` : "–"),
    },
    { name: "Expires", kind: "text", cell: expiry },
  ];
  return (
    <Panel title="Certificates">
      <Table label="Table of certificates" columns={columns} rows={certificates} />
    </Panel>
  );
}
