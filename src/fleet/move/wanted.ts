/** Where publishes ought to go, and the next step from where they go now. Pure. */

import type { Place } from "../../core/layout.ts";
import { drainCommand } from "../drain-progress.ts";
import { type Drain, editEveryPlace, ownKeys, placesIn, samePlace, type SharedLayout } from "./layout.ts";

export interface NodeFacts {
  readonly id: string;
  readonly name: string;
  /** An operator has drained all of it. */
  readonly drained: boolean;
  /** It routes as the home does: it is neither down nor fenced. */
  readonly serves: boolean;
  /** It serves, and has no alarm. */
  readonly ready: boolean;
  /** It has not routed as the home does for a while, so its publishes have gone elsewhere. */
  readonly lost: boolean;
}

export type Step =
  | { readonly kind: "hand over"; readonly from: string; readonly to: string }
  /** Keys go to the nodes that they hash to. */
  | { readonly kind: "share keys"; readonly keys: NonNullable<Place["keys"]> };

/** One moment's answers. Without a vhost, they are for vhosts that no order names. */
export class Wanted {
  readonly home: string;
  readonly #layout: SharedLayout;
  readonly #nodes: readonly NodeFacts[];

  constructor(layout: SharedLayout, nodes: readonly NodeFacts[], home: string) {
    this.#layout = layout;
    this.#nodes = nodes.toSorted((a, b) => (a.name < b.name ? -1 : 1));
    this.home = home;
  }

  with(layout: SharedLayout): Wanted {
    return new Wanted(layout, this.#nodes, this.home);
  }

  facts(id: string): NodeFacts | undefined {
    return this.#nodes.find((node) => node.id === id);
  }

  name(id: string): string {
    return this.facts(id)?.name ?? id;
  }

  #drains(vhost: string | undefined, id: string): Drain[] {
    return this.#layout.drains.filter(
      (drain) =>
        drain.node === id && (drain.vhost === undefined ? this.facts(id)?.drained : drain.vhost === vhost),
    );
  }

  isDrained(vhost: string | undefined, id: string): boolean {
    return this.facts(id)?.drained === true || this.#drains(vhost, id).length > 0;
  }

  /** Whether messages that no one consumes are carried off the node. */
  carriesFrom(vhost: string, id: string): boolean {
    return this.isTold("move", vhost, id);
  }

  /** Whether an order that takes the vhost off the node has this option. */
  isTold(option: "move" | "carriesDelays" | "leavesOutsiders", vhost: string, id: string): boolean {
    const returns = this.#layout.returns.filter((back) => back.vhost === vhost && back.to === id);
    return [...this.#drains(vhost, id), ...returns].some((drain) => drain[option]);
  }

  /** The order that takes the vhost off the node, given again with one more option. */
  command(vhost: string, id: string, option: string): string {
    return drainCommand(this.name(id), this.facts(id)?.drained ? undefined : vhost, option);
  }

  /** Whether any of the vhost's publishes, or of all, are sent to the node other than by spreading. */
  sendsTo(vhost: string | undefined, id: string): boolean {
    const sends = ({ node = this.home, keys }: Place): boolean =>
      node === id || keys?.some(([, to]) => to === id) === true;
    return placesIn(this.#layout, vhost).some(sends);
  }

  /** An operator has said where the vhost goes. */
  isChosen(vhost: string): boolean {
    return [...this.#layout.drains, ...this.#layout.returns].some(
      (drain) => drain.vhost === vhost && drain.to,
    );
  }

  mayServe(vhost: string | undefined, id: string): boolean {
    return this.facts(id)?.lost === false && !this.isDrained(vhost, id);
  }

  /** The operator's latest choice that can serve, or else the home, or else any node. */
  destination(vhost: string | undefined): string | undefined {
    const chosen = this.#layout.drains.flatMap(
      (drain) => (vhost !== undefined && drain.vhost === vhost && drain.to) || [],
    );
    const others = this.#nodes.filter(({ ready }) => ready).map(({ id }) => id);
    return [...chosen.toReversed(), this.home, ...others].find((id) => this.mayServe(vhost, id));
  }

  /** `destination` overrides the vhost's own. */
  step(vhost: string | undefined, place: Place, destination = this.destination(vhost)): Step | undefined {
    if (destination === undefined) return undefined;
    const now = place.node ?? this.home;
    const leaving = [now, ...(place.keys ?? []).map(([, id]) => id)].filter((id) =>
      this.isDrained(vhost, id),
    );
    // A node whose messages are carried goes first, since that leaves no gate to hold up the others.
    const from =
      leaving.find((id) => vhost !== undefined && this.carriesFrom(vhost, id)) ?? leaving[0] ?? now;
    if (from !== destination) return { kind: "hand over", from, to: destination };
    const keys = this.#sharedKeys(vhost, place);
    return samePlace(place, { ...place, keys }) ? undefined : { kind: "share keys", keys };
  }

  /** The place that no step would change. */
  settled(place: Place): Place {
    const node = this.destination(undefined);
    if (node === undefined) return place;
    return {
      node: (place.node ?? this.home) === node ? place.node : node,
      keys: this.#sharedKeys(undefined, place),
    };
  }

  /** A node that has failed keeps its keys, which others take only while it is away. */
  #sharedKeys(vhost: string | undefined, { keys = [] }: Place): NonNullable<Place["keys"]> {
    const places = [keys, this.#layout.rest.keys ?? []];
    const hasOwn = (id: string): boolean =>
      places.some((some) => some.some(([own, to]) => own === id && to === id));
    const sharing = this.#nodes.filter(
      ({ id, ready }) => !this.isDrained(vhost, id) && (ready || hasOwn(id)),
    );
    return ownKeys(sharing.map(({ id }) => id));
  }

  /**
   * The core has already sent a lost node's publishes elsewhere. Saying so keeps them from jumping back when it
   * returns: they are handed over then.
   */
  withoutLost(layout: SharedLayout): SharedLayout {
    const isLost = (id: string | undefined): boolean => id !== undefined && this.facts(id)?.lost !== false;
    const isGone = (id: string): boolean => isLost(id) && this.facts(id)?.drained !== false;
    if (!placesIn(layout).some(({ node, keys }) => isLost(node) || keys?.some(([, id]) => isGone(id))))
      return layout;
    return editEveryPlace(layout, ({ node, keys }) => ({
      node: isLost(node) ? undefined : node,
      keys: keys?.filter(([, id]) => !isGone(id)),
    }));
  }

  /** The drains that still say something, and one for each drained node. */
  standingDrains(): Drain[] {
    const drains = this.#layout.drains.filter(({ node, vhost, to }) => {
      if (vhost === undefined) return this.facts(node)?.drained;
      return this.facts(node) || (to !== undefined && to !== this.home && this.facts(to));
    });
    const unlisted = this.#nodes.filter(
      ({ id, drained }) => drained && !drains.some((each) => each.node === id && each.vhost === undefined),
    );
    return [...drains, ...unlisted.map(({ id }) => ({ node: id, move: false }))];
  }

  /** Changes when any answer may have. */
  describe(): string {
    return JSON.stringify([this.home, this.#nodes]);
  }

  /** The place after `from` has handed over to `to`. Its keys stay with it unless `withKeys`. */
  handedOver(place: Place, from: string, to: string, withKeys: boolean): Place {
    return {
      node: (place.node ?? this.home) === from ? to : place.node,
      keys: withKeys ? place.keys?.map(([own, id]) => [own, id === from ? to : id]) : place.keys,
    };
  }
}
