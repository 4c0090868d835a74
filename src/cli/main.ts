#!/usr/bin/env node
/** Each command imports its heavy code inside its action, so `--help` and the other commands stay quick. */

import { Command } from "commander";
import { UserError } from "../support/errors.ts";
import { VERSION } from "../support/version.ts";
import { addAdopt } from "./adopt.ts";
import { addTlsFlags } from "./certs-flags.ts";
import { addCerts } from "./certs.ts";
import { addCheck } from "./check.ts";
import { addConsume } from "./consume.ts";
import { addDead } from "./dead.ts";
import { addDev } from "./dev.ts";
import { addDiscardStreams } from "./discard-streams.ts";
import { addDrain } from "./drain.ts";
import { addLeave } from "./leave.ts";
import { example } from "./options.ts";
import { addPromote } from "./promote.ts";
import { addProxy } from "./proxy.ts";
import { addReplay } from "./replay.ts";
import { addSend } from "./send.ts";
import { addStatus } from "./status.ts";
import { addUndrain } from "./undrain.ts";
import { addWorker } from "./worker.ts";

const FLUSH_TIMEOUT_MS = 1000;

const program = new Command("warren")
  .description("One AMQP 0-9-1 address in front of many RabbitMQ nodes.")
  .version(VERSION)
  // A mistyped flag is quoted back whole, with any URL in it.
  .configureOutput({ outputError: (text, write) => write(text.replace(/:\/\/.*@/g, "://…@")) })
  .addHelpText("after", example("warren dev --demo"));

addDev(program);
addProxy(program);
addCheck(program);
addStatus(program);
addDrain(program);
addUndrain(program);
addPromote(program);
addAdopt(program);
addDiscardStreams(program);
addLeave(program);
addSend(program);
addConsume(program);
addDead(program);
addReplay(program);
addWorker(program);
addCerts(program);
program.commands.forEach(addTlsFlags);

try {
  await program.parseAsync();
} catch (error) {
  if (!(error instanceof UserError)) throw error;
  // Whatever the command had started by then would keep the process alive.
  process.stderr.on("error", () => {});
  process.stderr.write(`error: ${error.message.replace(/\s*[\r\n]\s*/g, " ")}\n`, () => process.exit(1));
  setTimeout(() => process.exit(1), FLUSH_TIMEOUT_MS);
}
