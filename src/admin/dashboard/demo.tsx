import type { VNode } from "preact";
import type { DemoStatus } from "../../dev/demo/demo.ts";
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
        <h2>Break a node</h2>
        <p>
          An app on the SDK sends {demo.perSecond} messages a second through Warren and consumes them. The
          nodes are real RabbitMQ processes.
        </p>
        <p class="outcome" role="status">
          {outcomeOf(demo)}
        </p>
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

function outcomeOf({ lastFault, nodes }: DemoStatus): string {
  if (nodes.every(({ condition }) => condition !== "running")) {
    return "No node is left, so sends wait. Revive one.";
  }
  if (!lastFault) return "Kill or freeze one, and watch the counts.";
  const { node, condition, slowestConfirmMs } = lastFault;
  const effect = slowestConfirmMs === undefined ? "" : ` The slowest send took ${latency(slowestConfirmMs)}.`;
  return `Node ${node} was ${condition}.${effect}`;
}
