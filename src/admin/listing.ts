/** What the lists of clients and queues share. Each answer is one page, however many there are. */

export const MAX_ROWS = 100;

export interface Listing<Row> {
  /** How many match the filter. */
  readonly total: number;
  readonly rows: readonly Row[];
}

export function matcher(filter: string): (texts: readonly string[]) => boolean {
  const wanted = filter.toLowerCase();
  return (texts) => texts.some((text) => text.toLowerCase().includes(wanted));
}
