import { createHash } from "node:crypto";
import type { PolicyDefinition, Topology } from "../../core/fleet-view.ts";
import { type Clock, sleep } from "../host.ts";
import type { Broker } from "../../translation/dialect.ts";
import { readBroker } from "./broker.ts";
import {
  KINDS,
  SHAPES,
  toItem,
  type Item,
  type Items,
  type Kind,
  type Row,
  type Snapshot,
} from "./definitions.ts";
import { isAddressable, ManagementError, type Management } from "../rabbit/management.ts";

/** How many rows are worked on before traffic gets the event loop back. */
const SLICE_ROWS = 500;
/** The same for a list's text. */
const SLICE_CHARACTERS = 500_000;

export const NOTHING = Object.fromEntries(KINDS.map((kind) => [kind, new Map()])) as unknown as Snapshot;

/** Reads one node's definitions. Callers at the same time share a read, and an unchanged list is not parsed. */
export class Reader {
  /** The last whole read, with what has been learnt since. It stays the same object while nothing changes. */
  last: Snapshot = NOTHING;
  /** How long the last whole read took. */
  costMs = 0;

  readonly #clock: Clock;
  readonly #management: () => Management;
  readonly #onRead: (snapshot: Snapshot, ageMs: number) => void;
  readonly #lists = new Map<Kind, { digest: string; items: Items }>();
  #lastBeganAt = 0;
  #latest: { beganAt: number; snapshot: Promise<Snapshot> } | undefined;
  /** It changes only when a broker restarts, and the connection to the API is then a new one. */
  #broker: { from: Management; broker: Broker } | undefined;

  constructor(
    clock: Clock,
    management: () => Management,
    onRead: (snapshot: Snapshot, ageMs: number) => void,
  ) {
    this.#clock = clock;
    this.#management = management;
    this.#onRead = onRead;
  }

  static once(clock: Clock, management: Management): Promise<Snapshot> {
    return new Reader(
      clock,
      () => management,
      () => {},
    ).snapshot();
  }

