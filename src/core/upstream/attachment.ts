import type { CloseReason } from "../../amqp/refusal.ts";
import type { Broker } from "./brokers.ts";
import type { Task } from "./call.ts";
import type { Link } from "./link.ts";
import type { Lockout } from "./lockout.ts";

/** A client's dealings with one run of one node. It is thrown away, whole, when that node fails. */
export class Attachment {
  link: Link | undefined;
  /** Lanes may open on the link. */
  usable = false;
  /** The link holds the client's exclusive queues. */
  restored = false;
  restoring: Task<CloseReason | undefined> | undefined;
  retryAtMs = 0;
  /** Since when it has been without a restored link, through a failure. */
  failingSinceMs: number | undefined;
  problem = "";
  /** The broker of its last link, which the next one avoids. */
  lastBroker: Broker | undefined;
  /** An open link was lost. If the next one opens, the node as a whole had not failed. */
  broke = false;
  /** What that may have cost the client, beyond its queues. */
  cost: string | undefined;
  /** `Node.absences` when its last link opened. */
  absences = 0;
  breaks = 0;
  brokeAtMs = 0;
  lockout: Lockout | undefined;
  /** Logins in a row that the node began and did not answer. */
  silentLogins = 0;
  /** How often the node closed a link over a declare that then had to be translated. */
  denials = 0;
  /** What a new node last did that would have closed the client. */
  refusal: { readonly text: string; readonly atMs: number } | undefined;
  /** Set once there will be no further attempt. */
  final: CloseReason | undefined;
}
