//! One client's calls to the model, any of which may be lost on the way.

use std::sync::{Arc, Mutex};

use spool_wal::Identity;

use super::target::Insert;
use super::{ClickHouse, Obstacle, Shape, error};
use crate::clickhouse::{
    Among, Block, Class, Error, Landed, Level, Pulse, Row, Server, Session, Sought, Statement,
    Table, Tally, Token,
};
use crate::simulation::message::Payload;
use crate::simulation::stage::Passage;

const HOSTS: [&str; 2] = ["http://first/", "http://second/"];

/// Where a client runs.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Place {
    Box,
    /// It has a link when the box has none.
    Office,
}

struct Client {
    clickhouse: Arc<Mutex<ClickHouse>>,
    /// `None` for a balancer.
    server: Option<usize>,
    place: Place,
}

pub fn servers(clickhouse: &Arc<Mutex<ClickHouse>>, place: Place) -> Vec<Box<dyn Server + Send>> {
    let client = |server| {
        Box::new(Client {
            clickhouse: clickhouse.clone(),
            server,
            place,
        }) as _
    };
    match clickhouse.lock().unwrap().shape {
        Shape {
            has_balancer: true, ..
        } => vec![client(None)],
        Shape { replicas, .. } => (0..replicas).map(Some).map(client).collect(),
    }
}

impl Client {
    /// `act` is told which server the call has reached.
    fn call<T>(
        &self,
        cut: Class,
        act: impl FnOnce(&mut ClickHouse, usize) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let mut clickhouse = self.clickhouse.lock().unwrap();
        let server = self.server.unwrap_or_else(|| clickhouse.route());
        let lost = error(cut, Landed::Unknown, "the connection is lost");
        let has_link = self.place == Place::Office || !clickhouse.is_box_cut_off;
        match clickhouse.stage.passage() {
            _ if !clickhouse.is_up(server) || !has_link => {
                Err(error(Class::Transient, Landed::Nothing, "refused"))
            }
            Passage::RequestLost => Err(lost),
            _ if clickhouse.obstacle == Some(Obstacle::Refusal) => Err(error(
                Class::Operator,
                Landed::Nothing,
                "516: the login is refused",
            )),
            Passage::ReplyLost => act(&mut clickhouse, server)
                .map_err(|_| lost.clone())
                .and(Err(lost)),
            Passage::Whole => act(&mut clickhouse, server),
        }
    }
}

impl Server for Client {
    fn url(&self) -> &str {
        self.server
            .map_or("http://balancer/", |server| HOSTS[server])
    }

    fn ping(&self) -> Result<(), Error> {
        self.call(Class::Transient, |_, _| Ok(()))
    }

    fn pulse(&self) -> Result<Pulse, Error> {
        self.call(Class::Transient, |clickhouse, server| {
            let start = clickhouse.starts[server];
            Ok(Pulse {
                uptime_seconds: (clickhouse.stage.now() - start).as_secs(),
                started_at: start.as_secs() as i64,
                host: HOSTS[server].to_owned(),
                fingerprint: clickhouse.alterations << 1 | u64::from(clickhouse.shape.is_strict),
            })
        })
    }

    fn describe(&self) -> Result<Table, Error> {
        self.call(
            Class::Transient,
            |ClickHouse {
                 shape,
                 retired,
                 alterations,
                 decode,
                 ..
             },
             _| {
                Ok(Table {
                    statement: shape.statement(format!("table {}", retired.len()), decode),
                    fingerprint: *alterations,
                    can_ask: shape.replicas == 1 && !shape.has_gateway,
                    has_ttl: shape.has_ttl,
                    findings: Vec::new(),
                    dry_run: None,
                })
            },
        )
    }

    fn insert(
        &self,
        statement: &Statement,
        token: Token,
        block: &Block,
        meanwhile: &mut dyn FnMut(),
    ) -> Result<(), Error> {
        let mut upsets = 0;
        let answer = self.call(Class::Strained, |clickhouse, server| {
            // spool says so as soon as it finds that it cannot see its rows.
            let highest = if clickhouse.hides_rows {
                Level::Deduplicated
            } else {
                Level::ExactlyOnce
            };
            let insert = Insert::of(
                server,
                token,
                statement.level.min(highest),
                block,
                clickhouse.readings(),
            );
            upsets = clickhouse.stage.upsets();
            let mut ids: Vec<_> = insert
                .partitions
                .values()
                .flatten()
                .map(|row| row.id)
                .collect();
            ids.sort_unstable();
            let answer = clickhouse.insert(insert);
            let words = answer
                .as_ref()
                .map_or_else(|error| &error.message[..], |()| "200");
            clickhouse.stage.tell(format_args!(
                "clickhouse {server}: {token} {ids:?}: {words}"
            ));
            answer
        });
        if answer.is_ok() {
            self.clickhouse
                .lock()
                .unwrap()
                .confirmed
                .insert(token, upsets);
        }
        meanwhile();
        answer
    }

