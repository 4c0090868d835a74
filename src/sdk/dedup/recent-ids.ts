/** The ids handled lately, limited in number and in age. */
export class RecentIds {
  readonly #maxIds: number;
  readonly #retentionMs: number;
  /** Oldest first. */
  readonly #expiresMs = new Map<string, number>();
  /** Kept between evictions, since a new iterator would step over every deleted entry again. */
  #oldest: Iterator<string> | undefined;

  constructor(maxIds: number, retentionMs: number) {
    this.#maxIds = maxIds;
    this.#retentionMs = retentionMs;
  }

  has(id: string): boolean {
    const expiresMs = this.#expiresMs.get(id);
    return expiresMs !== undefined && expiresMs > performance.now();
  }

  add(id: string): void {
    // An iterator that stands still keeps every table that the map has outgrown.
    if (this.#expiresMs.delete(id)) this.#oldest = undefined;
    this.#expiresMs.set(id, Math.ceil(performance.now() + this.#retentionMs));
    if (this.#expiresMs.size <= this.#maxIds) return;
    this.#oldest ??= this.#expiresMs.keys();
    this.#expiresMs.delete(this.#oldest.next().value as string);
  }
}
