import type { VNode } from "preact";
import { useState } from "preact/hooks";
import type { DemoStatus } from "../../dev/demo/demo.ts";
import { type ApiError, call } from "./api.ts";
import { Button } from "./parts.tsx";

/** A cluster is one card among the nodes, so its brokers' buttons stand here. */
export function DemoBrokers({ brokers }: { brokers: DemoStatus["nodes"] }): VNode {
  const [problem, setProblem] = useState("");
  const button = (name: string, text: string, off: boolean, kind: string): VNode => {
    const press = (): void => {
      setProblem("");
      call("POST", `demo/${name}/${text.toLowerCase()}`).catch((error: ApiError) =>
        setProblem(error.message),
      );
    };
    return (
      <Button label={`${text} broker ${name}`} off={off} kind={kind} onPress={press}>
        {text}
      </Button>
    );
  };
  return (
    <>
      {brokers.map(({ name, condition }) => {
        const isBroken = condition === "killed" || condition === "frozen";
        return (
          <div key={name} class="actions">
            <span>
              Broker {name} is {condition}
            </span>
            <span>
              {button(name, "Kill", condition === "killed" || condition === "starting", "danger")}
              {button(name, "Freeze", condition !== "running", "")}
              {button(name, "Revive", !isBroken, isBroken ? "primary" : "")}
            </span>
          </div>
        );
      })}
      {problem && (
        <p class="problem" role="alert">
          {problem}
        </p>
      )}
    </>
  );
}
