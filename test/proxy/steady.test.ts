/** Everything that needs no node to die. The suites share one fleet, since brokers are slow to start. */

import { useFleet } from "./fleet.ts";
// Those that expect a quiet log come first: sync copies what the later ones change on the home up to a minute late.
import { NODE_MESSAGE_BYTES } from "./suites/public-reports.ts";
import "./suites/placement.ts";
import "./suites/incidents.ts";
import "./suites/bad-input.ts";
import "./suites/back-pressure.ts";
import "./suites/logins.ts";
import "./suites/races.ts";
import "./suites/order.ts";
import "./suites/slow.ts";

const limit = `max_message_size = ${NODE_MESSAGE_BYTES}`;
useFleet({ a: limit, b: limit, c: limit });
