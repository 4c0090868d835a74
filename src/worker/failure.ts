export const CAUSES = [
  "timeout",
  "cpu",
  "memory",
  "exit",
  "signal",
  "protocol",
  "output",
  "failed",
  "undecodable",
  "publish",
  "start",
  "aborted",
] as const;

/** Why a message was not handled. It is a log field, a metric label and a header of the dead letter. */
export type Cause = (typeof CAUSES)[number];

/** `wait` is for a message that is not at fault: it comes again without spending an attempt. */
export type NextStep = "retry" | "dead" | "wait";

export class HandlerFailure extends Error {
  override readonly name: string = "HandlerFailure";
  override readonly cause: Cause;
  readonly nextStep: NextStep;
  readonly stderr: string;

  constructor(
    cause: Cause,
    message: string,
    { nextStep = "retry", stderr = "" }: { readonly nextStep?: NextStep; readonly stderr?: string } = {},
  ) {
    super(message);
    this.cause = cause;
    this.nextStep = nextStep;
    this.stderr = stderr;
  }
}

export function formatDuration(durationMs: number): string {
  return durationMs % 1000 === 0 ? `${durationMs / 1000}s` : `${durationMs}ms`;
}

export function formatSize(sizeBytes: number): string {
  const power = [3, 2, 1].find((each) => sizeBytes % 1024 ** each === 0);
  return power ? `${sizeBytes / 1024 ** power}${"KMG"[power - 1]}` : `${sizeBytes} bytes`;
}
