#!/usr/bin/env node
// Publishes the SHA-256 of each body, whatever its bytes. Any exception is a retry.
//   warren worker uploads --publish checksums -- examples/worker/checksum.js

import { createHash } from "node:crypto";

const hash = createHash("sha256");
for await (const chunk of process.stdin) hash.update(chunk);
process.stdout.write(hash.digest("hex"));
