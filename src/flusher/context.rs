//! What the flusher works with, apart from its files. It outlives a failure of the disk.

use std::sync::Arc;
use std::time::{Duration, Instant};

use spool_wal::{Disk, Offset};

use super::extent::Rules;
use super::link::Link;
use super::load::Loader;
use super::pace::Pace;
use super::settings::{Parts, Settings, SpoolId};
use super::trouble::Trouble;
use crate::clickhouse::{Statement, Table, Token};
use crate::clock::Clock;
use crate::event::{Condition, Event, Observer, Side};
use crate::handoff::Handoff;

const STREAM_RETRY: Duration = Duration::from_secs(2);

pub struct Context {
    pub settings: Settings,
    pub rules: Rules,
    pub disk: Arc<dyn Disk>,
    pub handoff: Arc<Handoff>,
    pub observer: Arc<dyn Observer>,
    pub clock: Clock,
    pub random: fastrand::Rng,
    pub link: Link,
    pub loader: Loader,
    pub pace: Pace,
    /// From this time on, the next batch is looked up right after its insert, to test that spool's
    /// user can see its own rows. A row policy could hide them.
    pub next_visibility_test: Option<Instant>,
    /// Whether the last such batch could not be seen.
    pub has_failed_visibility_test: bool,
    /// This process has sent no row beyond this offset. It is kept here so that it survives a
    /// checkpoint that fails while the process runs.
    pub planned_until: Offset,
    next_stream_try: Instant,
    read_spool_id: SpoolId,
    spool_id: Option<u64>,
}

impl Context {
    pub fn new(settings: Settings, parts: Parts) -> Self {
        let Parts {
            disk,
            handoff,
            servers,
            connector,
            spool_id,
            observer,
            clock,
            random,
        } = parts;
        let dead_reader = spool_wal::Reader::new(disk.clone(), &super::dead::dir(&settings.dir));
        Self {
            rules: Rules::new(&settings.rules, &settings.decode),
            loader: Loader::new(handoff.log.reader(), dead_reader, connector),
            link: Link::new(servers, &clock),
            pace: Pace::new(settings.batch, settings.catch_up),
            next_visibility_test: Some(clock.now()),
            has_failed_visibility_test: false,
            planned_until: Offset(0),
            next_stream_try: clock.now(),
            read_spool_id: spool_id,
            spool_id: None,
            settings,
            disk,
            handoff,
            observer,
            clock,
            random,
        }
    }

    pub fn report(&self, condition: &Condition) {
        self.observer
            .observe(Event::Condition(Side::Flusher, condition));
    }

    pub fn remark(&self, sentence: &str) {
        self.observer.observe(Event::Remark(sentence));
    }

    pub fn new_token(&mut self) -> Token {
        Token(self.random.u128(..).to_be_bytes())
    }

    /// The table as it was last read. Each step makes sure of that before it does anything else.
    pub fn table(&self) -> Result<&Table, Trouble> {
        self.link
            .table()
            .ok_or_else(|| std::io::Error::other("the table has not been read").into())
    }

    /// How rows are sent to that table. The log must hold a row, or intake may not have chosen its
    /// id yet.
    pub fn statement(&mut self) -> Result<Statement, Trouble> {
        let mut statement = self.table()?.statement.clone();
        if statement.names_spool() {
            statement.spool_id = match self.spool_id {
                Some(id) => id,
                None => *self.spool_id.insert((self.read_spool_id)()?),
            };
        }
        Ok(statement)
    }

    pub fn may_try_stream(&self) -> bool {
        self.loader.has_stream() && self.next_stream_try <= self.clock.now()
    }

    /// While the stream is away, what needs it waits and all else goes on.
    pub fn unless_stream_is_away<T>(
        &mut self,
        result: Result<T, Trouble>,
    ) -> Result<Option<T>, Trouble> {
        match result {
            Err(Trouble::Nats(_)) => {
                self.next_stream_try = self.clock.now() + STREAM_RETRY;
                Ok(None)
            }
            result => result.map(Some),
        }
    }
}
