/** What the lists of clients and queues share. Each answer is one page, however many there are. */

export const MAX_ROWS = 100;

export interface Listing<Row> {
  /** How many match the filter. */
  readonly total: number;
  readonly rows: readonly Row[];
}

/** Where a client publishes, in words. It runs in the browser too. */
export function describeTarget({ exchange, routingKey }: { exchange: string; routingKey: string }): string {
  return exchange === ""
    ? `queue ${routingKey}`
    : `exchange ${exchange}${routingKey && `, key ${routingKey}`}`;
}

export function matcher(filter: string): (texts: readonly string[]) => boolean {
  const wanted = filter.toLowerCase();
  return (texts) => texts.some((text) => text.toLowerCase().includes(wanted));
}
