export { releasePort, reservePort } from "../../src/dev/ports.ts";
export { ADMIN, type Rabbit } from "../../src/dev/rabbit.ts";
export { cleanup, onCleanup, tempDir } from "./cleanup.ts";
export { freshVhost, nodeEntry, startCluster, startNode, startNodes } from "./nodes.ts";
export { isRunning, processesMentioning } from "./processes.ts";
export { until } from "./until.ts";
export { CLI, runCli, startWarren, type TestConfig, type Warren } from "./warren.ts";
