import { defineConfig } from "vitest/config";
import { FILE_OPTIONS, RUN_OPTIONS } from "./test/support/options.ts";

/** Packaging, browsers, long seed runs, and faults that take brokers seconds. Only `npm run test:full` runs these. */
const SLOW = [
  "admin/{cluster-demo,cluster-failures,dashboard,management,move-failures,operating}",
  "certs/{clients,commands,links,renewal}",
  "cli/{dev,proxy,shutdown,sidecar}",
  "clients/npm",
  "cluster/{addresses,brokers,streams}",
  "dev/rabbit",
  "differential/differential",
  "fleet/{balance,definitions,drain,failover,handover,missed,states,sync}",
  "packaging/{haproxy,install,kubernetes}",
  "proxy/{consumers,faults,processes}",
  "sdk/{failover,password,redis,whole}",
  "translation/default-type",
].map((files) => `test/${files}.test.ts`);

export default defineConfig({
  test: {
    ...RUN_OPTIONS,
    projects: [
      { test: { ...FILE_OPTIONS, name: "quick", include: ["test/**/*.test.ts"], exclude: SLOW } },
      { test: { ...FILE_OPTIONS, name: "slow", include: SLOW } },
    ],
  },
});
