import { defineConfig } from "vitest/config";
import { FILE_OPTIONS, RUN_OPTIONS } from "../support/options.ts";

export default defineConfig({
  test: { ...RUN_OPTIONS, ...FILE_OPTIONS, include: ["test/clients/*.system.ts"] },
});
