//! The values of format 1, written from "Values" in `docs/format.md`. This file never changes.

use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize, PartialEq)]
pub struct Identity {
    sequence: u64,
    timestamp_ns: i64,
}

#[derive(Serialize, Deserialize)]
struct Range {
    start: u64,
    end: u64,
}

#[derive(Serialize, Deserialize)]
struct KeyRun {
    distance: u64,
    length: u64,
}

#[derive(Serialize, Deserialize)]
struct Step {
    sequence: u64,
    timestamp: i64,
}

type Keys = Vec<KeyRun>;
type Steps = Vec<Step>;
type Token = [u8; 16];

#[derive(Serialize, Deserialize)]
pub struct Source {
    stream: String,
    subjects: Vec<String>,
    start: u64,
}

#[derive(Serialize, Deserialize)]
struct Loss {
    cause: Cause,
    rows: u64,
    stream: String,
    first: Identity,
    last: Identity,
}

#[derive(Serialize, Deserialize)]
enum Cause {
    Damage,
    DropOldest,
    DeadLettersFull,
    DeadLettersDropped,
    Expired,
    PossiblyExpired,
    CutTail,
}

#[derive(Serialize, Deserialize)]
pub struct Note {
    missed: Missed,
    state: Option<State>,
}

#[derive(Serialize, Deserialize)]
struct Missed {
    expired_rows: u64,
    possibly_expired_rows: u64,
    losses: Vec<Loss>,
    accounted: u64,
}

#[derive(Serialize, Deserialize)]
struct State {
    spool_id: u64,
    source: Source,
    newest: Identity,
    recent: Steps,
    superseded: Steps,
    spans: Vec<Span>,
}

#[derive(Serialize, Deserialize)]
struct Span {
    first: Identity,
    last: Identity,
    earliest_ns: i64,
    latest_ns: i64,
}

#[derive(Serialize, Deserialize)]
pub struct Burial {
    token: Token,
    keys: Keys,
    tried: Option<Sent>,
    causes: Vec<String>,
}

pub type Discarded = Vec<DiscardedRun>;

#[derive(Serialize, Deserialize)]
pub struct DiscardedRun {
    pub first: Identity,
    pub last: Identity,
    pub is_exact: bool,
}

#[derive(Serialize, Deserialize)]
enum Sent {
    WithIdentity,
    WithoutIdentity,
    Never,
}

#[derive(Serialize, Deserialize)]
pub struct Ledger {
    tail: Tail,
    delivered: u64,
    settled: Mark,
    forgotten_until: u64,
    plan: Option<Plan>,
    is_paused_on_plan: bool,
    holes: Vec<Hole>,
    dropped: Vec<Stretch>,
    trail: Vec<Stretch>,
    dead: DeadMarks,
    filtered_rows: u64,
    lost_rows: u64,
    discarded_rows: u64,
    possibly_doubled_rows: u64,
    losses: Vec<Loss>,
    unconfirmed: Option<Range>,
    table: Option<Table>,
    server_start: Option<ServerStart>,
    is_blind: bool,
    last_repair: u64,
    log_limit_bytes: u64,
}

#[derive(Serialize, Deserialize)]
struct ServerStart {
    host: String,
    seconds: i64,
}

#[derive(Serialize, Deserialize)]
struct Tail {
    end: u64,
    payload_bytes: u64,
    last: Identity,
    source: Vec<u8>,
}

#[derive(Serialize, Deserialize)]
struct Mark {
    offset: u64,
    after: Identity,
}

#[derive(Serialize, Deserialize)]
struct DeadMarks {
    tail: Tail,
    delivered: u64,
    settled: u64,
    retry_until: u64,
}

#[derive(Serialize, Deserialize)]
struct Hole {
    offsets: Range,
    rows: u64,
    buried_rows: u64,
    extent: Extent,
    tried: Option<Sent>,
}

#[derive(Serialize, Deserialize)]
struct Stretch {
    offsets: Range,
    source: Source,
    first: Identity,
    last: Identity,
    drop_rules: String,
    sent: Sent,
}

#[derive(Serialize, Deserialize)]
struct Extent {
    origin: Origin,
    keys: Range,
    drop_rules: String,
}

#[derive(Serialize, Deserialize)]
enum Origin {
    Log,
    DeadLetters,
    Stream { source: Source, left: Identity, right: Identity },
}

#[derive(Serialize, Deserialize)]
struct Table {
    name: String,
    home: String,
    level: Level,
    by_identity: bool,
}

#[derive(Serialize, Deserialize)]
enum Level {
    AtLeastOnce,
    Deduplicated,
    ExactlyOnce,
}

#[derive(Serialize, Deserialize)]
struct Plan {
    purpose: Purpose,
    extent: Extent,
    cut: u64,
    set_aside: Keys,
    found: Keys,
    server: String,
    statement: Statement,
    token: Token,
}

#[derive(Serialize, Deserialize)]
enum Purpose {
    Backlog,
    Restore,
    Retry,
    Repair,
}

#[derive(Serialize, Deserialize)]
struct Statement {
    database: String,
    table: String,
    home: String,
    sql: String,
    fields: Vec<Field>,
    level: Level,
    by_identity: bool,
    payload_column: Option<String>,
    feeds_views: bool,
    replicated: bool,
    tiebreaker: Option<Tiebreaker>,
}

#[derive(Serialize, Deserialize)]
struct Field {
    name: String,
    input: Input,
}

#[derive(Serialize, Deserialize)]
enum Tiebreaker {
    Stream,
    Payload,
}

#[derive(Serialize, Deserialize)]
enum Input {
    Payload,
    Subject,
    Sequence,
    Timestamp,
    Stream,
    Headers,
}
