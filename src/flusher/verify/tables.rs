//! The table on each configured server, asked as one.

use std::time::Duration;

use crate::clickhouse::{Among, Class, Error, Server, Session, Sought, Statement, Table};
use crate::flusher::state::ServerRun;

/// A long walk should outlast a dropped connection.
const RETRY_WAITS: [Duration; 2] = [Duration::from_millis(250), Duration::from_secs(2)];

pub struct Tables {
    /// One for each set of servers that share their rows. Never empty.
    homes: Vec<(Box<dyn Server>, Table)>,
    away: Vec<Error>,
    /// The one server that has the table, from before any row was looked for.
    pub(super) server_run: Option<ServerRun>,
}

impl Tables {
    /// Fails if a server is away that may hold rows which no other has.
    pub fn read(servers: Vec<Box<dyn Server>>) -> anyhow::Result<Self> {
        let (mut homes, mut away) = (Vec::<(_, Table)>::new(), Vec::new());
        for server in servers {
            let table = patiently(|| server.describe());
            if let Some(table) = table
                .as_ref()
                .ok()
                .filter(|table| table.statement.replicated)
            {
                // Rows that are then found are on every replica. If this fails, so may a look,
                // which says why.
                let _ = server.catch_up(&table.statement);
            }
            match table {
                Ok(table)
                    if homes
                        .iter()
                        .any(|(_, known)| known.statement.home == table.statement.home) => {}
                Ok(table) => homes.push((server, table)),
                Err(error) => away.push(error),
            }
        }
        let is_shared = matches!(&homes[..], [(_, table)] if table.statement.replicated);
        if !is_shared && !away.is_empty() {
            return Err(away.swap_remove(0).into());
        }
        anyhow::ensure!(
            !homes.is_empty(),
            "there is no server to ask: set clickhouse.url"
        );
        let server_run = match &homes[..] {
            [(server, _)] if !is_shared => Some(patiently(|| server.pulse())?),
            _ => None,
        };
        let server_run = server_run.map(|pulse| ServerRun {
            host: pulse.host,
            started_at: pulse.started_at,
        });
        Ok(Self {
            homes,
            away,
            server_run,
        })
    }

    pub fn name(&self) -> String {
        let statement = &self.first().1.statement;
        format!("{}.{}", statement.database, statement.table)
    }

    pub(super) fn first(&self) -> (&dyn Server, &Table) {
        (&*self.homes[0].0, &self.homes[0].1)
    }

    pub(super) fn by_identity(&self) -> bool {
        self.homes
            .iter()
            .all(|(_, table)| table.statement.by_identity)
    }

    pub(super) fn by_payload(&self) -> bool {
        self.homes
            .iter()
            .all(|(_, table)| table.statement.payload_column.is_some())
    }

    pub(super) fn feeds_views(&self) -> bool {
        self.homes
            .iter()
            .any(|(_, table)| table.statement.feeds_views)
    }

    pub(super) fn count_identities(&self, sought: &[Sought]) -> Result<Vec<u32>, Error> {
        self.sum(sought, &|server, statement, rows| {
            server.count_identities(statement, rows, session(server, statement)?)
        })
    }

    pub(super) fn count_payloads(&self, hashes: &[u64]) -> Result<Vec<u32>, Error> {
        self.sum(hashes, &|server, statement, hashes| {
            server.count_payloads(
                statement,
                hashes,
                Among::AllRows,
                session(server, statement)?,
            )
        })
    }

    pub(super) fn notes(&self) -> Vec<String> {
        let mut notes: Vec<_> = self
            .away
            .iter()
            .map(|error| format!("a replica was not asked: {error}"))
            .collect();
        if self.homes.len() > 1 {
            notes.push(format!(
                "{} servers have separate tables, which were added up",
                self.homes.len()
            ));
        }
        if self.feeds_views() {
            notes.push(
                "the targets of views were not checked, and a repair passes through the views"
                    .into(),
            );
        }
        notes
    }

    fn sum<T>(&self, rows: &[T], count: Count<'_, T>) -> Result<Vec<u32>, Error> {
        let mut sums = vec![0_u32; rows.len()];
        for (server, table) in self.homes.iter().filter(|_| !rows.is_empty()) {
            let counts = in_pieces(rows, &|rows| count(&**server, &table.statement, rows))?;
            sums.iter_mut()
                .zip(counts)
                .for_each(|(sum, count)| *sum = sum.saturating_add(count));
        }
        Ok(sums)
    }
}

fn session(server: &dyn Server, statement: &Statement) -> Result<Option<Session>, Error> {
    statement
        .replicated
        .then(|| server.catch_up(statement))
        .transpose()
}

type Count<'a, T> = &'a dyn Fn(&dyn Server, &Statement, &[T]) -> Result<Vec<u32>, Error>;

/// Has `ask` give one answer for each of `rows`, in smaller requests if one is too large for a
/// proxy.
pub fn in_pieces<T, Answer>(
    rows: &[T],
    ask: &impl Fn(&[T]) -> Result<Vec<Answer>, Error>,
) -> Result<Vec<Answer>, Error> {
    match patiently(|| ask(rows)) {
        Err(error) if error.class == Class::TooLarge && rows.len() > 1 => {
            let (left, right) = rows.split_at(rows.len() / 2);
            let mut answers = in_pieces(left, ask)?;
            answers.extend(in_pieces(right, ask)?);
            Ok(answers)
        }
        answers => answers,
    }
}

pub fn patiently<T>(ask: impl Fn() -> Result<T, Error>) -> Result<T, Error> {
    for wait in RETRY_WAITS {
        match ask() {
            Err(error)
                if matches!(
                    error.class,
                    Class::Transient | Class::Unsure | Class::Strained
                ) =>
            {
                std::thread::sleep(wait)
            }
            answer => return answer,
        }
    }
    ask()
}
