//! A table on one or two ClickHouse servers, that does what a real one was measured to do. What it does
//! as a replicated table follows the server's docs.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::hash::Hash;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use spool_wal::{Identity, Sequence};

use super::stage::{Passage, Stage};
use super::world::Message;
use crate::clickhouse::{
    Block, Class, Error, Input, Landed, Level, Pulse, Row, Server, Sought, Statement, Table, Tiebreaker,
    Token, block, payload_hash,
};

/// A part is on the disk, and on the other replica, this long after its insert.
pub const WRITEBACK: Duration = Duration::from_secs(5);
pub const LONGEST_INSERT: Duration = Duration::from_secs(8);
/// Or shards: a batch can fail between any two.
const PARTITIONS: usize = 3;
const WINDOW: usize = 12;

#[derive(Debug, Clone, Copy)]
pub struct Shape {
    pub has_window: bool,
    pub has_identity: bool,
    pub has_view: bool,
    pub replicas: usize,
    /// Whether bad rows are refused at all.
    pub is_strict: bool,
    /// A skip index commits earlier partitions before it throws. A constraint commits nothing.
    pub throws_late: bool,
    /// A proxy's limit, or the server's on partitions.
    pub max_rows: usize,
}

/// What a person must mend.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Obstacle {
    /// A login, grant, table or setting is refused, or there is a redirect.
    Refusal,
    /// A proxy answers inserts with a 200 of its own.
    Impostor,
    /// It throws after the table has committed.
    FailingView,
}

pub struct ClickHouse {
    stage: Arc<Stage>,
    pub shape: Shape,
    pub obstacle: Option<Obstacle>,
    /// Whether an insert may be the moment when its server is killed.
    pub may_die_inserting: bool,
    pub has_crashed: bool,
    /// When each server started, or will.
    starts: Vec<Duration>,
    table: Target,
    view: Target,
    /// Inserts that their client has given up on, and when they will commit.
    running: Vec<(Duration, Insert)>,
    abandoned_at: Option<Duration>,
}

#[derive(Default)]
struct Target {
    parts: Vec<Part>,
    window: VecDeque<(Token, usize)>,
}

struct Part {
    rows: Vec<StoredRow>,
    server: usize,
    safe_from: Duration,
}

#[derive(Clone, Copy)]
struct StoredRow {
    id: usize,
    hash: u64,
    identity: Identity,
    is_bad: bool,
}

#[derive(Clone)]
struct Insert {
    server: usize,
    token: Token,
    partitions: BTreeMap<usize, Vec<StoredRow>>,
}

impl Shape {
    pub fn level(&self) -> Level {
        match self {
            Self { has_window: false, .. } => Level::AtLeastOnce,
            Self { has_identity: true, has_view: false, .. } => Level::ExactlyOnce,
            _ => Level::Deduplicated,
        }
    }

    fn statement(&self) -> Statement {
        let mut fields = vec![("raw".to_owned(), Input::Payload)];
        if self.has_identity {
            fields.extend([("sequence".to_owned(), Input::Sequence), ("time".to_owned(), Input::Timestamp)]);
        }
        Statement {
            database: "plant".into(),
            table: "telemetry".into(),
            home: "plant".into(),
            sql: format!("INSERT of {} columns", fields.len()),
            fields,
            level: self.level(),
            by_identity: self.has_identity,
            payload_column: Some("raw".into()),
            feeds_views: self.has_view,
            replicated: self.replicas > 1,
            tiebreaker: Some(Tiebreaker::Payload),
        }
    }
}

impl Insert {
    fn of(server: usize, token: Token, block: &Block) -> Self {
        let columns = block::decode(block);
        let number = |column: usize, row: usize| {
            columns
                .get(column)
                .map_or(0, |(_, values)| u64::from_le_bytes(values[row][..].try_into().unwrap()))
        };
        let mut partitions = BTreeMap::<_, Vec<_>>::new();
        for (row, payload) in columns[0].1.iter().enumerate() {
            let (id, is_bad) = Message::read(payload);
            let identity =
                Identity { sequence: Sequence(number(1, row)), timestamp_ns: number(2, row) as i64 };
            let row = StoredRow { id, hash: payload_hash(payload), identity, is_bad };
            partitions.entry(id % PARTITIONS).or_default().push(row);
        }
        Self { server, token, partitions }
    }

