//! One client's calls to the model, any of which may be lost on the way.

use std::sync::{Arc, Mutex};

use super::target::Insert;
use super::{ClickHouse, Obstacle, error};
use crate::clickhouse::{
    Block, Class, Error, Landed, Level, Pulse, Row, Server, Sought, Statement, Table, Token,
};
use crate::simulation::message::Payload;
use crate::simulation::stage::Passage;

/// Where a client runs.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Place {
    Box,
    /// It has a link when the box has none.
    Office,
}

struct Client {
    clickhouse: Arc<Mutex<ClickHouse>>,
    server: usize,
    place: Place,
}

pub fn servers(clickhouse: &Arc<Mutex<ClickHouse>>, place: Place) -> Vec<Box<dyn Server + Send>> {
    let client = |server| Box::new(Client { clickhouse: clickhouse.clone(), server, place }) as _;
    (0..clickhouse.lock().unwrap().shape.replicas).map(client).collect()
}

impl Client {
    fn call<T>(&self, cut: Class, act: impl FnOnce(&mut ClickHouse) -> Result<T, Error>) -> Result<T, Error> {
        let mut clickhouse = self.clickhouse.lock().unwrap();
        let lost = error(cut, Landed::Unknown, "the connection is lost");
        let has_link = self.place == Place::Office || !clickhouse.is_box_cut_off;
        match clickhouse.stage.passage() {
            _ if !clickhouse.is_up(self.server) || !has_link => {
                Err(error(Class::Transient, Landed::Nothing, "refused"))
            }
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
        self.call(Class::Transient, |ClickHouse { shape, retired, .. }| {
            let fingerprint =
                (retired.len() as u64) << 2 | u64::from(shape.has_identity) << 1 | u64::from(shape.is_strict);
            let statement = shape.statement(format!("table {}", retired.len()));
            Ok(Table { statement, fingerprint, findings: Vec::new(), dry_run: None })
        })
    }

    fn insert(
        &self,
        statement: &Statement,
        token: Token,
        block: &Block,
        meanwhile: &mut dyn FnMut(),
    ) -> Result<(), Error> {
        let mut upsets = 0;
        let answer = self.call(Class::Strained, |clickhouse| {
            // spool says so as soon as it finds that it cannot see its rows.
            let highest = if clickhouse.hides_rows { Level::Deduplicated } else { Level::ExactlyOnce };
            let insert = Insert::of(self.server, token, statement.level.min(highest), block);
            upsets = clickhouse.stage.upsets();
            let mut ids: Vec<_> = insert.partitions.values().flatten().map(|row| row.id).collect();
            ids.sort_unstable();
            let answer = clickhouse.insert(insert);
            let words = answer.as_ref().map_or_else(|error| &error.message[..], |()| "200");
            clickhouse.stage.tell(format_args!("clickhouse {}: {token} {ids:?}: {words}", self.server));
            answer
        });
        if answer.is_ok() {
            self.clickhouse.lock().unwrap().confirmed.insert(token, upsets);
        }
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
            if !clickhouse.shape.has_identity {
                return Err(error(Class::Operator, Landed::Nothing, "47: unknown identifier"));
            }
            let wanted =
                Vec::from_iter(sought.iter().map(|message| (message.identity, message.payload_hash)));
            let copies = clickhouse.count(self.server, after, &wanted, |row| (row.identity, row.hash))?;
            if clickhouse.stage.is_told() {
                let sequences = sought.iter().map(|message| message.identity.sequence.0);
                let absent = Vec::from_iter(
                    sequences.zip(&copies).filter(|(_, copies)| **copies == 0).map(|(at, _)| at),
                );
                let (server, rows) = (self.server, sought.len());
                clickhouse
                    .stage
                    .tell(format_args!("clickhouse {server}: look for {rows}, lacks sequences {absent:?}"));
            }
            Ok(copies)
        })
    }

    fn count_payloads(&self, _: &Statement, wanted: &[u64], after: Option<Token>) -> Result<Vec<u32>, Error> {
        self.call(Class::Transient, |clickhouse| clickhouse.count(self.server, after, wanted, |row| row.hash))
    }

    fn first_refused(&self, _: &Table, rows: &[Row<'_>]) -> Result<Option<(usize, String)>, Error> {
        self.call(Class::Transient, |ClickHouse { shape, .. }| {
            let index =
                rows.iter().position(|row| shape.is_strict && Payload::read(row.record.payload).is_bad);
            Ok(index.map(|index| (index, "cannot read a timestamp".to_owned())))
        })
    }

    fn past_ttl(&self, _: &Table, rows: &[Row<'_>]) -> Result<Vec<bool>, Error> {
        Ok(rows.iter().map(|row| Payload::read(row.record.payload).is_stale).collect())
    }
}
