import type { VNode } from "preact";
import type { CertificateRow } from "../certificates.ts";
import type { Overview } from "../overview.ts";
import { duration } from "./format.ts";
import { Badge, Panel, Table } from "./parts.tsx";

/** A share of its life, so that a certificate for an hour and one for a year both warn in good time. */
const WARN_SHARE = 0.1;

export function certificateWarning(row: CertificateRow, nowMs: number): string | undefined {
  const { use, startsAt, expiresAt, problem } = row;
  const leftMs = Date.parse(expiresAt) - nowMs;
  if (leftMs <= 0) return `the certificate in ${use} has expired`;
  if (problem) return `the certificate in ${use} cannot be replaced`;
  const isNear = leftMs < WARN_SHARE * (Date.parse(expiresAt) - Date.parse(startsAt));
  return isNear ? `the certificate in ${use} expires soon` : undefined;
}

export function Certificates({ overview: { certificates, timeMs } }: { overview: Overview }): VNode {
  return (
    <Panel title="Certificates">
      <Table label="Table of certificates">
        <thead>
          <tr>
            {["Name", "Use", "Renews", "Expires"].map((name) => (
              <th scope="col">{name}</th>
            ))}
          </tr>
        </thead>
        <tbody>
          {certificates.map((row) => {
            const leftMs = Date.parse(row.expiresAt) - timeMs;
            return (
              <tr key={row.use}>
                <th scope="row">
                  <bdi>{row.identity}</bdi>
                  {row.problem && <p class="problem">{row.problem}</p>}
                </th>
                <td>{row.use}</td>
                <td>{row.renewsAt ? `in ${duration(Date.parse(row.renewsAt) - timeMs)}` : "–"}</td>
                <td title={new Date(row.expiresAt).toLocaleString()}>
                  <Badge tone={leftMs <= 0 ? "bad" : certificateWarning(row, timeMs) ? "warn" : "good"}>
                    {leftMs <= 0 ? "expired" : `in ${duration(leftMs)}`}
                  </Badge>
                </td>
              </tr>
            );
          })}
        </tbody>
      </Table>
    </Panel>
  );
}
