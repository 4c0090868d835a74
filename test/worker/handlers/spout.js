// Emits once for each argument, which is the JSON of an id, and notes every other command in ./told.

import { appendFileSync } from "node:fs";
import { createInterface } from "node:readline";

const ids = process.argv.slice(2);
const write = (json) => process.stdout.write(`${json}\nend\n`);

for await (const line of createInterface({ input: process.stdin })) {
  if (!line.startsWith("{")) continue;
  const { pidDir, command } = JSON.parse(line);
  if (pidDir) write(`{"pid":${process.pid}}`);
  else if (command !== "next") appendFileSync("told", `${line}\n`);
  else if (ids[0] === "hang") continue;
  else if (ids.length > 0) write(`{"command":"emit","id":${ids[0]},"tuple":[${ids.shift()}]}`);
  // As in storm.js, these two get no answer.
  if (command && !command.endsWith("activate")) write('{"command":"sync"}');
}