    fn before(&self, partition: usize) -> Self {
        let mut earlier = self.clone();
        earlier.partitions.retain(|other, _| *other < partition);
        earlier
    }
}

impl Target {
    /// A known token is dropped in silence, whatever its rows.
    fn commit(&mut self, insert: &Insert, has_window: bool, now: Duration) {
        for (&partition, rows) in &insert.partitions {
            if !has_window || self.remember(insert.token, partition) {
                self.parts.push(Part {
                    rows: rows.clone(),
                    server: insert.server,
                    safe_from: now + WRITEBACK,
                });
            }
        }
    }

    fn remember(&mut self, token: Token, partition: usize) -> bool {
        let is_new = !self.window.contains(&(token, partition));
        self.window.extend(is_new.then_some((token, partition)));
        self.window.drain(..self.window.len().saturating_sub(WINDOW));
        is_new
    }

    fn rows(&self) -> impl Iterator<Item = &StoredRow> {
        self.parts.iter().flat_map(|part| &part.rows)
    }
}

fn error(class: Class, landed: Landed, message: &str) -> Error {
    Error { class, landed, message: message.to_owned(), fix: None, code: None }
}

impl ClickHouse {
    pub fn new(stage: &Arc<Stage>, shape: Shape) -> Self {
        Self {
            stage: stage.clone(),
            shape,
            obstacle: None,
            may_die_inserting: false,
            has_crashed: false,
            starts: (0..shape.replicas as u64).map(|server| Duration::from_secs(2 * server)).collect(),
            table: Target::default(),
            view: Target::default(),
            running: Vec::new(),
            abandoned_at: None,
        }
    }

    /// The id of every row in the table and, if it has a view, in the view's target.
    pub fn contents(&self) -> Vec<Vec<usize>> {
        let targets = [Some(&self.table), self.shape.has_view.then_some(&self.view)];
        targets.into_iter().flatten().map(|target| target.rows().map(|row| row.id).collect()).collect()
    }

    pub fn is_quiet(&self) -> bool {
        self.running.is_empty() && (0..self.shape.replicas).all(|server| self.is_up(server))
    }

    pub fn finish_abandoned_inserts(&mut self) {
        let now = self.stage.now();
        for (_, insert) in Vec::from_iter(self.running.extract_if(.., |(end, _)| *end <= now)) {
            self.stage.tell(format_args!("clickhouse: the abandoned {} commits", insert.token));
            self.commit(&insert);
        }
    }

    /// Other writers have filled the window, or a replicated table's hour is over.
    pub fn forget_tokens(&mut self) {
        if self.may_lose_tokens() {
            self.table.window.clear();
            self.view.window.clear();
        }
    }

    /// The promise assumes that a token outlasts an insert that was abandoned on another replica.
    fn may_lose_tokens(&self) -> bool {
        self.shape.replicas == 1
            || self.abandoned_at.is_none_or(|at| at + 4 * LONGEST_INSERT < self.stage.now())
    }

    pub fn restart(&mut self, server: usize) {
        self.running.retain(|(_, insert)| insert.server != server);
        self.starts[server] = self.stage.now() + self.stage.millis(2500..8000);
    }

    /// Young parts and young tokens are lost, each without regard to the other.
    pub fn cut_power(&mut self, server: usize) {
        let lost_tokens = if self.may_lose_tokens() { [0, 0, 2, WINDOW] } else { [0; 4] };
        let (stage, now) = (&self.stage, self.stage.now());
        for target in [&mut self.table, &mut self.view] {
            target.parts.retain(|part| part.server != server || part.safe_from <= now || stage.one_in(2));
            target.window.truncate(target.window.len().saturating_sub(stage.pick(&lost_tokens)));
        }
        self.has_crashed = true;
        self.restart(server);
    }

    fn is_up(&self, server: usize) -> bool {
        self.starts[server] <= self.stage.now()
    }

    fn commit(&mut self, insert: &Insert) {
        self.table.commit(insert, self.shape.has_window, self.stage.now());
        if self.shape.has_view && self.obstacle != Some(Obstacle::FailingView) {
            self.view.commit(insert, self.shape.has_window, self.stage.now());
        }
    }

