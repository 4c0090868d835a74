/** A direct reply-to address works only on the broker that made it, so clients see it with its node's id. */

export const REPLY_QUEUE = "amq.rabbitmq.reply-to";
export const REPLY_PREFIX = `${REPLY_QUEUE}.`;
export const TAGGED_PREFIX = `${REPLY_PREFIX}@`;

/** It names no node, so a reply to it is confirmed and dropped. */
export const NOBODY = `${TAGGED_PREFIX}@gone`;

/** Anything but an untagged direct reply-to address comes back unchanged. */
export function tagReplyAddress(address: string, nodeId: string): string {
  if (!address.startsWith(REPLY_PREFIX) || address.startsWith(TAGGED_PREFIX)) return address;
  const tagged = `${TAGGED_PREFIX}${nodeId}@${address.slice(REPLY_PREFIX.length)}`;
  return tagged.length <= 255 ? tagged : address;
}

export function untagReplyAddress(tagged: string): { nodeId: string; address: string } | undefined {
  const end = tagged.startsWith(TAGGED_PREFIX) ? tagged.indexOf("@", TAGGED_PREFIX.length) : -1;
  if (end < 0) return undefined;
  return { nodeId: tagged.slice(TAGGED_PREFIX.length, end), address: REPLY_PREFIX + tagged.slice(end + 1) };
}
