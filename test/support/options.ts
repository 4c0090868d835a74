/** What the vitest configs that start servers have in common. */

import { LongestFirst } from "./sequencer.ts";

export const RUN_OPTIONS = {
  globalSetup: "test/support/global-setup.ts",
  // Most files start real brokers, and a loaded machine starts them slowly.
  maxWorkers: 3,
  sequence: { sequencer: LongestFirst },
};

export const FILE_OPTIONS = {
  setupFiles: "test/support/file-setup.ts",
  testTimeout: 180_000,
  hookTimeout: 240_000,
  expect: { poll: { timeout: 60_000 } },
};
