/** Commands that are sent in one write, with refused ones anywhere among them. */

import type { Random } from "../support/random.ts";
import { type ChannelView, noteSent, type Program, type Step } from "./program.ts";

/** Some channels have no step that fits. */
const MOST_TRIES = 200;

/** Whether RabbitMQ's result for this step would depend on what has been delivered by then. */
function racesWithDeliveries({ method }: Step, view: ChannelView) {
  if ("deliveryTag" in method) return !view.tags.includes(method.deliveryTag);
  return /^basic\.(get|cancel|qos|recover)/.test(method.name);
}

/** The flags of `reply_to`, `expiration` and `user_id`, each of which a broker may refuse. */
const CHECKED_PROPERTIES = 0x0200 | 0x0100 | 0x0010;

function cannotBeRefused({ method, content }: Step, view: ChannelView) {
  if ("deliveryTag" in method) return !view.usesNoAck && view.tags.includes(method.deliveryTag);
  if (method.name !== "basic.publish") return false;
  return method.exchange === "" && (content!.properties.readUInt16BE() & CHECKED_PROPERTIES) === 0;
}

function isPlainPublish(step: Step, view: ChannelView) {
  return cannotBeRefused(step, view) && "mandatory" in step.method && !step.method.mandatory;
}

/** With `keepsOpen`, it has nothing that could close its channel. */
export function burst(program: Program, random: Random, from: ChannelView, keepsOpen: boolean): Step[] {
  const view = structuredClone(from);
  const steps: Step[] = [];
  // Publishes do not wait for each other. So one goes to another node than the rest only as the last of
  // them, and only if none of the rest can be refused or returned.
  let strayed = false;
  const length = 2 + random.below(7);
  for (let tries = 0; steps.length < length && tries < MOST_TRIES; tries++) {
    const strays =
      !strayed && random.chance(0.12) && steps.every((step) => !step.content || isPlainPublish(step, view));
    const step: Step = strays ? program.stray() : random.chance(0.04) ? program.doomed() : program.next(view);
    const { name } = step.method;
    if (step.content && strayed) continue;
    if (keepsOpen && (strays || !cannotBeRefused(step, view))) continue;
    // RabbitMQ itself may reorder this error with the close before it.
    if (name === "channel.open") continue;
    // Behind a refused command, RabbitMQ closes the channel a second time over an empty name.
    if ("queue" in step.method && step.method.queue === "" && steps.length > 0) continue;
    // RabbitMQ may not cancel a deleted queue's consumers if the queue is back before their channels have noticed.
    if (name === "queue.declare" && steps.some(({ method }) => method.name === "queue.delete")) continue;
    if (view.running > 0 && racesWithDeliveries(step, view)) continue;
    strayed ||= strays;
    // Once groups move, any two publishes may go to different nodes, and one may pass an ack that waits for another.
    if (program.moves && step.content) strayed ||= !isPlainPublish(step, view);
    if (program.moves && "deliveryTag" in step.method) strayed ||= steps.some(({ content }) => content);
    steps.push(step);
    noteSent(view, step);
    if (name === "channel.close" || name === "tx.select" || name === "basic.consume") break;
  }
  return steps.length > 0 ? steps : [program.next(view)];
}