    fn ensure_ended(&self, token: Token) -> Result<(), Error> {
        self.call(Class::Transient, |clickhouse, server| {
            clickhouse.is_running(server, token, Class::Unsure)
        })
    }

    fn catch_up(&self, _: &Statement) -> Result<Session, Error> {
        self.call(Class::Transient, |clickhouse, server| {
            clickhouse.catch_up(server)
        })
    }

    fn tally(&self, _: &Statement, expected: &[(&str, Tally)]) -> Result<Vec<Tally>, Error> {
        self.call(Class::Transient, |clickhouse, server| {
            clickhouse.demand_identity()?;
            let within = |(_, Tally { low, high, .. }): &(&str, Tally)| {
                let rows = clickhouse.visible(server).filter(|row| {
                    (low.sequence..=high.sequence).contains(&row.identity.sequence)
                        && (low.timestamp_ns..=high.timestamp_ns)
                            .contains(&row.identity.timestamp_ns)
                });
                rows.map(|row| Tally::of_row(row.identity, row.item))
                    .fold(Tally::default(), Tally::and)
            };
            Ok(expected.iter().map(within).collect())
        })
    }

    fn count_identities(
        &self,
        _: &Statement,
        sought: &[Sought],
        session: Option<Session>,
    ) -> Result<Vec<u32>, Error> {
        self.call(Class::Transient, |clickhouse, server| {
            clickhouse.demand_identity()?;
            let server = clickhouse.server_of(session, server)?;
            let wanted = Vec::from_iter(
                sought
                    .iter()
                    .map(|message| (message.identity, message.item, message.payload_hash)),
            );
            let copies = clickhouse.count(server, &wanted, |row| {
                Some((row.identity, row.item, row.hash))
            });
            if clickhouse.stage.is_told() {
                let sequences = sought.iter().map(|message| message.identity.sequence.0);
                let absent = Vec::from_iter(
                    sequences
                        .zip(&copies)
                        .filter(|(_, copies)| **copies == 0)
                        .map(|(at, _)| at),
                );
                let rows = sought.len();
                clickhouse.stage.tell(format_args!(
                    "clickhouse {server}: look for {rows}, lacks sequences {absent:?}"
                ));
            }
            Ok(copies)
        })
    }

    fn count_payloads(
        &self,
        _: &Statement,
        wanted: &[u64],
        among: Among,
        session: Option<Session>,
    ) -> Result<Vec<u32>, Error> {
        self.call(Class::Transient, |clickhouse, server| {
            if among == Among::RowsWithoutIdentity {
                clickhouse.demand_identity()?;
            }
            let counts = |identity| among == Among::AllRows || identity == Identity::default();
            let server = clickhouse.server_of(session, server)?;
            Ok(clickhouse.count(server, wanted, |row| {
                counts(row.identity).then_some(row.hash)
            }))
        })
    }

    fn has_rows_without_identity(
        &self,
        _: &Statement,
        session: Option<Session>,
    ) -> Result<bool, Error> {
        self.call(Class::Transient, |clickhouse, server| {
            clickhouse.demand_identity()?;
            let server = clickhouse.server_of(session, server)?;
            Ok(clickhouse
                .visible(server)
                .any(|row| row.identity == Identity::default()))
        })
    }

    fn may_hide_rows(&self, _: &Statement, session: Option<Session>) -> Result<bool, Error> {
        self.call(Class::Transient, |clickhouse, server| {
            clickhouse
                .server_of(session, server)
                .map(|_| clickhouse.hides_rows)
        })
    }

    fn first_refused(&self, _: &Table, rows: &[Row<'_>]) -> Result<Option<(usize, String)>, Error> {
        self.call(Class::Transient, |ClickHouse { shape, .. }, _| {
            let index = rows
                .iter()
                .position(|row| shape.is_strict && Payload::read(row.record.payload).is_bad);
            Ok(index.map(|index| (index, "cannot read a timestamp".to_owned())))
        })
    }

    fn past_ttl(&self, _: &Table, rows: &[Row<'_>]) -> Result<Vec<bool>, Error> {
        Ok(rows
            .iter()
            .map(|row| Payload::read(row.record.payload).is_stale)
            .collect())
    }
}
