/** Runs pieces of work one after the other. */
export class Turns {
  #last: Promise<unknown> = Promise.resolve();

  take<T>(work: () => Promise<T>): Promise<T> {
    const turn = this.#last.then(work);
    this.#last = turn.catch(() => {});
    return turn;
  }

  /** For work that is always the same. A turn that has not begun yet serves every caller, so none pile up. */
  shared<T>(work: () => Promise<T>): () => Promise<T> {
    let next: Promise<T> | undefined;
    return () =>
      (next ??= this.take(() => {
        next = undefined;
        return work();
      }));
  }
}
