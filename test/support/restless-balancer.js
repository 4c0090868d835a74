// Loaded into the proxy under test. Besides what the balancer chooses, every group that takes publishes goes to
// the next node each second, by the balancer's own move.
import { Destinations } from "../../dist/core/publish/destinations.js";
import { Balancer } from "../../dist/fleet/move/balancer.js";
import { gateOf, placeOf } from "../../dist/fleet/move/layout.js";
import { Moves } from "../../dist/fleet/move/moves.js";

const EVERY_MS = 1000;

let site;
let hub;
let dueAtMs = 0;
/** By vhost, the routes that were published to since the last round. */
let busy = new Map();

function before(prototype, name, observe) {
  const original = prototype[name];
  prototype[name] = function (...args) {
    observe(this, ...args);
    return original.apply(this, args);
  };
}

before(Moves.prototype, "start", (moves) => (site = moves.site));
before(Destinations.prototype, "count", (destinations, vhost, route) => {
  hub = destinations.hub;
  busy.set(vhost, (busy.get(vhost) ?? new Set()).add(Buffer.from(route, "latin1").toString()));
});

async function moveAll(balancer, term, wanted) {
  const published = busy;
  busy = new Map();
  const groups = await site.groups(0);
  const nodes = hub.nodes.map(({ id }) => id).filter((id) => wanted.facts(id)?.ready);
  const layout = term.layout();
  const nodeOf = (vhost, route) => placeOf(layout, vhost, route).node ?? wanted.home;
  const all = [...published].flatMap(([vhost, routes]) =>
    [...routes].flatMap((route) => groups.get(vhost)?.byRoute.get(route) ?? []),
  );
  // The balancer, too, leaves a group alone until its last move is over.
  const free = [...new Set(all)].filter(({ vhost, queues }) =>
    queues.every(({ name, stream }) => !stream && !gateOf(layout, vhost, name)),
  );
  for (const [index, from] of nodes.length > 1 ? nodes.entries() : []) {
    const here = free.filter(({ vhost, routes }) => routes.every((route) => nodeOf(vhost, route) === from));
    const to = nodes[(index + 1) % nodes.length];
    if (here.length > 0) await balancer.move(term, wanted, here, from, to, "as a test asks");
  }
}

const turn = Reflect.get(Balancer.prototype, "turn");
Balancer.prototype.turn = async function (term, wanted) {
  await turn.call(this, term, wanted);
  if (busy.size === 0 || performance.now() < dueAtMs) return;
  dueAtMs = performance.now() + EVERY_MS;
  await moveAll(this, term, wanted);
};
