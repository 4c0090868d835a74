import type { Command } from "commander";
import { type BrokerFlags, urlOption, withClient } from "./broker.ts";
import { example, integerOption } from "./options.ts";
import { stopRequested } from "./signals.ts";

export function addReplay(program: Command): void {
  program
    .command("replay")
    .summary("move dead letters back to their queue")
    .description("Move the messages of QUEUE.dead back to QUEUE, with their attempts reset.")
    .argument("<queue>")
    .addOption(urlOption())
    .option("-n, --count <n>", "move at most this many", integerOption(1, Number.MAX_SAFE_INTEGER))
    .addHelpText("after", example("warren replay orders"))
    .action((queue: string, flags: BrokerFlags & { readonly count?: number }) =>
      withClient("replay", flags, async (client) => {
        const stop = new AbortController();
        void stopRequested().then(() => stop.abort());
        const { replayed, skipped } = await client.replay(queue, { limit: flags.count, signal: stop.signal });
        console.log(`replayed ${replayed} message${replayed === 1 ? "" : "s"}`);
        if (skipped > 0) console.log(`left ${skipped} that a later version of Warren wrote`);
        if (stop.signal.aborted) console.log("stopped early");
      }),
    );
}
