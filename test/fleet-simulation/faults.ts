/** What goes wrong. Each fault begins at once, and returns what heals it. */

import type { Broker } from "./broker.ts";
import { Path } from "./network.ts";
import type { Proxy } from "./proxy.ts";
import type { Reach } from "./reach.ts";
import type { Timeline } from "./timeline.ts";

export interface Fault {
  readonly what: string;
  /** No other fault touches these meanwhile. */
  readonly holds: readonly object[];
  /** It shows nothing unless it outlasts the proxies' patience. */
  readonly leastMs?: number;
  readonly begin: () => () => void;
}

/** Without `backups`, no disk is lost. */
export function pickFault(
  timeline: Timeline,
  reach: Reach,
  proxies: readonly Proxy[],
  backups?: Map<Broker, Broker["disk"]>,
): Fault {
  const { random } = timeline;
  const proxy = random.pick(proxies);
  const broker = random.pick(proxy.brokers);
  const onNode = (what: string, begin: Fault["begin"]) => ({
    what: `${what} node ${broker.name}`,
    holds: [broker],
    begin,
  });
  const kill = (loseDisk?: () => void) => () => {
    broker.kill();
    if (loseDisk) reach.lostDisk(broker);
    loseDisk?.();
    return () => broker.start();
  };
  const setLate = (lateMs: number) => {
    for (const { paths } of proxies)
      for (const path of Object.values(paths.get(broker)!)) path.lateMs = lateMs;
  };
  const { amqp, api } = proxy.paths.get(broker)!;
  const [ports, paths] = random.weighted([
    [4, ["both ports", [amqp, api]]],
    [1, ["AMQP", [amqp]]],
    [1, ["the API", [api]]],
  ] as const);
  const state = random.pick(["silent", "reset"] as const);
  const lateMs = random.pick([300, 1500]);

  return random.weighted<Fault>([
    [4, onNode("kill", kill())],
    [
      backups ? 0.5 : 0,
      onNode(
        "wipe",
        kill(() => broker.wipe()),
      ),
    ],
    [
      backups ? 0.7 : 0,
      onNode(
        "restore",
        kill(() => broker.replaceDisk(backups!.get(broker)!.copy())),
      ),
    ],
    [
      2,
      onNode("freeze", () => {
        broker.process!.stalled = true;
        return () => broker.process!.resume();
      }),
    ],
    [
      1.5,
      onNode(`delay by ${lateMs} ms`, () => {
        setLate(lateMs);
        return () => setLate(0);
      }),
    ],
    [
      0.7,
      onNode("raise an alarm on", () => {
        broker.setAlarm(true);
        return () => broker.setAlarm(false);
      }),
    ],
    [
      7,
      {
        what: `cut ${proxy.name} from ${ports} of node ${broker.name} (${state})`,
        holds: [amqp, api],
        begin() {
          for (const path of paths) path.set(state);
          return () => paths.forEach((path) => path.set("open"));
        },
      },
    ],
    [
      1.2,
      {
        what: `hold up ${proxy.name}'s new connections and removals on their way to node ${broker.name}`,
        holds: [amqp, api],
        leastMs: 6000,
        begin() {
          const detour = new Path(timeline);
          detour.set("silent");
          amqp.detour = api.detour = detour;
          return () => {
            amqp.detour = api.detour = undefined;
            detour.set("open");
          };
        },
      },
    ],
    [
      2,
      {
        what: `stall ${proxy.name}`,
        holds: [proxy],
        begin() {
          proxy.process.stalled = true;
          return () => proxy.process.resume();
        },
      },
    ],
    [
      2,
      {
        what: `restart ${proxy.name}`,
        holds: [proxy],
        begin() {
          proxy.kill();
          return () => proxy.start();
        },
      },
    ],
  ]);
}
