/** Nodes that die, freeze and return. The suites share one fleet, since brokers are slow to start. */

import { useFleet } from "./fleet.ts";
import "./suites/survival.ts";
import "./suites/deaths.ts";
import "./suites/broken-links.ts";

useFleet({ c: "frame_max = 16384" });
