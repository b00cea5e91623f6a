//! The table, and how a message is recognised in it.

use anyhow::{bail, ensure};

use crate::clickhouse::{
    Among, Class, Client, Error, Key, Row, Server, Session, Sought, Statement, Table,
};
use crate::flusher::look::{WINDOW_BYTES, WINDOW_ROWS};
use crate::flusher::verify::{in_pieces, patiently};

pub struct Target {
    pub(super) client: Client,
    pub(super) table: Table,
    /// For the rows that have no identity. `None` if there are none.
    pub(super) fallback: Option<Fallback>,
    /// How many those were before the spool's files were read.
    pub(super) anonymous_rows: u64,
    /// The operator vouches that the table holds no message in a form that we cannot recognise.
    pub(super) is_forced: bool,
}

pub enum Fallback {
    /// Nobody has said that the rows hold the payloads unchanged.
    Payload,
    /// The operator has named the payload's column as the key.
    NamedPayload,
    Key(Key),
}

impl Target {
    /// Fails if nothing can tell which messages the table lacks. Call it before the spool's files
    /// are read.
    pub fn open(
        clients: Vec<Client>,
        spool_id: u64,
        key: &[String],
        is_forced: bool,
    ) -> anyhow::Result<Self> {
        let (client, mut table) = one_table(clients)?;
        table.statement.spool_id = spool_id;
        let mut target = Self {
            client,
            table,
            fallback: None,
            anonymous_rows: 0,
            is_forced,
        };
        let (name, statement) = (target.name(), target.statement());
        ensure!(
            !statement.is_distributed(),
            "{name} is a Distributed table, in which a shard that is away makes rows look missing. \
             Set clickhouse.sink_table to the table of the shards, if there is only one shard."
        );
        ensure!(
            target
                .table
                .dry_run
                .as_ref()
                .is_some_and(|dry_run| dry_run.keeps_rows),
            "the engine of {name} does not keep rows as they are inserted, so nothing can tell which are missing. \
             Replay into a MergeTree table."
        );
        let key = (!key.is_empty()).then(|| target.named(key)).transpose()?;
        let is_filtered = patiently(|| target.client.may_hide_rows(statement, target.session()?))?;
        ensure!(
            !is_filtered || is_forced,
            "a row policy on {name} applies to spool's user, and may hide rows that are there. \
             Exempt the user, or give --force if it hides none of this stream's."
        );

        target.count_rows()?;
        let statement = target.statement();
        target.fallback = match key {
            _ if statement.by_identity && target.anonymous_rows == 0 => None,
            Some(key) => Some(key),
            None if statement.payload_column.is_some() => Some(Fallback::Payload),
            None if statement.by_identity && is_forced => None,
            None if statement.by_identity => bail!(
                "{} rows of {name} have neither nats_sequence nor a payload, so they may be any message. \
                 Give --key with the columns that tell messages apart, or --force if none is in the stream.",
                target.anonymous_rows
            ),
            None => bail!(
                "{name} has neither nats_sequence and nats_timestamp nor a payload column that spool may read, so \
                 nothing can tell which messages it lacks. Give --key with the columns that tell messages apart."
            ),
        };
        Ok(target)
    }

    pub fn name(&self) -> String {
        format!("{}.{}", self.statement().database, self.statement().table)
    }

