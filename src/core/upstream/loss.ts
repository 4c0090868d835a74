/** When a link is given up, and what its loss means. Both are pure tables. */

import type { CloseReason } from "../../amqp/refusal.ts";
import { RETURN_MS } from "../limits.ts";

/** What is known of a link whose broker the fleet has lost at some time since the link last proved itself. */
export interface Doubt {
  readonly isOpen: boolean;
  /** Some broker, which may be its own again, would take a new link now. */
  readonly hasBetter: boolean;
  /** How long its own broker has been back, if it is. */
  readonly backMs: number | undefined;
  readonly silentMs: number;
  /** A new link would serve its client with nothing lost. */
  readonly isMovable: boolean;
  /** The client's, or 0. */
  readonly heartbeatMs: number;
  readonly holdForMs: number;
}

/** A link is given up only for somewhere better, or once a direct connection would have ended too. */
export function givesUp(doubt: Doubt): boolean {
  const { hasBetter, backMs = Infinity, silentMs, heartbeatMs, holdForMs } = doubt;
  if (!doubt.isOpen) return hasBetter;
  if (!hasBetter || backMs < RETURN_MS) return silentMs >= Math.max(2 * heartbeatMs, holdForMs);
  return doubt.isMovable || silentMs >= (2 * heartbeatMs || holdForMs);
}

export interface Loss {
  /** The broker's, if it gave one. */
  readonly closeReason: CloseReason | undefined;
  readonly wasOpen: boolean;
  /** The broker closed it for want of a queue's leader. */
  readonly metElection: boolean;
  /** The node has again greeted and then fallen silent, as when its authentication backend hangs. */
  readonly keepsSilent: boolean;
  /** The node denied a feature of a declare, which can be put in a form that it permits. */
  readonly wasDenied: boolean;
  /** The client has sent a secret that the node had yet to read. */
  readonly wasRenewing: boolean;
  readonly isNewNode: boolean;
  readonly isHome: boolean;
  readonly isLone: boolean;
  /** The client has had its `open-ok`. */
  readonly isConnected: boolean;
}

export type Outcome =
  /** The node is suspected, and the link is built again. */
  | "failure"
  /** The link is built again, and the next will fare better. */
  | "rebuild"
  /** The node stays out of the fleet. */
  | "keep-out"
  /** The client does without the node for as long as it can. */
  | "lock-out"
  /** The client is closed at once, and its login is still tried for the sake of its publishes. */
  | "shut-out"
  /** The client is closed with the broker's reason, and its publishes are still seen through. */
  | "close"
  /** The same, but a new link would only be asked the same thing again, so there is none. */
  | "fault"
  | "refusal";

export function outcomeOf(loss: Loss): Outcome {
  const { closeReason, wasOpen, isNewNode, isLone, isConnected } = loss;
  if (loss.keepsSilent && !isNewNode && isConnected) return "lock-out";
  if (!closeReason || loss.metElection || isNodeFailure(closeReason, loss)) return "failure";
  if (loss.wasDenied) return "rebuild";
  if (isNewNode) return "keep-out";
  if (!wasOpen && loss.isHome && !isConnected) return "refusal";
  // The link that broke may still count against a limit. Anything else would have refused a new connection too.
  if (!wasOpen)
    return isLone && !closeReason.replyText.includes("connection limit") ? "shut-out" : "lock-out";
  if (hasExpired(closeReason)) return loss.wasRenewing ? "rebuild" : "close";
  return closeReason.replyCode === 320 ? "close" : "fault";
}

/** Whether the broker closed a link over its own state, and not over the client. */
function isNodeFailure({ replyCode, replyText }: CloseReason, { wasOpen, isLone }: Loss): boolean {
  // One that is being deleted is down too, and the next link might find an empty one of that name.
  if (replyCode === 320 && /vhost '.*' is down/.test(replyText)) return !isLone;
  if (replyCode === 320) return /with reason 'shutdown'|put into maintenance mode/.test(replyText);
  return replyCode === 541 && !wasOpen;
}

/** From RabbitMQ 4.2.6, a broker closes a connection whose OAuth 2 token has run out. */
function hasExpired({ replyText }: CloseReason): boolean {
  return /(credential|token)[^']* expired/i.test(replyText) && !/secret/i.test(replyText);
}
