/** Every fixed bound and deadline of the core. Those that an operator can set are in `Settings`. */

const KiB = 1024;
const MiB = 1024 * KiB;

/** How often the driver should call `Hub.tick`, and so the precision of every deadline. */
export const TICK_MS = 100;

/** From a client's first byte to `connection.open-ok`. RabbitMQ allows the same. */
export const HANDSHAKE_MS = 10_000;
/** The largest frame before `connection.tune-ok`. A client may send twice this ahead of `open-ok`. */
export const HANDSHAKE_BYTES = 64 * KiB;
/** Once there has been no home for this long, a new client is refused at once and can try another proxy. */
export const NO_HOME_REFUSAL_MS = 2000;
export const SMALLEST_FRAME_MAX = 4096;
/** RabbitMQ 4.1 takes no less, and a node may be upgraded under a client that agreed to less. */
export const LINK_FRAME_MAX = 8192;
/** Offered in place of a node's "no limit". */
export const DEFAULT_FRAME_MAX = 128 * KiB;

/** A close waits for a node to have its publishes, and this long for all else. */
export const CLOSE_MS = 5000;
/** How long a peer has to answer our close, or to read our last bytes. */
export const FAREWELL_MS = 2000;

/** For the confirms of a channel that is closing, before what it has not acked goes back without them. */
export const LAST_CONFIRMS_MS = 1000;

/** Until this age a client opens links only as it needs them. */
export const YOUNG_CLIENT_MS = 1000;
/** A link serves a next client only this long after its login, so a revoked one fails within that time. */
export const LINK_REUSE_MS = 1000;
export const LINK_HEARTBEAT_S = 20;
export const LINK_RETRY_MS = 200;
/** How long past `health.holdFor` publishes wait for the only node, if their client would never know to send them again. */
export const UNCONFIRMED_HOLD_MS = 600_000;
/** After links to the only node broke, clients that were closed have this long to declare again before the others publish. */
export const HEAD_START_MS = 400;
/** How often a link in doubt is asked for a sign of life, and how long it has for one once its broker is back. */
export const DOUBT_PING_MS = 1000;
export const RETURN_MS = 2000;
/** Logins under way on a node, past which those that no client waits for take turns. */
export const BACKGROUND_LOGINS = 16;
/** A link that breaks this often within `ATTACH_MS`, while its node stays up, closes its client. */
export const LINK_BREAKS = 8;
/** For a client's link, exclusive queues and consumers to be in place on a node that is not down. */
export const ATTACH_MS = 30_000;
/** The same for an exclusive consumer on the only node, whose client may take it for a lock. */
export const EXCLUSIVE_ATTACH_MS = 700;
export const ATTACH_RETRY_MS = 500;
/** How long a client waits for a node that refuses its login, before it does without or is closed. */
export const LOCKOUT_MS = 2000;
/** The same if the home accepted it this recently, when sync may yet bring the user there. */
export const LOGIN_SYNC_MS = 15_000;
export const LOCKOUT_RETRY_MS = 60_000;
/** A little under the time for which RabbitMQ keeps silent before it hangs up on a bad handshake. */
export const SILENT_CLOSE_MS = 2500;
/** For a node other than the home to answer a method, after which it is repaired instead. */
export const FOLLOWER_REPLY_MS = 15_000;

/** How long after a broker's failure its cluster may be electing. RabbitMQ looks for silent ones every 5 s. */
export const ELECTIONS_MS = 20_000;
/** A leader that is still silent begins that time again, until the brokers' own `net_ticktime` has usually run out. */
export const LONGEST_ELECTIONS_MS = 75_000;
/** A link that a broker closes for want of a leader is rebuilt after this long, and longer each time. */
export const ELECTION_RETRY_MS = 500;
/** Meanwhile a new lane tries this many routes with one publish each, and is replaced if one takes this long. */
export const TRIAL_ROUTES = 16;
export const TRIAL_MS = 1000;
/** A nack of such a publish, this soon after the failure, is put down to it. */
export const TRIAL_NACK_MS = 5000;
export const TRIAL_PAUSE_MS = 200;
/** After a broker falls silent, a lane that owes an answer is pinged, and given up once no election explains it. */
export const STALL_PING_MS = 1000;
export const STALL_MS = 10_000;
/** With more unconfirmed publishes than this, its link is given up with it. */
export const STALL_PUBLISHES = 100;

/** In a broker's drain: how long paused clients have to come to rest, and how soon one that did not is paused again. */
export const REST_MS = 400;
export const MOVE_RETRY_MS = 1000;
export const MOVE_TRIES = 3;
/** The most of one temporary queue that is carried, and how much is fetched at a time. */
export const CARRIED_MESSAGES = 20_000;
export const CARRIED_BYTES: number = 64 * MiB;
export const CARRY_GETS = 500;
/** A lane that was left stays this long after its last use: a quorum queue takes acks late, and a call may get several replies. */
export const LEFT_LANE_MS = 2000;
/** A call by direct reply-to is taken to be under way for this long. Each lane remembers this many. */
export const CALL_MS = 120_000;
export const REMEMBERED_CALLS = 10_000;

/** A purge, delete or unbind waits this long for its channel's confirms. It may be the cure for a stuck queue. */
export const REMOVAL_WAIT_MS = 5000;

