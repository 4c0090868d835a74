import type { Command } from "commander";
import { UserError } from "../support/errors.ts";
import { withClient } from "./broker.ts";
import { addChoiceOptions, type ChoiceFlags, choiceOf } from "./dead.ts";
import { example } from "./options.ts";
import { stopRequested } from "./signals.ts";

export function addReplay(program: Command): void {
  const command = program
    .command("replay")
    .summary("move dead letters back to their queue")
    .description("Move the messages of QUEUE.dead back to QUEUE, with their attempts reset.")
    .argument("<queue>");
  addChoiceOptions(command, "move at most this many")
    .addHelpText("after", example("warren replay orders", "warren replay orders --id order-7"))
    .action((queue: string, flags: ChoiceFlags) =>
      withClient("replay", flags, async (client) => {
        const stop = new AbortController();
        void stopRequested().then(() => stop.abort());
        const { replayed, skipped } = await client.replay(queue, { ...choiceOf(flags), signal: stop.signal });
        console.log(`replayed ${replayed} message${replayed === 1 ? "" : "s"}`);
        if (skipped > 0) console.log(`left ${skipped} that a later version of Warren wrote`);
        if (stop.signal.aborted) console.log("stopped early");
        else if (flags.id && replayed === 0)
          throw new UserError(`${queue}.dead has no such message to replay`);
      }),
    );
}
