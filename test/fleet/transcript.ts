/** Drives the fleet's state machine by hand, with no I/O, and writes down what each step makes a proxy serve. */

import { beginComparison, missing } from "../../src/fleet/state/admission.ts";
import { keyOfChange } from "../../src/fleet/state/missed.ts";
import { ContactState, MemberState } from "../../src/fleet/state/node.ts";
import { foundRecord, setMark } from "../../src/fleet/state/record.ts";
import { FleetState } from "../../src/fleet/state/state.ts";
import { type Event, step } from "../../src/fleet/state/step.ts";

const HEALTH = { downAfterMs: 2000, slowAfterMs: 100, holdForMs: 30_000 };
const CHANGE = { kind: "deletion", vhost: "/", queue: "jobs" } as const;

/** A fleet whose nodes are all up, with the first as the home. A node's id is its name. */
export class Transcript {
  readonly lines: string[] = [];
  readonly proxies: Record<string, Proxy> = {};
  nowMs = 1000;

  constructor(nodes: string[], proxies = ["p"]) {
    const entries = nodes.map((id) => ({ id, tag: id }));
    const founded = foundRecord("fleet", 0, nodes[0], entries);
    const record = nodes.reduce((sum, id) => setMark(sum, id, "stale", false), founded);
    for (const name of proxies) {
      const proxy = (this.proxies[name] = new Proxy(this, name, nodes));
      proxy.report({ kind: "resumed", record });
      for (const node of nodes) proxy.meet(node);
      for (const node of nodes) proxy.join(node);
    }
    for (const proxy of Object.values(this.proxies)) proxy.served = proxy.serving();
    this.lines.length = 0;
  }

  pass(ms: number) {
    this.nowMs += ms;
    for (const proxy of Object.values(this.proxies))
      proxy.say(`${ms} ms pass`, () => proxy.report({ kind: "tick", elapsedMs: ms, stored: [] }));
  }
}

class Proxy {
  readonly state: FleetState;
  served = "";

  constructor(
    readonly transcript: Transcript,
    readonly name: string,
    nodes: string[],
  ) {
    const now = () => transcript.nowMs;
    const present = () => Object.keys(transcript.proxies).filter((other) => other !== name);
    const world = {
      clock: { nowMs: now, wallMs: now },
      peers: {
        self: name,
        present,
        get hasPresent() {
          return present().length > 0;
        },
      },
      traffic: { owesRemoval: () => false, reaches: () => true },
    };
    this.state = new FleetState(world, HEALTH, false);
    const probe = (node: string): any => ({ config: { name: node }, responsive: true, roundTripsMs: [1] });
    this.report({
      kind: "configured",
      members: nodes.map((node) => new MemberState(probe(node))),
      health: HEALTH,
    });
  }

  report(event: Event) {
    return step(this.state, event);
  }

  contact(node: string) {
    return this.state.member(node).contact!;
  }

  /** Each node's mode, with a star for the home. */
  serving() {
    const { members, home } = this.state;
    return members
      .map((member) => `${member.name}${home?.member === member ? "*" : ""} ${this.state.mode(member)}`)
      .join(", ");
  }

  say(what: string, act: () => unknown) {
    act();
    this.report({ kind: "look" });
    const now = this.serving();
    this.transcript.lines.push(`${this.name}: ${what} → ${now === this.served ? "no change" : now}`);
    this.served = now;
  }

  meet(node: string) {
    const { state } = this;
    const contact = new ContactState(state.member(node));
    const theirs = { kind: "record", record: state.record!, node, brokers: [] } as const;
    this.report({ kind: "answered", contact });
    this.report({ kind: "found", contact, found: theirs });
    this.report({ kind: "record read", contact, theirs });
    const [moment, registration] = [state.lease.now(), state.registry.own];
    this.report({ kind: "shared read", contact, rows: [], moment, registration, isRestored: false });
  }

  join(node: string) {
    const contact = this.contact(node);
    this.report({ kind: "attaching", contact });
    this.report({ kind: "attached", contact });
    if (contact !== this.state.source) this.alike(node, beginComparison(this.state, contact));
  }

  alike(node: string, began) {
    this.report({ kind: "found alike", contact: this.contact(node), began, awaited: undefined });
  }

  loses(node: string) {
    this.say(`${node} fails`, () => this.report({ kind: "failed", member: this.state.member(node) }));
  }

  regains(node: string) {
    this.say(`${node} returns, and clients are attached`, () => {
      this.meet(node);
      for (const kind of ["attaching", "attached"] as const)
        this.report({ kind, contact: this.contact(node) });
    });
  }

  /** Returns the function that ends the comparison. */
  compares(node: string) {
    const began = beginComparison(this.state, this.contact(node));
    this.say(`a comparison of ${node} begins`, () => {});
    return () => this.say(`it finds ${node} alike`, () => this.alike(node, began));
  }

  /** A client's delete, which the first of these nodes took first. */
  changes(...takers: string[]) {
    const keys = [keyOfChange(CHANGE)];
    const first = this.state.member(takers[0]);
    const made = { keys, first, takers: takers.map((node) => this.contact(node)), isRouting: true };
    const lacking = missing(this.state, made);
    this.say(`a delete reaches ${takers.join(" and ")}`, () =>
      this.report({ kind: "changed", changes: [CHANGE], keys, lacking }),
    );
  }

  replays(node: string) {
    const { missed } = this.state.fencesOf(node);
    const rows = [...missed.live.keys()].map((key) => missed.removal(key));
    this.say(`${node} catches up`, () => this.report({ kind: "rows stored", rows }));
  }

  drains(node: string, successor?: string) {
    const member = this.state.member(node);
    const next = successor === undefined ? undefined : this.contact(successor);
    this.say(`an operator drains ${node}`, () => {
      this.report({ kind: "layout changed", moving: { isHandingOver: () => true, isDraining: () => true } });
      this.report({
        kind: "drained",
        member,
        id: node,
        vhost: undefined,
        isNew: true,
        wasDown: !member.contact,
        successor: next,
      });
    });
  }

  hears(peer: Proxy) {
    const { record, shared } = peer.state;
    this.say(`hears ${peer.name}`, () =>
      this.report({ kind: "peer heard", record, rows: [...shared.rows()] }),
    );
  }
}