/** For this long, `basic.get` takes a node's count on trust. Only another proxy can make it wrong meanwhile. */
export const COUNT_FRESH_MS = 100;
/** The same for a slow node, which takes no publishes, where its count cannot make a queue seem empty to `basic.get`. */
export const SLOW_COUNT_FRESH_MS = 5000;
/** After this many polls in a row that found nothing, a proxy with no peers asks the other nodes only this often. */
export const EMPTY_POLLS = 8;
export const EMPTY_FRESH_MS = 10;
/** After this many answers within a tick, the next `basic.get` is likely to be right behind an ack. */
export const FAST_POLLS = 20;
/** How long `basic.get` waits for a handover to open a queue on the only node that has messages. */
export const OPENING_WAIT_MS = 5000;

/** A message parked this long goes back to its node if another consumer could take it. */
export const PARKED_MS = 1000;
export const PARKED_CHECK_MS = 400;
/** Held back from a shut queue for a consumer with no prefetch, past which they go through. */
export const HELD_BACK_MESSAGES = 1000;

/** How often a node is asked about a queue whose consumers have no seat there. */
export const LOOK_MS = 1000;
/** For this long after it had messages, a node keeps its share of a prefetch, and the others are asked on every tick. */
export const LIVELY_MS = 60_000;
/** The same while another node cannot keep up with its share. */
export const BUSY_MS = 1000;
/** A prefetch is divided anew at most this often. With too little for every node, that is the length of a turn. */
export const TURN_MS = 200;
/** A seat that is to be cancelled is idle after this long without a delivery, and has this long to fill up. */
export const QUIET_MS = 100;
export const FILL_MS = 5000;
/** A single active consumer has this much longer, to settle what it holds. */
export const HANDOVER_MS = 20_000;
/** How long a new seat waits for its whole share while the client is acking. */
export const REFILL_MS = 500;
/** How often proxies compare their single active consumers, and how long a silent one's word holds. */
export const ELECTION_MS = 1000;
export const CLAIM_MS = 10_000;

/** The pacer's nap is at most one part in this many of any client's round trip, and must gather this many messages. */
export const NAP_SHARE = 8;
export const NAP_MESSAGES = 3;
/** Gathering more than this saves nothing, and keeps the nodes waiting. */
export const NAP_BYTES: number = 128 * KiB;
export const LONGEST_NAP_MS = 4;

/** Output that a client has not read, past which its links are not read either. */
export const OUTPUT_BYTES = 1 * MiB;
/** The same once half of `limits.processBytes` is in use. */
export const TIGHT_OUTPUT_BYTES: number = 64 * KiB;
/**
 * The same while the client's own input is paused: one that cannot read until its write finishes needs
 * its confirms read from the links. Past this, its input is paused too.
 */
export const STALLED_OUTPUT_BYTES = 32 * MiB;
/** Charged for each held command on top of its size, for the objects that track it. */
export const COMMAND_OVERHEAD_BYTES = 200;
export const BUFFER_OVERHEAD_BYTES = 300;
export const PARKED_OVERHEAD_BYTES: number = COMMAND_OVERHEAD_BYTES + BUFFER_OVERHEAD_BYTES;
/** How far publishes may take the proxy past `limits.processBytes` before clients of any age are refused. */
export const OVERRUN_BYTES: number = 16 * MiB;
/** A client that neither finishes nor reads a large message in this time is closed, if others wait for the memory. */
export const STALLED_MS = 30_000;
/** Clients that have left and whose publishes wait, each on a link, past which new clients may not publish. */
export const DEPARTED_CLIENTS = 5000;
/** The publishes of one uncommitted transaction. */
export const TRANSACTION_BYTES = 256 * MiB;

/** Shared transient queues and exchanges remembered per client, oldest forgotten first. */
export const REMEMBERED_DECLARES = 10_000;
/** A client's latest other declares, which are checked when its link to the only node is rebuilt. */
export const CHECKED_DECLARES = 100;
/** How long the client waits for that check in a cluster, where a queue whose broker is away holds it up. */
export const CHECK_WAIT_MS = 300;
/** Entries in each cache of placement decisions or polling turns, and in the list of fresh declares. */
export const CACHE_ENTRIES = 50_000;

/** How long a node that is being repaired keeps its publishes, which wait, before they go to another. */
export const REPAIR_WAIT_MS = 2000;

/** How often a client's link tries a new node that has refused it. */
export const NEW_NODE_RETRY_MS = 2000;
/** A node may close a link once for each feature of a declare that it denies. */
export const DENIED_FEATURES = 2;

/** For the other proxies to say what they know of a suspect; and the same once one has failed to. */
export const PEER_ANSWER_MS = 2000;
export const SILENT_PEER_MS = 100;
/** How often they are asked again about a copy that one of their clients holds. */
export const PEER_RETRY_MS = 200;
export const QUESTION_COPIES = 2000;
/** A suspect waits this long for the client that holds its twin: half of RabbitMQ's consumer timeout. */
export const TWIN_WAIT_MS: number = 15 * 60_000;
/** It does not wait once a quorum queue has counted it this often. */
export const SUSPECT_DELIVERIES = 3;
/** Waiting suspects may keep a consumer short of credit for this long in all. */
export const BRIEF_WAIT_MS = 5000;
/** How long, and how often, redeliveries whose twin a client has had wait for news of a failure that explains them. */
export const FAILURE_NEWS_MS = 1000;
export const FAILURE_NEWS_EVERY_MS = 5000;
