/** What follows from the state as it is: the home, the fences, and the core's view. */

import type { FleetView } from "../../../core/fleet-view.ts";
import { whyNoHome } from "../homes.ts";
import type { FleetState } from "../state.ts";
import { advance, compare, note } from "./basics.ts";
import { elect } from "./election.ts";
import { holdFences, obeyFences } from "./fencing.ts";
import { followHoldings } from "./holdings.ts";

/** Key order needs a stable set of nodes, so a starting proxy gives them this long to come up together. */
const OPENING_MS = 2000;

export function decide(state: FleetState): void {
  if (state.stopped) return;
  const { source } = state;
  chooseSource(state);
  if (state.source !== source) for (const contact of state.contacts()) compare(state, contact);
  if (state.record) obeyFences(state);
  chooseHome(state);
  if (state.record) {
    holdFences(state);
    followHoldings(state);
    obeyFences(state);
  }
  publish(state);
}

function chooseSource(state: FleetState): void {
  if (state.lone) state.source = state.members[0]?.contact;
  else if (state.record) {
    // The others may have lifted this proxy's fences.
    if (state.registry.register(state.ownIds())) state.held.clear();
    if (state.lease.isReady(state.contacts())) elect(state);
  } else {
    state.source = state.incumbent;
    state.effects.push({ kind: "start" });
  }
  if (state.source?.stage === "down") state.source = undefined;
}

function chooseHome(state: FleetState): void {
  const { source, home, lone, clock } = state;
  if (source) {
    const opening = (state.opening ??= { sinceMs: clock.nowMs(), isOver: false });
    advance(source, lone && opening.isOver ? "serve" : "admit");
    source.isUnfencedSinceHome = source.stage === "admitted";
    opening.isOver ||=
      (!lone && clock.nowMs() - opening.sinceMs > OPENING_MS) ||
      state.contacts().every(({ tried, stage }) => tried || stage === "admitted");
  }
  // While clients are being attached to a new home, the last one goes on if it still can.
  const serving = source && state.opening!.isOver ? [source, home] : [];
  state.home = serving.find((contact) => contact?.stage === "admitted");
  state.reason = state.home ? "" : whyNoHome(state);
  if (state.home === home) return;
  if (state.home) note(state, "info", state.home.name, `node ${state.home.name} is the home`);
  else note(state, "error", undefined, `no node can serve: ${state.reason}`);
}

function publish(state: FleetState): void {
  const view: FleetView = {
    id: state.record?.fleet,
    home: state.home?.name,
    reason: state.reason,
    nodes: state.members.map((member) => ({
      name: member.name,
      id: state.tagOf(member),
      mode: state.mode(member),
      isNew: member.isNew,
      isSlow: member.contact?.isSlow,
      isDrained: state.isDrained(member),
      generation: member.probe.life,
      cluster: member.probe.cluster,
    })),
  };
  const text = JSON.stringify(view);
  if (text !== state.lastView) state.effects.push({ kind: "view", view });
  state.lastView = text;
  state.effects.push({
    kind: "lease",
    untilMs: state.record ? state.lease.untilMs(state.contacts()) : Infinity,
  });
}