    fn is_running(&self, server: usize, token: Option<Token>) -> Result<(), Error> {
        match self.running.iter().any(|(_, insert)| (insert.server, Some(insert.token)) == (server, token)) {
            true => Err(error(Class::Transient, Landed::Unknown, "216: that query is still running")),
            false => Ok(()),
        }
    }

    fn insert(&mut self, insert: Insert) -> Result<(), Error> {
        if insert.partitions.values().flatten().count() > self.shape.max_rows {
            return Err(error(Class::TooLarge, Landed::Nothing, "413"));
        }
        if self.obstacle == Some(Obstacle::Impostor) {
            return Err(error(Class::Operator, Landed::Unknown, "a 200 without ClickHouse's headers"));
        }
        self.is_running(insert.server, Some(insert.token))?;
        // No client can see what another replica still runs. The promise assumes that it ends with its batch.
        self.running.retain(|(_, earlier)| self.shape.replicas == 1 || earlier.token == insert.token);
        let is_refused = |rows: &[StoredRow]| self.shape.is_strict && rows.iter().any(|row| row.is_bad);
        if let Some((&partition, _)) = insert.partitions.iter().find(|(_, rows)| is_refused(rows)) {
            self.commit(&insert.before(if self.shape.throws_late { partition } else { 0 }));
            return Err(error(Class::Row, Landed::Others, "41: cannot read a timestamp"));
        }
        if self.stage.is_unlucky() {
            return Err(self.mishap(insert));
        }
        self.commit(&insert);
        if self.may_die_inserting && self.stage.one_in(20) {
            // The 200 is already on its way.
            self.cut_power(insert.server);
        }
        match self.shape.has_view && self.obstacle == Some(Obstacle::FailingView) {
            true => Err(error(Class::Operator, Landed::Unknown, "while pushing to view")),
            false => Ok(()),
        }
    }

    fn mishap(&mut self, insert: Insert) -> Error {
        let partition = self.stage.roll(..PARTITIONS as u64) as usize;
        match self.stage.roll(..6) {
            0 => error(Class::Transient, Landed::Nothing, "252: too many parts"),
            1 => error(Class::Transient, Landed::Unknown, "242: the table is read-only"),
            2 => {
                self.commit(&insert.before(partition));
                error(Class::Strained, Landed::Unknown, "241: a memory limit, or a 200 with an exception")
            }
            3 | 4 if self.may_die_inserting => {
                // It records the token before it commits the part.
                self.commit(&insert.before(partition));
                self.table.remember(insert.token, partition);
                self.has_crashed = true;
                self.restart(insert.server);
                error(Class::Strained, Landed::Unknown, "killed while inserting")
            }
            _ => {
                self.abandoned_at = Some(self.stage.now());
                self.running.push((
                    self.stage.now() + self.stage.millis(..LONGEST_INSERT.as_millis() as u64),
                    insert,
                ));
                error(Class::Strained, Landed::Unknown, "stalled")
            }
        }
    }

    fn count<K: Eq + Hash>(
        &mut self,
        server: usize,
        after: Option<Token>,
        wanted: &[K],
        key: impl Fn(&StoredRow) -> K,
    ) -> Result<Vec<u32>, Error> {
        self.is_running(server, after)?;
        let now = self.stage.now();
        let is_elsewhere = |part: &Part| part.server != server && part.safe_from > now;
        if self.table.parts.iter().any(|part| is_elsewhere(part) && !self.is_up(part.server)) {
            return Err(error(Class::Transient, Landed::Nothing, "159: the replica cannot catch up"));
        }
        self.table.parts.iter_mut().filter(|part| is_elsewhere(part)).for_each(|part| part.safe_from = now);
        let mut copies = HashMap::<K, u32>::new();
        self.table.rows().for_each(|row| *copies.entry(key(row)).or_default() += 1);
        Ok(wanted.iter().map(|key| copies.get(key).copied().unwrap_or(0)).collect())
    }
}

struct Client {
    clickhouse: Arc<Mutex<ClickHouse>>,
    server: usize,
}

pub fn servers(clickhouse: &Arc<Mutex<ClickHouse>>) -> Vec<Box<dyn Server + Send>> {
    let client = |server| Box::new(Client { clickhouse: clickhouse.clone(), server }) as _;
    (0..clickhouse.lock().unwrap().shape.replicas).map(client).collect()
}

