// Writes the config's JSON Schema. A test fails until this has been run after a change to the config.

import { writeFileSync } from "node:fs";
import { configJsonSchema } from "../src/config/json-schema.ts";

writeFileSync("deploy/warren.schema.json", `${JSON.stringify(configJsonSchema(), null, 2)}\n`);
