/** Which consumer gets what from where. The suites share one fleet, since brokers are slow to start. */

import { useFleet } from "./fleet.ts";
import "./suites/quorum.ts";

useFleet();
