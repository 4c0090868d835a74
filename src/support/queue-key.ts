/** Tells the queues of all vhosts apart in a map. Proxies send it to each other, so it must not change. */
export function queueKey({ vhost, name }: { readonly vhost: string; readonly name: string }): string {
  return `${vhost.length} ${vhost}${name}`;
}
