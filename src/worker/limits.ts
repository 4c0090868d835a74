/** Every fixed bound of the worker. docs/worker.md lists those that a user can meet. */

import { KiB, MiB } from "../support/units.ts";

export const MAX_LOG_LINE_BYTES = 4 * KiB;
/** For each stream of each process. The rest is read and counted, and not logged. */
export const MAX_LOG_LINES_PER_SECOND = 1000;
export const STDERR_TAIL_BYTES = 4 * KiB;
export const MAX_ENVIRONMENT_VALUE_BYTES = 4 * KiB;
/** The W3C's limit for `baggage`. */
export const MAX_TRACE_FIELD_BYTES = 8 * KiB;

/** A signal for a whole service reaches its processes in any order. The worker waits this long for its own. */
export const STOP_SIGNAL_WAIT_MS = 500;
/** How long a descendant, such as a shell's `>(filter)`, may go on writing to the log after the handler has exited. */
export const LINGER_MS = 250;
/** A process in uninterruptible sleep outlasts SIGKILL, and must not hold its message for ever. */
export const KILL_TIMEOUT_MS = 5000;
/** After clean exits, one search for strays serves every handler that ended in this time. */
export const SWEEP_DELAY_MS = 200;
/** A handler of one message runs unwatched this long, since watching costs more than a quick one's run. */
export const QUICK_RUN_MS = 5;
export const USAGE_INTERVAL_MS = 100;
/** The kernel's limit also counts what is reserved and never touched, such as the stacks of threads. */
export const DATA_HEADROOM_BYTES = 64 * MiB;

export const FIRST_RESTART_DELAY_MS = 100;
export const MAX_RESTART_DELAY_MS = 5000;
export const HEARTBEAT_INTERVAL_MS = 1000;
/** How long a process has to exit after its standard input is closed. */
export const EXIT_TIMEOUT_MS = 2000;

/** Past either, a process's output is not read until the broker has confirmed some of its emits. */
export const MAX_UNCONFIRMED_EMITS = 1024;
export const MAX_UNCONFIRMED_EMIT_BYTES = 4 * MiB;
/** Task ids that a process asked for and has not read. */
export const MAX_UNREAD_REPLY_BYTES = 16 * MiB;
/** While no process is up, messages are held this long and then given back, for another worker to take. */
export const MAX_OUTAGE_MS = 10_000;
export const MAX_REMEMBERED_CULPRITS = 1000;
