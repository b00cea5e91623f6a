//! A table on one or two ClickHouse servers, that does what real ones were measured to do.

mod client;
mod replicas;
mod target;

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

pub use client::{Place, servers};
pub use target::StoredRow;

use super::message::READINGS;
use super::stage::Stage;
use crate::clickhouse::{Class, Error, Input, Landed, Level, Statement, Tiebreaker, Token};
use crate::config::Decode;
use crate::rows::Conversion;
use target::{Insert, PARTITIONS, Target, WINDOW};

/// A part is on the disk, and on the other replica, this long after its insert.
pub const WRITEBACK: Duration = Duration::from_secs(5);
pub const LONGEST_INSERT: Duration = Duration::from_secs(8);

#[derive(Debug, Clone, Copy)]
pub struct Shape {
    pub has_window: bool,
    pub has_identity: bool,
    pub has_view: bool,
    pub replicas: usize,
    /// One URL, which sends each request to any replica that is up.
    pub has_balancer: bool,
    /// It replaces the id by which an insert could be asked after.
    pub has_gateway: bool,
    pub has_ttl: bool,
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
    decode: Decode,
    pub obstacle: Option<Obstacle>,
    /// Whether an insert may be the moment when its server is killed.
    pub may_die_inserting: bool,
    /// For stories.
    pub dies_with_next_token: bool,
    pub stalls_next_insert: bool,
    /// Whether ZooKeeper may die just before an insert's commit.
    pub may_lose_zookeeper: bool,
    /// Until then no replica fetches from the other.
    fetches_stop_until: Duration,
    /// Until then no replica takes an insert, or can tell whether it has caught up.
    zookeeper_away_until: Duration,
    alterations: u64,
    /// A row policy that no row passes.
    pub hides_rows: bool,
    pub is_box_cut_off: bool,
    pub inserted_rows: usize,
    /// A token that came again after its 200, with no fault between the two.
    pub needless_resend: Option<Token>,
    /// The stage's count of upsets at each token's 200.
    confirmed: HashMap<Token, u64>,
    /// When each server started, or will.
    starts: Vec<Duration>,
    table: Target,
    view: Target,
    /// The tables that ours has taken the place of.
    retired: Vec<Target>,
    /// Inserts that their client has given up on, and when they will commit.
    running: Vec<(Duration, Insert)>,
    abandoned_at: Option<Duration>,
}

/// Where each message must end up once. Of a split message, each reading has one of its own.
pub struct Destination {
    pub name: &'static str,
    /// Several if the table has been replaced. A message may then be in any, or once in each.
    pub tables: Vec<Vec<StoredRow>>,
    /// The ids of the rows that the server has lost at some time.
    pub lost: BTreeSet<usize>,
    /// Those that its TTL has removed, or would have by now.
    pub past_ttl: BTreeSet<usize>,
}

impl Destination {
    fn of<'a>(
        name: &'static str,
        targets: impl Iterator<Item = &'a Target> + Clone,
        item: u32,
    ) -> Self {
        let rows = |target: &'a Target| target.rows().copied().filter(move |row| row.item == item);
        // A message that has landed in part is as uncertain as one that the server has lost.
        let siblings = targets
            .clone()
            .flat_map(Target::rows)
            .filter(|row| row.item != item)
            .map(|row| row.id);
        Self {
            name,
            tables: targets
                .clone()
                .map(|target| rows(target).collect())
                .collect(),
            lost: targets
                .clone()
                .flat_map(|target| &target.lost)
                .copied()
                .chain(siblings)
                .collect(),
            past_ttl: targets
                .flat_map(|target| &target.past_ttl)
                .copied()
                .collect(),
        }
    }
}

impl Shape {
    pub fn level(&self) -> Level {
        match self {
            Self {
                has_window: false, ..
            } => Level::AtLeastOnce,
            Self {
                has_identity: true,
                has_view: false,
                ..
            } => Level::ExactlyOnce,
            _ => Level::Deduplicated,
        }
    }

    fn statement(&self, home: String, decode: &Decode) -> Statement {
        let is_split = decode.makes_many_rows();
        let conversion = Conversion {
            decode: decode.clone(),
            ..Conversion::default()
        };
        let mut fields = vec![("raw".to_owned(), Input::Payload)];
        if self.has_identity {
            fields.extend([
                ("sequence".to_owned(), Input::Sequence),
                ("time".to_owned(), Input::Timestamp),
            ]);
            fields.extend(is_split.then(|| ("item".to_owned(), Input::Item)));
        }
        Statement {
            database: "plant".into(),
            table: "telemetry".into(),
            home,
            sql: format!("INSERT of {} columns", fields.len()),
            fields,
            conversion: if is_split {
                serde_json::to_string(&conversion).unwrap()
            } else {
                String::new()
            },
            level: self.level(),
            by_identity: self.has_identity,
            payload_column: (!is_split).then(|| "raw".into()),
            feeds_views: self.has_view,
            replicated: self.replicas > 1,
            tiebreaker: Some(Tiebreaker::Payload),
            spool_id: 0,
        }
    }
}

