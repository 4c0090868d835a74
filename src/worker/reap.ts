/** The program that the reaper runs once the worker is gone. */

import { rmSync } from "node:fs";
import { ProcessTable, sigkill } from "./process-table.ts";
import type { Remains } from "./reaper.ts";

const { prefix, sessions, folder } = JSON.parse(process.argv[2] ?? "") as Remains;

new ProcessTable(prefix).kill(new Map(sessions.map((session) => [session, prefix])), () => true);
for (const session of sessions) sigkill(-session);
rmSync(folder, { recursive: true, force: true });
