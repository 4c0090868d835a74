import type { VNode } from "preact";
import { useRef, useState } from "preact/hooks";
import type { Condition, DemoStatus } from "../../dev/demo/demo.ts";
import type { DrainProgress } from "../../fleet/drain-progress.ts";
import type { NodeState, NodeStatus } from "../../fleet/status.ts";
import type { Overview } from "../overview.ts";
import { type ApiError, call } from "./api.ts";
import { count, nodeColour, plural, sentence } from "./format.ts";
import { Badge, Button, Prose, Swatch, type Tone } from "./parts.tsx";

const QUEUES_SHOWN = 3;

const TONES: Readonly<Record<NodeState, Tone>> = {
  up: "good",
  syncing: "busy",
  blocked: "warn",
  draining: "busy",
  drained: "quiet",
  down: "bad",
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
}: Props & { node: NodeStatus; colour: string }): VNode {
  const { name, state, reason, home, draining, brokers } = node;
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
        {home && (
          <span class="tag" title="It takes unspread publishes, and the other nodes copy its definitions">
            home
          </span>
        )}
        {draining && !state.startsWith("drain") && <span class="tag">drained</span>}
        <Badge tone={TONES[state]}>{state}</Badge>
      </header>
      <p class="muted">{facts.filter(Boolean).join(" · ")}</p>
      <dl>
        <Figure name="Publishes/s" value={rates?.published} />
        <Figure name="Deliveries/s" value={rates?.delivered} />
        <Figure name={state === "down" ? "Last held" : "Messages"} value={node.messages} />
      </dl>
      {/* Above all that comes and goes, so that no button moves under the pointer. */}
      <Actions
        node={node}
        canDrain={overview.nodes.length > 1}
        condition={demo?.nodes.find((each) => each.name === name)?.condition}
        refresh={refresh}
      />
      {reason && (
        <p class="reason">
          <Prose text={sentence(reason)} />
        </p>
      )}
      {state === "draining" && node.drain && <Progress drain={node.drain} />}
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

function Figure({ name, value }: { name: string; value: number | undefined }): VNode {
  return (
    <div>
      <dt>{name}</dt>
      <dd>{value === undefined ? "–" : count(value)}</dd>
    </div>
  );
}

function Progress({ drain: { messages, moved, queues } }: { drain: DrainProgress }): VNode {
  const most = useRef(1);
  most.current = Math.max(most.current, messages + moved);
  return (
    <div class="drain">
      <progress aria-label="Drain" max={most.current} value={most.current - messages} />
      <p>
        {queues.length === 0 ? "Empty; making sure that it stays so" : `${plural(messages, "message")} left`}
        {moved > 0 && ` · ${count(moved)} moved to the home`}
      </p>
      <ul>
        {queues.slice(0, QUEUES_SHOWN).map(({ vhost, name, ready, unacked, counted, note }) => (
          <li key={`${vhost} ${name}`}>
            <bdi>{name}</bdi>: {counted ? count(ready + unacked) : "not answering"}
            {note && ` (${note})`}
          </li>
        ))}
      </ul>
    </div>
  );
}

function Actions(props: {
  node: NodeStatus;
  canDrain: boolean;
  condition: Condition | undefined;
  refresh: () => void;
}): VNode {
  const { node, canDrain, condition, refresh } = props;
  const [pending, setPending] = useState<readonly string[]>([]);
  const [problem, setProblem] = useState("");
  const name = encodeURIComponent(node.name);
  const button = (text: string, path: string, off = false, kind = ""): VNode => {
    const press = (): void => {
      setProblem("");
      setPending((paths) => [...paths, path]);
      void call("POST", path)
        .catch((error: ApiError) => setProblem(error.message))
        .finally(() => {
          setPending((paths) => paths.filter((other) => other !== path));
          refresh();
        });
    };
    return (
      <Button
        label={`${text} node ${node.name}`}
        off={off || pending.includes(path)}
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
          <Prose text={sentence(problem)} />
        </p>
      )}
    </>
  );
}
