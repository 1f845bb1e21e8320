//! The ceiling on everything that a peer can make grow.

use std::time::Duration;

const KIB: usize = 1024;
const MIB: usize = 1024 * KIB;

/// The largest message from a client. A hello is about 300 bytes. Past it the client is closed.
pub const MAX_CLIENT_MESSAGE: usize = 64 * KIB;

/// The largest WebSocket frame from a client. Past it the client is closed.
pub const MAX_CLIENT_FRAME: usize = MAX_CLIENT_MESSAGE;

/// What a client may send between two pings. A pong is about 100 bytes. Past it the client is closed.
pub const MAX_CLIENT_BYTES_PER_PING: usize = 2 * MAX_CLIENT_MESSAGE;

/// What a client may send beyond that for each question about its flows: a page, with its message and its framing.
pub const FLOW_REPLY_ALLOWANCE: usize = 34 * KIB;

/// WebSocket pings that a client may send between two of ours. Past it the client is closed.
pub const MAX_CLIENT_PINGS_PER_PING: u8 = 100;

/// The largest message or frame from a server. Typha caps a message by count, at 1,000 values, so this allows them
/// 256 KiB each on average. Past it the connection is dropped and made again.
pub const MAX_SERVER_MESSAGE: usize = 256 * MIB;

/// Updates in one message: 100 times Typha's largest. It bounds what a small message can make us allocate.
pub const MAX_UPDATES_PER_MESSAGE: usize = 100_000;

/// Strings in one list of a hello, or of a host's faults.
pub const MAX_LIST: usize = 32;
/// The bytes of a proof of admission, which usually has about 200. A longer one is ignored, and its host is reviewed.
pub const MAX_PROOF: usize = 2048;

/// gob types in one stream. Typha defines about ten.
pub const MAX_GOB_TYPES: usize = 64;

/// Fields in one gob struct. Typha's largest has eight.
pub const MAX_GOB_FIELDS: usize = 64;

/// Nesting in a gob value that is being skipped. It bounds the stack.
pub const MAX_GOB_DEPTH: usize = 16;

/// Messages that we send are cut at this size, unless one update is larger. It fits one snappy chunk, and lets a
/// client on a 20 kbit/s link finish each message within Felix's 30 s.
pub const TARGET_MESSAGE: usize = 60 * KIB;

/// Keys and values in one store: eight times Typha's design point. Past it the upstream connection is dropped, and
/// clients keep the last complete view.
pub const MAX_STORE_BYTES: usize = 2048 * MIB;

/// Encoded batches that the log keeps. A client that falls off its end gets its backlog merged by key.
pub const MAX_LOG_BYTES: usize = 16 * MIB;

/// Batches that have left the log, and that slow clients are still reading. Past it the readers of the oldest are
/// closed. The newest batch that is larger than the whole log does not count, so that every client can finish that.
pub const MAX_PINNED_BYTES: usize = 32 * MIB;

/// How far the log reaches back from its newest batch, however few bytes that is.
pub const MAX_LOG_AGE: Duration = Duration::from_secs(60);

/// Deleted keys that are remembered for merging: about 200,000 deletions. A client further behind is closed.
pub const MAX_TOMBSTONE_BYTES: usize = 32 * MIB;

/// Snapshots that exist at once, per compression. At the limit, joiners get the newest and a longer log after it.
pub const MAX_SNAPSHOTS: usize = 3;

/// Snapshots of every compression together. At the limit, joiners get the newest for as long as anybody reads it. One
/// for each compression is allowed whatever its size.
pub const MAX_SNAPSHOT_BYTES: usize = 512 * MIB;

/// How long a snapshot that the store has moved past still serves joiners.
pub const SNAPSHOT_REUSE: Duration = Duration::from_secs(2);

/// Merged backlogs and large differences that clients are still reading. Past it, others wait their turn.
/// Differences get half at most, because any client can ask for one, and a snapshot does as well.
pub const MAX_MERGED_BYTES: usize = 64 * MIB;

/// When others are waiting, a client that has been reading its backlog for this long is closed.
pub const MERGED_LEASE: Duration = Duration::from_secs(60);

/// Backlogs that are being merged at once.
pub const MAX_MERGES_BUILDING: usize = 2;

/// Requests that wait in line for one of those places. A further client asks again a second later.
pub const MAX_MERGES_WAITING: usize = 1024;

