import { defineConfig } from "vitest/config";

/** The tests that need no build and no server. `npm test` runs them too. */
export default defineConfig({
  test: { include: ["test/**/*.unit.test.ts"], testTimeout: 180_000 },
});
