/** What goes wrong. Each fault begins at once, and returns what heals it. */

import type { Broker } from "./broker.ts";
import type { Proxy } from "./proxy.ts";
import type { Reach } from "./reach.ts";
import type { Timeline } from "./timeline.ts";

export interface Fault {
  readonly what: string;
  /** No other fault touches these meanwhile. */
  readonly holds: readonly object[];
  readonly begin: () => () => void;
}

export function pickFault(
  timeline: Timeline,
  reach: Reach,
  proxies: readonly Proxy[],
  backups: Map<Broker, Broker["disk"]>,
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
      0.5,
      onNode(
        "wipe",
        kill(() => broker.wipe()),
      ),
    ],
    [
      0.7,
      onNode(
        "restore",
        kill(() => (broker.disk = backups.get(broker)!.copy())),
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