    pub fn compared_by(&self) -> &'static str {
        match (&self.fallback, self.statement().by_identity) {
            (None, _) => "identity",
            (Some(Fallback::Key(_)), false) => "key",
            (Some(Fallback::Key(_)), true) => "identity and key",
            (Some(_), false) => "payload",
            (Some(_), true) => "identity and payload",
        }
    }

    pub(super) fn expires_by_insert_time(&self) -> bool {
        self.table
            .dry_run
            .as_ref()
            .is_some_and(|dry_run| dry_run.expires_by_insert_time)
    }

    pub(super) fn statement(&self) -> &Statement {
        &self.table.statement
    }

    fn named(&self, columns: &[String]) -> anyhow::Result<Fallback> {
        if self.statement().payload_column.as_slice() == columns {
            return Ok(Fallback::NamedPayload);
        }
        Ok(Fallback::Key(
            Key::new(&self.table, columns).map_err(anyhow::Error::msg)?,
        ))
    }

    /// That a row is absent counts only on a replica that has caught up.
    fn session(&self) -> Result<Option<Session>, Error> {
        self.statement()
            .replicated
            .then(|| self.client.catch_up(self.statement()))
            .transpose()
    }

    fn among(&self) -> Among {
        if self.statement().by_identity {
            Among::RowsWithoutIdentity
        } else {
            Among::AllRows
        }
    }

    fn count_rows(&mut self) -> Result<(), Error> {
        self.anonymous_rows = patiently(|| {
            self.client
                .count_rows(self.statement(), (self.among(), self.session()?))
        })?;
        Ok(())
    }

    pub(super) fn count_identities(&self, sought: &[Sought]) -> Result<Vec<u32>, Error> {
        in_pieces(sought, &|sought| {
            self.client
                .count_identities(self.statement(), sought, self.session()?)
        })
    }

    /// Among the rows that have no identity.
    pub(super) fn count_hashes(&self, hashes: &[u64]) -> Result<Vec<u32>, Error> {
        in_pieces(hashes, &|hashes| match &self.fallback {
            Some(Fallback::Key(key)) => self.client.count_keys(
                self.statement(),
                key,
                hashes,
                (self.among(), self.session()?),
            ),
            _ => {
                self.client
                    .count_payloads(self.statement(), hashes, self.among(), self.session()?)
            }
        })
    }

    /// The key of each row of each of `messages`. One that the table would refuse has none.
    pub(super) fn keys_of(&self, key: &Key, messages: &[Row<'_>]) -> Result<Vec<Vec<u64>>, Error> {
        let ask = |messages: &[Row<'_>]| {
            in_pieces(messages, &|some| {
                self.client.keys_of(&self.table, key, some)
            })
        };
        match ask(messages) {
            Err(error) if error.class == Class::Row => {
                let refused = Vec::from_iter(
                    self.refused_among(messages)?
                        .into_iter()
                        .map(|(index, _)| index),
                );
                let is_taken = |index: &usize| refused.binary_search(index).is_err();
                let taken = Vec::from_iter(
                    (0..messages.len())
                        .filter(is_taken)
                        .map(|index| messages[index]),
                );
                let mut keys = ask(&taken)?.into_iter();
                let of_message = |index| {
                    is_taken(&index)
                        .then(|| keys.next())
                        .flatten()
                        .unwrap_or_default()
                };
                Ok((0..messages.len()).map(of_message).collect())
            }
            keys => keys,
        }
    }

    /// The places of those of `messages` that the table would refuse, in order, each with the
    /// reason.
    pub(super) fn refused_among(
        &self,
        messages: &[Row<'_>],
    ) -> Result<Vec<(usize, String)>, Error> {
        let (mut refused, mut start) = (Vec::new(), 0);
        while start < messages.len() {
            let rest = &messages[start..];
            let mut bytes = 0;
            let fitting = rest.iter().take(WINDOW_ROWS).take_while(|message| {
                bytes += message.record.payload.len();
                bytes <= WINDOW_BYTES
            });
            let window = &rest[..fitting.count().max(1)];
            start += match patiently(|| self.client.first_refused(&self.table, window))? {
                Some((index, reason)) => {
                    refused.push((start + index, reason));
                    index + 1
                }
                None => window.len(),
            };
        }
        Ok(refused)
    }
}

/// Fails unless every server that may hold rows shares them with the one that is returned.
fn one_table(clients: Vec<Client>) -> anyhow::Result<(Client, Table)> {
    let (mut found, mut away) = (Vec::new(), None);
    for client in clients {
        match patiently(|| client.describe()) {
            Ok(table) => found.push((client, table)),
            Err(error) => away = Some(error),
        }
    }
    let is_replicated = found
        .first()
        .is_some_and(|(_, table)| table.statement.replicated);
    if let Some(error) = away.filter(|_| !is_replicated) {
        return Err(error.into());
    }
    ensure!(
        found
            .windows(2)
            .all(|pair| pair[0].1.statement.home == pair[1].1.statement.home),
        "the servers in clickhouse.url have separate tables, so a row that one lacks may be in another. \
         List only replicas of one table."
    );
    Ok(found.swap_remove(0))
}