impl Client {
    fn call<T>(&self, cut: Class, act: impl FnOnce(&mut ClickHouse) -> Result<T, Error>) -> Result<T, Error> {
        let mut clickhouse = self.clickhouse.lock().unwrap();
        let lost = error(cut, Landed::Unknown, "the connection is lost");
        match clickhouse.stage.passage() {
            _ if !clickhouse.is_up(self.server) => Err(error(Class::Transient, Landed::Nothing, "refused")),
            Passage::RequestLost => Err(lost),
            _ if clickhouse.obstacle == Some(Obstacle::Refusal) => {
                Err(error(Class::Operator, Landed::Nothing, "516: the login is refused"))
            }
            Passage::ReplyLost => act(&mut clickhouse).map_err(|_| lost.clone()).and(Err(lost)),
            Passage::Whole => act(&mut clickhouse),
        }
    }
}

impl Server for Client {
    fn url(&self) -> &str {
        ["http://first/", "http://second/"][self.server]
    }

    fn pulse(&self) -> Result<Pulse, Error> {
        self.call(Class::Transient, |clickhouse| {
            let start = clickhouse.starts[self.server];
            let uptime_seconds = (clickhouse.stage.now() - start).as_secs();
            Ok(Pulse { uptime_seconds, started_at: start.as_secs() as i64, host: self.url().to_owned() })
        })
    }

    fn describe(&self) -> Result<Table, Error> {
        self.call(Class::Transient, |ClickHouse { shape, .. }| {
            let fingerprint = u64::from(shape.has_identity) << 1 | u64::from(shape.is_strict);
            Ok(Table { statement: shape.statement(), fingerprint, findings: Vec::new(), dry_run: None })
        })
    }

    fn insert(
        &self,
        _: &Statement,
        token: Token,
        block: &Block,
        meanwhile: &mut dyn FnMut(),
    ) -> Result<(), Error> {
        let insert = Insert::of(self.server, token, block);
        let answer = self.call(Class::Strained, |clickhouse| {
            let mut ids: Vec<_> = insert.partitions.values().flatten().map(|row| row.id).collect();
            ids.sort_unstable();
            let answer = clickhouse.insert(insert);
            let words = answer.as_ref().map_or_else(|error| &error.message[..], |()| "200");
            clickhouse.stage.tell(format_args!("clickhouse {}: {token} {ids:?}: {words}", self.server));
            answer
        });
        meanwhile();
        answer
    }

    fn ensure_ended(&self, token: Token) -> Result<(), Error> {
        self.call(Class::Transient, |clickhouse| clickhouse.is_running(self.server, Some(token)))
    }

    fn count_identities(
        &self,
        _: &Statement,
        sought: &[Sought],
        after: Option<Token>,
    ) -> Result<Vec<u32>, Error> {
        self.call(Class::Transient, |clickhouse| {
            let wanted =
                Vec::from_iter(sought.iter().map(|message| (message.identity, message.payload_hash)));
            let copies = clickhouse.count(self.server, after, &wanted, |row| (row.identity, row.hash))?;
            let sequences = sought.iter().map(|message| message.identity.sequence.0);
            clickhouse.stage.tell(format_args!(
                "clickhouse {}: look {:?}",
                self.server,
                Vec::from_iter(sequences.zip(&copies))
            ));
            Ok(copies)
        })
    }

    fn count_payloads(&self, _: &Statement, wanted: &[u64], after: Option<Token>) -> Result<Vec<u32>, Error> {
        self.call(Class::Transient, |clickhouse| clickhouse.count(self.server, after, wanted, |row| row.hash))
    }

    fn first_refused(&self, _: &Table, rows: &[Row<'_>]) -> Result<Option<(usize, String)>, Error> {
        self.call(Class::Transient, |ClickHouse { shape, .. }| {
            let index = rows.iter().position(|row| shape.is_strict && Message::read(row.record.payload).1);
            Ok(index.map(|index| (index, "cannot read a timestamp".to_owned())))
        })
    }

    fn past_ttl(&self, _: &Table, rows: &[Row<'_>]) -> Result<Vec<bool>, Error> {
        Ok(vec![false; rows.len()])
    }
}
