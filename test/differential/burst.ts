/** Commands that are sent in one write, with refused ones anywhere among them. */

import type { Random } from "../support/random.ts";
import { type ChannelView, noteSent, type Program, type Step } from "./program.ts";

/** Whether RabbitMQ's result for this step would depend on what has been delivered by then. */
function racesWithDeliveries({ method }: Step, view: ChannelView) {
  if ("deliveryTag" in method) return !view.tags.includes(method.deliveryTag);
  return /^basic\.(get|cancel|qos|recover)/.test(method.name);
}

function isPlainPublish({ method, content }: Step) {
  const hasChecks = (content!.properties.readUInt16BE() & 0x0210) !== 0;
  return method.name === "basic.publish" && method.exchange === "" && !method.mandatory && !hasChecks;
}

export function burst(program: Program, random: Random, from: ChannelView): Step[] {
  const view = structuredClone(from);
  const steps: Step[] = [];
  // Publishes do not wait for each other. So one goes to another node than the rest only as the last of
  // them, and only if none of the rest can be refused or returned.
  let strayed = false;
  for (const length = 2 + random.below(7); steps.length < length;) {
    const strays =
      !strayed && random.chance(0.12) && steps.every((step) => !step.content || isPlainPublish(step));
    const step: Step = strays ? program.stray() : random.chance(0.04) ? program.doomed() : program.next(view);
    const { name } = step.method;
    if (step.content && strayed) continue;
    // RabbitMQ itself may reorder this error with the close before it.
    if (name === "channel.open") continue;
    // Behind a refused command, RabbitMQ closes the channel a second time over an empty name.
    if ("queue" in step.method && step.method.queue === "" && steps.length > 0) continue;
    if (view.started > 0 && racesWithDeliveries(step, view)) continue;
    strayed ||= strays;
    steps.push(step);
    noteSent(view, step);
    if (name === "channel.close" || name === "tx.select" || name === "basic.consume") break;
  }
  return steps;
}
