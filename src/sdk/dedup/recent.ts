/** What has been handled lately, limited in age and in total weight. */
export class Recent<Value> {
  readonly #maxWeight: number;
  readonly #weigh: (value: Value) => number;
  /** Oldest first. */
  readonly #entries = new Map<string, { readonly value: Value; readonly expiresMs: number }>();
  /** Kept between evictions, since a new iterator would step over every deleted entry again. */
  #oldest: Iterator<string> | undefined;
  #weight = 0;

  constructor(maxWeight: number, weigh: (value: Value) => number = () => 1) {
    this.#maxWeight = maxWeight;
    this.#weigh = weigh;
  }

  get(id: string): Value | undefined {
    const entry = this.#entries.get(id);
    return entry && entry.expiresMs > performance.now() ? entry.value : undefined;
  }

  set(id: string, value: Value, keepMs: number): void {
    // An iterator that stands still keeps every table that the map has outgrown.
    if (this.#delete(id)) this.#oldest = undefined;
    this.#entries.set(id, { value, expiresMs: Math.ceil(performance.now() + keepMs) });
    this.#weight += this.#weigh(value);
    while (this.#weight > this.#maxWeight)
      this.#delete((this.#oldest ??= this.#entries.keys()).next().value as string);
  }

  #delete(id: string): boolean {
    const entry = this.#entries.get(id);
    if (entry) this.#weight -= this.#weigh(entry.value);
    return entry !== undefined && this.#entries.delete(id);
  }
}
