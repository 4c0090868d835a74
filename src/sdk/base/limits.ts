/** Every default and fixed bound of the SDK. */

import { KiB, MiB } from "../../support/units.ts";

const DAY_MS = 86_400_000;

export const CONNECT_TIMEOUT_MS = 10_000;
/** A silent peer is noticed within three of these, which leaves a send time to try the next URL. */
export const HEARTBEAT_S = 5;
/** For consumers, by their timeout. Those with the same one share a connection. */
export const PATIENT_HEARTBEATS_S: readonly number[] = [24, 60];
/** How often a password of unknown lifetime is asked for, and the least time between two askings. */
export const PASSWORD_REFRESH_MS = 60_000;
export const MIN_PASSWORD_REFRESH_MS = 250;
export const FIRST_BACKOFF_MS = 100;
export const MAX_BACKOFF_MS = 2000;
/** For the answer to a method, after which the connection is dropped. The proxy may wait 15 s for a node. */
export const REPLY_TIMEOUT_MS = 30_000;
export const CLOSE_TIMEOUT_MS = 30_000;
/** For the last round trip of a channel or a connection, even once the time to close has run out. */
export const FAREWELL_MS = 1000;
/** Node fires a longer timer at once. */
export const MAX_TIMEOUT_MS: number = 24 * DAY_MS;

export const SEND_TIMEOUT_MS = 30_000;
export const SEND_BUFFER_BYTES: number = 256 * MiB;
/** Charged for each held message on top of its size, for the objects that track it. */
export const SEND_OVERHEAD_BYTES = 512;
/** Published and not yet confirmed. A send that has not left can still be called off for certain. */
export const WINDOW_MESSAGES = 4096;
export const WINDOW_BYTES: number = 16 * MiB;
/** The window of a delay's own channel. Well over this, a queue that never confirms would block the connection. */
export const LANE_MESSAGES = 128;
/** Such channels kept while idle, and open at once. */
export const IDLE_LANES = 32;
export const MAX_LANES = 256;

/** AMQP's short string. */
export const SHORT_STRING_BYTES = 255;
/** Leaves room for the longest suffix of a delay queue. */
export const NAME_BYTES = 230;
export const DELAYED_EXCHANGE_BYTES = 215;
export const KEY_BYTES: number = KiB;
export const HEADER_BYTES: number = 32 * KiB;
export const HEADER_DEPTH = 32;
/** The most that a content header frame holds besides its headers. */
export const PROPERTY_BYTES: number = 2 * KiB + 512;
/** Left free in a copy's header frame for what the broker adds when a delay ends. */
export const DEATH_BYTES: number = 8 * KiB;
export const UNPACKED_BYTES: number = 64 * MiB;
export const ERROR_BYTES: number = 2 * KiB;
export const STDERR_BYTES: number = 8 * KiB;

export const MAX_DELAY_MS: number = 30 * DAY_MS;
/** RabbitMQ 3.10 refuses a longer time to live. */
export const MAX_TTL_MS: number = 49 * DAY_MS;
/** The broker tells nobody when a deleted delay queue loses a message, so they are declared this often. */
export const DELAY_DECLARE_MS = 5000;
/**
 * RabbitMQ 3.10 confirms messages in a new quorum queue up to about a second before it has stored the queue's
 * name. After a crash in between, it starts that queue afresh and they are gone. So they wait this long.
 */
export const NEW_QUORUM_QUEUE_MS = 2000;
export const REMEMBERED_DECLARES = 10_000;
export const DECLARING_CHANNELS = 16;
export const COUNT_TRIES = 4;
export const LOCK_RETRY_MS = 500;
/** A due message waits this long for a relay. Copies of those that none took are kept within the two bounds. */
export const RELAY_WAIT_MS = 1000;
export const RELAY_PREFETCH = 2000;
export const FORWARDED_TTL_MS: number = 30 * DAY_MS;
export const FORWARDED_BYTES: number = 256 * MiB;

export const HANDLER_TIMEOUT_MS = 30_000;
/** An aborted handler has this long to stop, and to say why, before the next one takes its place. */
export const ABORT_GRACE_MS = 1000;
/** A key waits this long for a handler that ignores its abort. Then it goes on, or if ordered its messages fail. */
export const OVERRUN_MS = 30_000;
export const ORDERED_OVERRUN_MS = 600_000;
/** A shorter pause gives nothing back, since a quorum queue would count that and might reorder it. */
export const SHORT_PAUSE_MS = 2000;
/** `basic.qos` holds 16 bits. */
export const MAX_PREFETCH = 65_535;
export const ATTEMPTS = 5;
export const RETRY_DELAY_MS = 1000;
export const MAX_RETRY_DELAY_MS = 600_000;
export const REQUEUE_DELAY_MS = 100;
/** Refusals of one retry, after which the message goes to the dead letters instead. */
export const RETRY_REFUSALS = 5;
/** Added to the default prefetch, so that other keys go on while some wait for their retry. */
export const ORDERED_PREFETCH = 100;
/** Retries in place whose count of attempts outlives their connection. */
export const REMEMBERED_RETRIES = 65_535;
export const MAX_RATE = 1_000_000;
/** Once handlers have kept the event loop this long, it gets a turn for acks and heartbeats. */
export const LOOP_HOLD_MS = 100;
export const LOOP_TURN_MS = 5;

/** Returns to a quorum queue that make a message a suspect, and then those that condemn it. */
export const SUSPECT_RETURNS = 3;
export const FATAL_RETURNS = 3;
/** RabbitMQ 4 drops a message that has been returned more often than this, by default. */
export const DELIVERY_LIMIT = 20;
/** Suspects that no consumer tries go back to their queue. It outlasts a supervisor's longest backoff. */
export const SUSPECT_TTL_MS = 900_000;

export const REPLAY_BATCH = 256;
/** Looks, each 10 ms later than the last, for the letters that were given back: 5 s in all. */
export const RETURN_POLLS = 32;
export const LISTED_LETTERS = 1000;
export const LISTED_BYTES: number = 512 * MiB;
/** Half of the commands that a channel lets a quorum queue have unanswered. */
export const ACKS_UNDER_WAY = 16;
/** Reading a quorum queue counts as a return. A dead letter with this many is stored afresh. */
export const WORN_RETURNS = 2;

export const RETENTION_MS = 3_600_000;
export const MAX_RETENTION_MS: number = 365 * DAY_MS;
export const REMEMBERED_IDS = 200_000;
/** A `Map` holds 2^24 entries, deleted ones included until it is rebuilt. */
export const MAX_REMEMBERED_IDS = 8_000_000;
/** Replies kept in memory for requests that come again. */
export const REMEMBERED_REPLY_BYTES: number = 64 * MiB;
export const LEASE_MS = 30_000;
export const MIN_LEASE_MS = 500;
export const REDIS_TIMEOUT_MS = 2000;
/** Keys in one call of a script, during which Redis does nothing else. */
export const REDIS_BATCH = 256;
/** Between two tries of a claim or a Redis command. */
export const CLAIM_RETRY_MS = 100;
