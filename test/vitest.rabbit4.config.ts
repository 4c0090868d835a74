import { defineConfig } from "vitest/config";
import { FILE_OPTIONS, RUN_OPTIONS } from "./support/options.ts";

/** The tests of what only RabbitMQ 4 does. `npm test` leaves them out, since fetching it takes micromamba. */
export default defineConfig({ test: { ...RUN_OPTIONS, ...FILE_OPTIONS, include: ["test/**/*.rabbit4.ts"] } });