fn error(class: Class, landed: Landed, message: &str) -> Error {
    Error {
        class,
        landed,
        message: message.to_owned(),
        fix: None,
        code: None,
    }
}

impl ClickHouse {
    pub fn new(stage: &Arc<Stage>, shape: Shape, decode: Decode) -> Self {
        Self {
            stage: stage.clone(),
            shape,
            decode,
            obstacle: None,
            may_die_inserting: false,
            dies_with_next_token: false,
            stalls_next_insert: false,
            may_lose_zookeeper: false,
            fetches_stop_until: Duration::ZERO,
            zookeeper_away_until: Duration::ZERO,
            alterations: 0,
            hides_rows: false,
            is_box_cut_off: false,
            inserted_rows: 0,
            needless_resend: None,
            confirmed: HashMap::new(),
            starts: (0..shape.replicas as u64)
                .map(|server| Duration::from_secs(2 * server))
                .collect(),
            table: Target::default(),
            view: Target::default(),
            retired: Vec::new(),
            running: Vec::new(),
            abandoned_at: None,
        }
    }

    /// The table and, if it has a view, the view's target.
    pub fn destinations(&self) -> Vec<Destination> {
        let tables = (0..self.readings())
            .map(|item| Destination::of("table", self.retired.iter().chain([&self.table]), item));
        let views = (0..self.readings())
            .map(|item| Destination::of("view's target", [&self.view].into_iter(), item));
        tables
            .chain(views.filter(|_| self.shape.has_view))
            .collect()
    }

    fn readings(&self) -> u32 {
        if self.decode.makes_many_rows() {
            READINGS
        } else {
            1
        }
    }

    pub fn merge(&mut self) {
        self.table.drop_stale_rows();
    }

    /// Rows that are there get zeros in a new column.
    pub fn set_identity(&mut self, has_identity: bool) {
        if !has_identity {
            self.table.forget_identities();
        }
        self.alterations += u64::from(self.shape.has_identity != has_identity);
        self.shape.has_identity = has_identity;
    }

    pub fn replace_table(&mut self) {
        // The statement waits for the inserts that are running.
        for (_, insert) in std::mem::take(&mut self.running) {
            self.commit(&insert);
        }
        self.alterations += 1;
        self.retired.push(std::mem::take(&mut self.table));
    }

    /// Someone deletes these rows, or a crash takes just them.
    pub fn lose_rows(&mut self, is_lost: impl Fn(usize) -> bool) {
        self.table.lose_rows(is_lost);
    }

    pub fn lose_rows_of_view(&mut self, is_lost: impl Fn(usize) -> bool) {
        self.view.lose_rows(is_lost);
    }

    /// Doubles a row behind spool's back, to try the oracle.
    pub fn store_again(&mut self, id: usize, keeps_token: bool) {
        let mut row = *self.table.rows().find(|row| row.id == id).unwrap();
        row.token.0[0] ^= u8::from(!keeps_token);
        let insert = Insert {
            server: 0,
            token: row.token,
            has_identity: true,
            partitions: [(0, vec![row])].into(),
        };
        self.table.commit(&insert, false, self.stage.now());
    }

    pub fn is_quiet(&self) -> bool {
        let is_whole = self.fetches_stop_until.max(self.zookeeper_away_until) <= self.stage.now();
        let has_false_part = self
            .table
            .parts
            .iter()
            .any(|part| part.detached_at.is_some());
        self.running.is_empty()
            && is_whole
            && !has_false_part
            && (0..self.shape.replicas).all(|server| self.is_up(server))
    }

    pub fn finish_abandoned_inserts(&mut self) {
        let now = self.stage.now();
        while let Some(index) = self.running.iter().position(|(end, _)| *end <= now) {
            let (_, insert) = self.running.remove(index);
            self.stage.tell(format_args!(
                "clickhouse: the abandoned {} commits",
                insert.token
            ));
            self.commit(&insert);
        }
        self.table
            .lose_parts(|part| part.detached_at.is_some_and(|at| at <= now));
    }

    /// Other writers have filled the window, or a replicated table's hour is over.
    pub fn forget_tokens(&mut self) {
        if self.may_lose_tokens() {
            self.table.window.clear();
            self.view.window.clear();
        }
    }

    /// The promise assumes that a token outlasts an abandoned insert that cannot be asked after.
    fn may_lose_tokens(&self) -> bool {
        self.shape.replicas == 1 && !self.shape.has_gateway
            || self
                .abandoned_at
                .is_none_or(|at| at + 4 * LONGEST_INSERT < self.stage.now())
    }

    pub fn restart(&mut self, server: usize) {
        self.stage.upset();
        self.running.retain(|(_, insert)| insert.server != server);
        self.starts[server] = self.stage.now() + self.stage.millis(2500..8000);
    }

    /// Young parts and young tokens are lost, each without regard to the other.
    pub fn cut_power(&mut self, server: usize) {
        let lost_tokens = if self.may_lose_tokens() {
            [0, 0, 2, WINDOW]
        } else {
            [0; 4]
        };
        let (stage, now) = (&self.stage, self.stage.now());
        for target in [&mut self.table, &mut self.view] {
            target.lose_parts(|part| {
                part.server == server && part.safe_from > now && stage.one_in(2)
            });
            target
                .window
                .truncate(target.window.len().saturating_sub(stage.pick(&lost_tokens)));
        }
        self.restart(server);
    }

