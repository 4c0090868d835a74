import { constants } from "node:os";

/** `npm start` passes on the Ctrl-C that the terminal has already sent, so one press can arrive twice. */
const ECHO_WINDOW_MS = 1000;

/** Resolves at the first request to stop. A later Ctrl-C ends the process at once. */
export function stopRequested(
  signals: readonly NodeJS.Signals[] = ["SIGINT", "SIGTERM"],
): Promise<NodeJS.Signals> {
  let firstMs: number | undefined;
  return new Promise((resolve) => {
    for (const signal of signals) {
      process.on(signal, () => {
        firstMs ??= performance.now();
        if (signal === "SIGINT" && performance.now() - firstMs > ECHO_WINDOW_MS) {
          process.exit(128 + constants.signals.SIGINT);
        }
        resolve(signal);
      });
    }
  });
}