/// How long a refusal is held before the close. Felix redials with no pause.
pub const REFUSAL_HOLD: Duration = Duration::from_secs(1);

/// How long a Felix that was told to restart keeps its connection. It exits after two seconds; closing sooner would
/// make it redial and take the other key format as a difference.
pub const RESTART_HOLD: Duration = Duration::from_secs(60);

/// For this long after a change of key format, a Felix that redials is told to restart.
pub const REDIAL_SUSPICION: Duration = Duration::from_secs(600);

/// A ping goes early by one of this many parts of its interval at most, if that lets it share a send with updates.
pub const EARLY_PING_PARTS: u32 = 5;

/// How long a server may be silent. Servers ping every 10 s.
pub const SERVER_SILENCE: Duration = Duration::from_secs(30);

/// How long a server may take to answer a hello.
pub const SERVER_HELLO_WAIT: Duration = Duration::from_secs(10);

/// How long a server that is not in sync may send no updates, before another is tried.
pub const SERVER_SYNC_WAIT: Duration = Duration::from_secs(300);

/// A view whose last in-sync contact with Typha is longer ago than this is stale. Typha and the gateway each ping
/// every 10 s, and ours may go 2 s early, so a sound one is 22 s old at most.
pub const STALE_AFTER: Duration = Duration::from_secs(30);

/// A connection that is in sync for less than this does not reset the backoff, unless the server asked it to move.
/// A store that has changed within this time starts no search for a fresher replica.
pub const STABLE_AFTER: Duration = Duration::from_secs(10);

/// Where no beacon can tell, a view that may be older is refused for this long, and then taken. After a restore of
/// etcd every view looks older, so the wait has to end.
pub const OLDER_VIEW_WAIT: Duration = Duration::from_secs(300);

/// Discarded objects that a gateway remembers, beside those whose last good version it holds. A further one is found
/// only by its absence.
pub const MAX_DISCARDS_NOTED: usize = 4096;

/// A gateway whose beacon has stood still for this long looks for another Typha. It allows for one lost beacon.
pub const BEACON_OVERDUE: Duration = Duration::from_secs(65);

/// A beacon that is this much later than the held one settles what revisions leave open. That takes two beacons,
/// which leaves Typha's watches of other kinds a whole interval to catch up.
pub const BEACON_SETTLES: Duration = Duration::from_secs(35);

/// A held beacon that is further ahead of the local clock shuts out earlier ones only for [`OLDER_VIEW_WAIT`].
pub const BEACON_LEAD: Duration = Duration::from_secs(600);

/// Deleted policies that are remembered, so that the return of one proves a view to be older. As many other keys are
/// remembered too. The return of one of those, or of an earlier policy, only puts the view in doubt. So does
/// that of a key whose deletion no write has followed, of which there are as many again.
pub const MAX_DELETIONS_REMEMBERED: usize = 1024;

/// A resync that deletes more than one of this many parts of the store is reported.
pub const LARGE_DELETION_PARTS: usize = 4;

/// The first sketch of a resume, which finds about 15 changed keys.
pub const FIRST_SKETCH_SYMBOLS: usize = 48;

/// Each further sketch is this many times as long, so all of them together cost a third more than the last.
pub const SKETCH_GROWTH: usize = 4;

/// The longest sketch fits one client message and finds about 1,800 changed keys. Past it the client gets a snapshot.
pub const MAX_SKETCH_SYMBOLS: usize = 5120;

/// A sketch has one symbol at most for this many bytes of the store, which keeps a resume that fails under a tenth
/// of the snapshot that follows it.
pub const STORE_BYTES_PER_SYMBOL: usize = 4096;

/// Sketches that a client sends on one connection. Past it the client connects again, for a snapshot.
pub const MAX_SKETCHES: u8 = 8;

/// A sketch of a scope has one symbol at most for this many keys, unless it is the first.
pub const SCOPE_KEYS_PER_SYMBOL: usize = 4;

/// How often keys that linger in a scope are looked at. They leave at the second look.
pub const LINGER_INTERVAL: Duration = Duration::from_secs(2);

/// An encoded part of a scope is dropped between one and two of these after a joining host last used it.
pub const SCOPE_CACHE_AGE: Duration = Duration::from_secs(30);
