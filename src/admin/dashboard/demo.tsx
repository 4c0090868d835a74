import type { VNode } from "preact";
import type { DemoStatus } from "../../dev/demo/demo.ts";
import { DemoBrokers } from "./demo-brokers.tsx";
import { count, latency, plural } from "./format.ts";

export function DemoPanel({ demo }: { demo: DemoStatus }): VNode {
  const verdict = (value: number): string => (value === 0 ? "good" : "bad");
  const figures = [
    ["Sent", demo.sent, "", "each with a number"],
    ["Received", demo.received, "", "ticked off by number"],
    ["Waiting", demo.waiting, "", "in a queue or a handler"],
    ["Lost", demo.lost, verdict(demo.lost), "never arrived"],
    [
      "Duplicated",
      demo.duplicated,
      verdict(demo.duplicated),
      demo.suppressed ? `${plural(demo.suppressed, "repeat")} suppressed` : "handled twice",
    ],
  ] as const;
  return (
    <section class="panel demo" aria-label="Demo">
      <div>
        <h2>Break a {demo.cluster ? "broker" : "node"}</h2>
        <p>
          An app on the SDK sends {demo.perSecond} messages a second through Warren and consumes them. The{" "}
          {demo.cluster ? "queue is a quorum queue, and the brokers" : "nodes"} are real RabbitMQ processes.
        </p>
        <p class="outcome" role="status">
          {outcomeOf(demo)}
        </p>
        {demo.cluster && <DemoBrokers brokers={demo.nodes} />}
      </div>
      <dl>
        {figures.map(([name, value, tone, note]) => (
          <div key={name} class={tone}>
            <dt>{name}</dt>
            <dd data-count={name}>{count(value)}</dd>
            <dd class="note">{note}</dd>
          </div>
        ))}
      </dl>
    </section>
  );
}

function outcomeOf({ lastFault, nodes, cluster }: DemoStatus): string {
  if (cluster && nodes.filter(({ condition }) => condition === "running").length <= nodes.length / 2) {
    return "The cluster has lost its majority, so sends wait. Revive a broker.";
  }
  if (nodes.every(({ condition }) => condition !== "running")) {
    return "No node is left, so sends wait. Revive one.";
  }
  if (!lastFault) return "Kill or freeze one, and watch the counts.";
  const { node, condition, slowestConfirmMs } = lastFault;
  const effect = slowestConfirmMs === undefined ? "" : ` The slowest send took ${latency(slowestConfirmMs)}.`;
  return `${cluster ? "Broker" : "Node"} ${node} was ${condition}.${effect}`;
}
