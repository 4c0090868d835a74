/** Who gets what from where, and at what cost. The suites share one fleet, since brokers are slow to start. */

import { useFleet } from "./fleet.ts";
import "./suites/quorum.ts";
import "./suites/lockouts.ts";
import "./suites/single-active.ts";
import { LARGEST_MESSAGE_BYTES } from "./suites/memory.ts";

const limit = `max_message_size = ${LARGEST_MESSAGE_BYTES}`;
useFleet({ a: limit, b: limit, c: limit });
