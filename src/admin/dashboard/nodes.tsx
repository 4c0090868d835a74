import type { VNode } from "preact";
import { useEffect, useState } from "preact/hooks";
import type { Condition, DemoStatus } from "../../dev/demo/demo.ts";
import type { NodeStatus } from "../../fleet/status.ts";
import { type CountedNode, drainMark, shownState, staleAgeMs } from "../node-facts.ts";
import type { Overview } from "../overview.ts";
import { type ApiError, call } from "./api.ts";
import { count, duration, nodeColour, sentence } from "./format.ts";
import { Badge, Button, Prose, Swatch, type Tone } from "./parts.tsx";

/** Drain turns into Undrain under the pointer, where the second half of a double click would land. */
const SETTLE_MS = 1000;

const TONES: Readonly<Record<ReturnType<typeof shownState>, Tone>> = {
  up: "good",
  syncing: "busy",
  blocked: "warn",
  draining: "busy",
  drained: "quiet",
  down: "bad",
  "no majority": "bad",
};

interface Props {
  readonly overview: Overview;
  readonly demo: DemoStatus | undefined;
  readonly refresh: () => void;
}

export function Nodes(props: Props): VNode {
  return (
    <section class="nodes" aria-label="Nodes">
      {props.overview.nodes.map((node, index) => (
        <NodeCard key={node.name} node={node} colour={nodeColour(index)} {...props} />
      ))}
    </section>
  );
}

function NodeCard({
  node,
  colour,
  overview,
  demo,
  refresh,
}: Props & { node: CountedNode; colour: string }): VNode {
  const { name, reason, home, brokers } = node;
  const state = shownState(node);
  const mark = drainMark(node);
  const rates = overview.history.at(-1)?.nodes.find((each) => each.name === name);
  const differences = overview.drift.find((each) => each.node === name)?.differences ?? [];
  const alive = brokers.filter((broker) => broker.alive).length;
  const facts = [
    node.address,
    node.version && `RabbitMQ ${node.version}`,
    brokers.length > 1 && `${alive} of ${brokers.length} brokers`,
  ];
  return (
    <article class={`panel node ${TONES[state]}`} aria-label={`Node ${name}`}>
      <header>
        <Swatch colour={colour} />
        <h2>Node {name}</h2>
        {home && overview.nodes.length > 1 && <span class="tag">home</span>}
        {mark && <span class="tag">{mark}</span>}
        <Badge tone={TONES[state]}>{state}</Badge>
      </header>
      <p class="muted">{facts.filter(Boolean).join(" · ")}</p>
      <dl>
        <Figure name="Publishes/s" value={rates?.published} />
        <Figure name="Deliveries/s" value={rates?.delivered} />
        <Figure
          name={state === "down" ? "Last held" : "Messages"}
          value={node.messages}
          ageMs={staleAgeMs(node)}
        />
      </dl>
      {/* Above all that comes and goes, so that no button moves under the pointer. */}
      <Actions
        node={node}
        canDrain={overview.nodes.length > 1}
        condition={demo?.nodes.find((each) => each.name === name)?.condition}
        heardAtMs={overview.timeMs}
        situation={overview.nodes.map((each) => `${each.state} ${each.draining} ${each.home}`).join()}
        refresh={refresh}
      />
      {reason && (
        <p class="reason">
          <Prose text={sentence(reason)} />
        </p>
      )}
      {alive > 0 &&
        brokers.map(
          (broker) =>
            !broker.alive && (
              <p class="old">
                Broker <Prose text={broker.reason ?? `${broker.address} has not answered yet`} />
              </p>
            ),
        )}
      {brokers.map(
        ({ address, alive: isAlive, drain }) =>
          isAlive &&
          drain && (
            <p class="muted">
              Broker {address} {drain === "drained" ? "is drained, and can be stopped" : "is being drained"}.
            </p>
          ),
      )}
      {node.vhostDrains.map(
        ({ vhost, to, drained }) =>
          drained && (
            <p class="muted">
              Vhost <bdi>{vhost}</bdi> has moved {to ? `to node ${to}` : "away"}.
            </p>
          ),
      )}
      {mark === "drain unfinished" && (
        <p class="reason">
          It went down before it was known to be empty. Start it again, and the drain goes on.
        </p>
      )}
      {differences.length > 0 && (
        <details>
          <summary>It differs from the home</summary>
          <ul>
            {differences.map((text) => (
              <li key={text}>{text}</li>
            ))}
          </ul>
        </details>
      )}
    </article>
  );
}

function Figure(props: { name: string; value: number | undefined; ageMs?: number | undefined }): VNode {
  const { name, value, ageMs } = props;
  return (
    <div>
      <dt>{name}</dt>
      <dd>
        {value === undefined ? "–" : count(value)}
        <small class="old">{ageMs !== undefined && `seen ${duration(ageMs)} ago`}</small>
      </dd>
    </div>
  );
}

function Actions(props: {
  node: NodeStatus;
  canDrain: boolean;
  condition: Condition | undefined;
  heardAtMs: number;
  /** Changes with any node's state. */
  situation: string;
  refresh: () => void;
}): VNode {
  const { node, canDrain, condition, heardAtMs, situation, refresh } = props;
  const [pending, setPending] = useState<readonly string[]>([]);
  const [problem, setProblem] = useState<ApiError | undefined>(undefined);
  // A refusal stays to be read, until things change. That the proxy does not answer is untrue once it has.
  useEffect(() => setProblem(undefined), [situation]);
  useEffect(() => setProblem((last) => (last?.status === undefined ? undefined : last)), [heardAtMs]);
  const name = encodeURIComponent(node.name);
  const button = (text: string, path: string, off = false, kind = ""): VNode => {
    const place = path.startsWith("nodes/") ? "drain" : path;
    const press = (): void => {
      setProblem(undefined);
      setPending((places) => [...places, place]);
      void call("POST", path)
        .catch((error: ApiError) => setProblem(error))
        .finally(() => {
          refresh();
          setTimeout(() => setPending((places) => places.filter((other) => other !== place)), SETTLE_MS);
        });
    };
    return (
      <Button
        label={`${text} node ${node.name}`}
        off={off || pending.includes(place)}
        kind={kind}
        onPress={press}
      >
        {text}
      </Button>
    );
  };
  const isBroken = condition === "killed" || condition === "frozen";
  const isStarting = condition === "starting";
  const hasReady = node.state === "draining" && node.drain?.queues.some(({ ready }) => ready > 0);
  return (
    <>
      <div class="actions">
        {condition && (
          <span>
            {button("Kill", `demo/${name}/kill`, condition === "killed" || isStarting, "danger")}
            {button("Freeze", `demo/${name}/freeze`, condition !== "running")}
            {button(
              isStarting ? "Starting…" : "Revive",
              `demo/${name}/revive`,
              !isBroken,
              isBroken ? "primary" : "",
            )}
          </span>
        )}
        {canDrain && (
          <span>
            {node.draining
              ? button("Undrain", `nodes/${name}/undrain`)
              : button("Drain", `nodes/${name}/drain`)}
            {hasReady && button("Move messages", `nodes/${name}/drain?move=true`)}
          </span>
        )}
      </div>
      {problem && (
        <p class="problem" role="alert">
          <Prose text={sentence(problem.message)} />
        </p>
      )}
    </>
  );
}
