import { defineConfig } from "vitest/config";
import base from "../vitest.config.ts";

/** The tests of what only RabbitMQ 4 does. `npm test` leaves them out, since fetching it takes micromamba. */
export default defineConfig({ test: { ...base.test, include: ["test/**/*.rabbit4.ts"] } });
