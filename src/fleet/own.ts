/** What Warren keeps on the nodes for itself. Sync, drains and listings pass over all of it. */

/** The global parameter that holds the fleet's record. */
export const RECORD_NAME = "warren";
/** The global parameters that hold the shared values. */
export const PART_PREFIX = "warren.shared.";

export const PEER_EXCHANGE = "warren.peers";
export const PEER_QUEUE_PREFIX = "warren.peer.";
/** Its holder may replay missed changes in its vhost. */
export const LOCK_QUEUE = "warren.lock";
/** Exchanges that `drain --move` uses on the home for a moment. */
export const MOVE_EXCHANGE_PREFIX = "warren.move.";

/** Nobody declares it. Deleting it changes nothing, but has a broker agree with its cluster. */
export const PROBE_EXCHANGE = "warren.probe";

export function isOwnQueue(name: string): boolean {
  return name === LOCK_QUEUE || name.startsWith(PEER_QUEUE_PREFIX);
}

export function isOwnExchange(name: string): boolean {
  return name === PEER_EXCHANGE || name.startsWith(MOVE_EXCHANGE_PREFIX);
}

export function isOwnParameter(name: string): boolean {
  return name === RECORD_NAME || name.startsWith(PART_PREFIX);
}