  /** From a read that began at `notBefore` or later. */
  snapshot(notBefore: number = this.#clock.nowMs()): Promise<Snapshot> {
    if (this.#latest && this.#latest.beganAt >= notBefore) return this.#latest.snapshot;
    const beganAt = this.#clock.nowMs();
    const latest = { beganAt, snapshot: this.#readAll(beganAt) };
    this.#latest = latest;
    latest.snapshot.catch(() => {
      if (this.#latest === latest) this.#latest = undefined;
    });
    return latest.snapshot;
  }

  /** A write has just left these in the place of `before`. A read that is under way may be older, so it is mended too. */
  learn(kind: Kind, items: Items, before: Items): void {
    const mend = (): void => {
      const known = this.last[kind];
      const isKnown = [...items].every(([key, { content }]) => known.get(key)?.content === content);
      const gone = [...before].filter(
        ([key, { content }]) => !items.has(key) && known.get(key)?.content === content,
      );
      if ((isKnown && gone.length === 0) || this.last === NOTHING) return;
      const now = new Map([...known, ...items]);
      for (const [key] of gone) now.delete(key);
      this.last = { ...this.last, [kind]: now };
      this.#onRead(this.last, this.#clock.nowMs() - this.#lastBeganAt);
    };
    mend();
    this.#latest?.snapshot.then(mend, () => {});
  }

  /** The node has refused a feature that its API did not list as denied. */
  denies(feature: string): void {
    const known = this.#broker;
    if (known && !known.broker.denied.includes(feature))
      known.broker = { ...known.broker, denied: [...known.broker.denied, feature] };
  }

  /** What is at a path from `rereadPath` now. */
  async reread(kind: Kind, apiPath: string): Promise<Items> {
    if (apiPath === SHAPES[kind].list) return this.#readList(kind);
    return index(this.#clock, kind, [(await this.#management().get<Row | Row[]>(apiPath)) ?? []].flat());
  }

  async #readAll(beganAt: number): Promise<Snapshot> {
    const from = this.#management();
    if (this.#broker?.from !== from) this.#broker = { from, broker: await readBroker(from) };
    const snapshot: Partial<Record<Kind, Items>> & { broker: Broker } = { broker: this.#broker.broker };
    // Dependants first, so that whatever is listed has what it depends on, unless that was just deleted.
    for (const kind of KINDS.toReversed()) snapshot[kind] = await this.#readList(kind);
    this.costMs = this.#clock.nowMs() - beganAt;
    this.#lastBeganAt = beganAt;
    if (([...KINDS, "broker"] as const).some((part) => snapshot[part] !== this.last[part]))
      this.last = snapshot as Snapshot;
    this.#onRead(this.last, this.costMs);
    return this.last;
  }

  async #readList(kind: Kind): Promise<Items> {
    const management = this.#management();
    const text = await management.call("GET", SHAPES[kind].list);
    const digest = createHash("sha256")
      .update(text ?? "")
      .digest("base64");
    const known = this.#lists.get(kind);
    if (known?.digest === digest) return known.items;
    const rows = text === undefined ? undefined : await parseList(this.#clock, management, text);
    // Taking a missing list for an empty one would have sync remove everything of its kind.
    if (!Array.isArray(rows)) throw new ManagementError(`${management.url} does not list its ${kind}`);
    const items = await index(this.#clock, kind, rows);
    this.#lists.set(kind, { digest, items });
    return items;
  }
}

export function rereadPath({ kind, row }: Item): string {
  const single = SHAPES[kind].reread?.(row);
  return single !== undefined && isAddressable(single) ? single : SHAPES[kind].list;
}

const topologies = new WeakMap<Snapshot, Topology>();

/** The same object for the same snapshot, which the core then need not index again. */
export function topologyOf(snapshot: Snapshot): Topology {
  if (!topologies.has(snapshot)) topologies.set(snapshot, buildTopology(snapshot));
  return topologies.get(snapshot)!;
}

function buildTopology(snapshot: Snapshot): Topology {
  const rows = (kind: Kind): Row[] => Array.from(snapshot[kind].values(), ({ row }) => row);
  return {
    queues: rows("queues"),
    exchanges: rows("exchanges"),
    bindings: rows("bindings"),
    policies: rows("policies") as unknown as PolicyDefinition[],
    operatorPolicies: rows("parameters")
      .filter(({ component }) => component === "operator_policy")
      .map(
        (row) =>
          ({
            "apply-to": "all",
            priority: 0,
            ...(row["value"] as object),
            vhost: row.vhost,
          }) as PolicyDefinition,
      ),
  };
}

/** Parses a long list of objects in slices. A cut within a row leaves no valid JSON, and the slice then grows. */
export async function parseList(
  clock: Clock,
  parser: Pick<Management, "parse">,
  text: string,
): Promise<Row[]> {
  const slices: Row[][] = [];
  let [start, opening, least] = [0, "", SLICE_CHARACTERS];
  for (let cut: number; (cut = text.indexOf("},{", start + least)) >= 0; await sleep(clock, 0)) {
    try {
      slices.push(parser.parse(`${opening}${text.slice(start, cut)}}]`));
      [start, opening, least] = [cut + 2, "[", SLICE_CHARACTERS];
    } catch {
      least = cut - start + SLICE_CHARACTERS;
    }
  }
  const last = parser.parse<Row[]>(opening + text.slice(start));
  return slices.length === 0 ? last : slices.flat().concat(last);
}

async function index(clock: Clock, kind: Kind, rows: readonly Row[]): Promise<Items> {
  const items = new Map<string, Item>();
  for (const [position, row] of rows.entries()) {
    if (position % SLICE_ROWS === SLICE_ROWS - 1) await sleep(clock, 0);
    const item = toItem(kind, row);
    if (item) items.set(item.key, item);
  }
  return items;
}