    fn is_up(&self, server: usize) -> bool {
        self.starts[server] <= self.stage.now()
    }

    fn commit(&mut self, insert: &Insert) {
        // As in `may_lose_tokens`. A real window is far too long for our own inserts to fill it in
        // seconds.
        let is_spared = self.shape.has_gateway || self.shape.replicas > 1;
        let spared = Vec::from_iter(
            self.running
                .iter()
                .map(|(_, running)| running.token)
                .filter(|_| is_spared),
        );
        self.table.spared.clone_from(&spared);
        self.view.spared = spared;
        self.table
            .commit(insert, self.shape.has_window, self.stage.now());
        if insert.has_identity && !self.shape.has_identity {
            self.table.forget_identities();
        }
        if self.shape.has_view && self.obstacle != Some(Obstacle::FailingView) {
            self.view
                .commit(insert, self.shape.has_window, self.stage.now());
        }
    }

    fn is_running(&self, server: usize, token: Token, class: Class) -> Result<(), Error> {
        let is_running = self
            .running
            .iter()
            .any(|(_, insert)| (insert.server, insert.token) == (server, token));
        match is_running && !self.shape.has_gateway {
            true => Err(error(
                class,
                Landed::Unknown,
                "216: that query is still running",
            )),
            false => Ok(()),
        }
    }

    fn demand_identity(&self) -> Result<(), Error> {
        match self.shape.has_identity {
            true => Ok(()),
            false => Err(error(
                Class::Operator,
                Landed::Nothing,
                "47: unknown identifier",
            )),
        }
    }

    fn insert(&mut self, insert: Insert) -> Result<(), Error> {
        if insert.partitions.values().flatten().count() > self.shape.max_rows {
            return Err(error(Class::TooLarge, Landed::Nothing, "413"));
        }
        if self.obstacle == Some(Obstacle::Impostor) {
            return Err(error(
                Class::Operator,
                Landed::Unknown,
                "a 200 without ClickHouse's headers",
            ));
        }
        if insert.has_identity && !self.shape.has_identity {
            return Err(error(
                Class::Operator,
                Landed::Nothing,
                "16: no such column",
            ));
        }
        self.is_running(insert.server, insert.token, Class::Transient)?;
        if self.zookeeper_away_until > self.stage.now() {
            return Err(error(
                Class::Transient,
                Landed::Unknown,
                "242: the table is read-only",
            ));
        }
        if self.confirmed.get(&insert.token) == Some(&self.stage.upsets()) {
            self.needless_resend = Some(insert.token);
        }
        self.inserted_rows += insert.partitions.values().flatten().count();
        let is_refused =
            |rows: &[StoredRow]| self.shape.is_strict && rows.iter().any(|row| row.is_bad);
        if let Some((&partition, _)) = insert.partitions.iter().find(|(_, rows)| is_refused(rows)) {
            self.commit(&insert.before(if self.shape.throws_late { partition } else { 0 }));
            return Err(error(
                Class::Row,
                Landed::Others,
                "41: cannot read a timestamp",
            ));
        }
        if std::mem::take(&mut self.dies_with_next_token) {
            return Err(self.die_inserting(&insert, 0));
        }
        if std::mem::take(&mut self.stalls_next_insert) {
            return Err(self.stall(insert));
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
            true => Err(error(
                Class::Operator,
                Landed::Unknown,
                "while pushing to view",
            )),
            false => Ok(()),
        }
    }

    fn mishap(&mut self, insert: Insert) -> Error {
        let partition = self.stage.roll(..PARTITIONS as u64) as usize;
        match self.stage.roll(..6) {
            0 => error(Class::Transient, Landed::Nothing, "252: too many parts"),
            1 => error(
                Class::Transient,
                Landed::Unknown,
                "242: the table is read-only",
            ),
            2 => {
                self.commit(&insert.before(partition));
                error(
                    Class::Strained,
                    Landed::Unknown,
                    "241: a memory limit, or a 200 with an exception",
                )
            }
            3 | 4 if self.may_die_inserting => self.die_inserting(&insert, partition),
            5 if self.may_lose_zookeeper => self.lose_zookeeper_at_commit(&insert),
            _ => self.stall(insert),
        }
    }

    /// It records the token before it commits the part.
    fn die_inserting(&mut self, insert: &Insert, partition: usize) -> Error {
        self.commit(&insert.before(partition));
        self.table.commit_token_alone(insert, partition);
        self.restart(insert.server);
        error(Class::Strained, Landed::Unknown, "killed while inserting")
    }

    fn stall(&mut self, insert: Insert) -> Error {
        self.abandoned_at = Some(self.stage.now());
        let end = self.stage.now() + self.stage.millis(..LONGEST_INSERT.as_millis() as u64);
        self.running.push((end, insert));
        error(Class::Strained, Landed::Unknown, "stalled")
    }
}
