//! Finding the messages that the table lacks: by identity, and then by key or payload among the
//! rows that have none.

use anyhow::ensure;

use super::claims::{Claim, Claims, Kind, Verdict};
use super::note::Note;
use super::scope::Scope;
use super::target::{Fallback, Target};
use super::{Replay, Report, read};
use crate::clickhouse::payload_hash;
use crate::flusher::batch::Batch;
use crate::flusher::keys::Keys;
use crate::flusher::look::{Absent, Presence};
use crate::flusher::selection::Selection;

const IN_PART: &str = "some messages are in the table in part, perhaps under another `decode` or `drop`. Fix their rows by hand";
const AMONG_DEAD: &str =
    "some messages may be dead letters that cannot be read, or are no longer listed one by one";
const NOT_UNIQUE: &str = "some messages share their key or payload with others, and the table has it more or less often \
                          than the stream. Nothing tells which are missing: give --key with columns that do";

pub struct Comparison<'a> {
    pub replay: &'a Replay<'a>,
    pub scope: &'a Scope<'a>,
    pub target: &'a Target,
    pub note: &'a Note,
    /// What earlier passes of this run have dealt with.
    pub refused: &'a Keys,
    pub sent: &'a Keys,
}

impl Comparison<'_> {
    /// The report does not count the missing messages yet, since some may be past the table's TTL.
    pub fn run(&self) -> anyhow::Result<(Report, Absent)> {
        let Self {
            replay,
            scope,
            target,
            ..
        } = self;
        let mut report = Report {
            daemon_from_sequence: scope.horizon,
            ..Report::default()
        };
        let (mut missing, held) = (Absent::default(), replay.held());
        let selected = held.start.max(replay.first_selected.0)
            ..held
                .end
                .min(replay.selection.sequences.end.0)
                .min(scope.horizon);
        self.note_what_is_gone(&mut report);
        if selected.is_empty() {
            return Ok((report, missing));
        }
        // A row with a selected message's key may be that of any other message.
        let mut claims = target
            .fallback
            .as_ref()
            .map(|_| Claims::new())
            .transpose()?;
        let sequences = if claims.is_some() { held } else { selected };
        read::each_batch(replay, &Keys::of(sequences.clone()), |batch| {
            replay.progress.show(
                "reading",
                batch.range.end - sequences.start,
                sequences.end - sequences.start,
            );
            let owed = self.owed(batch, &mut report)?;
            let (absent, unseen) = self.look(batch, &owed, &mut report)?;
            match &mut claims {
                Some(claims) => self.claim(batch, (&absent.keys, &unseen), claims, &mut report)?,
                None => missing.keys.add_all(&absent.keys.shared_with(&unseen)),
            }
            missing.keys.add_all(&absent.keys.without(&unseen));
            missing.present_items.extend(absent.present_items);
            Ok(())
        })?;
        if let Some(claims) = claims {
            self.judge(claims, &mut missing, &mut report)?;
        }
        Ok((report, missing))
    }

    /// "0 missing" must not be taken for a range that the stream no longer has.
    fn note_what_is_gone(&self, report: &mut Report) {
        let (selection, first) = (&self.replay.selection, self.replay.stream.state.first());
        let is_named = selection.sequences.start > Selection::ALL.sequences.start;
        let gone = selection.sequences.start.0..selection.sequences.end.min(first.sequence).0;
        if is_named && !gone.is_empty() {
            report.unchecked_rows += gone.end - gone.start;
            report.note(&format!(
                "the stream no longer has sequences {} to {}",
                gone.start,
                gone.end - 1
            ));
        }
        let since = selection.times.start;
        if since > Selection::ALL.times.start
            && since < i128::from(first.timestamp_ns)
            && first.sequence.0 > 1
        {
            report.note("the range begins before the oldest message that the stream still has");
        }
    }

    /// Those of the batch's messages that are ours to send if the table lacks them. It counts the
    /// others.
    fn owed(&self, batch: &Batch, report: &mut Report) -> anyhow::Result<Keys> {
        let selection = &self.replay.selection;
        let selected = batch.collect(&batch.loaded, false, |key, row| {
            selection.contains(row.record.identity).then_some(key)
        })?;
        let mut owed = Keys::from_iter(selected.into_iter().flatten())
            .within(0..self.scope.horizon)
            .without(self.sent);
        let mut leave_out = |keys: &Keys, count: &mut u64| {
            let rest = owed.without(keys);
            *count += owed.count() - rest.count();
            owed = rest;
        };
        leave_out(&self.scope.owed, &mut report.daemon_rows);
        leave_out(&self.scope.unsettled, &mut report.daemon_rows);
        leave_out(&batch.filtered, &mut report.filtered_rows);
        leave_out(
            &self.scope.filtered_earlier(batch, &self.replay.rules())?,
            &mut report.filtered_rows,
        );
        leave_out(self.refused, &mut report.refused_rows);
        // Before the table is asked: a letter that has been retried since is then either here or
        // there.
        let dead = self.scope.dead_among(batch, &batch.wanted())?;
        leave_out(&dead.surely, &mut report.dead_rows);
        leave_out(&dead.perhaps, &mut report.unchecked_rows);
        if !dead.perhaps.is_empty() {
            report.note(AMONG_DEAD);
        }
        Ok(owed)
    }

    /// Looks by identity. Returns those of `owed` that are absent so far, and all messages of which
    /// no row is seen.
    fn look(
        &self,
        batch: &Batch,
        owed: &Keys,
        report: &mut Report,
    ) -> anyhow::Result<(Absent, Keys)> {
        let statement = self.target.statement();
        if !statement.by_identity {
            return Ok((
                Absent {
                    keys: owed.clone(),
                    ..Absent::default()
                },
                batch.wanted(),
            ));
        }
        let sought = if self.target.fallback.is_some() {
            batch.wanted()
        } else {
            owed.clone()
        };
        let count = |sought: &_| self.target.count_identities(sought);
        let Absent {
            keys,
            mut present_items,
        } = Presence::of(batch, &sought, statement.compares_payloads(), count)?.into();
        report.stored_rows += owed.without(&keys).count();
        let unseen = keys.without(&present_items.keys().copied().collect());

        // Under other rules an item was another row, so the rows that seem to be lacking may not
        // be.
        let today = self.replay.rules();
        let has_same_items =
            |key: u64| self.scope.was_numbered_as(key, &today) || self.note.has_tried(key, &today);
        present_items.retain(|key, _| owed.contains(*key));
        let unsure: Keys = present_items
            .extract_if(.., |key, _| !has_same_items(*key))
            .map(|(key, _)| key)
            .collect();
        if !unsure.is_empty() {
            report.unchecked_rows += unsure.count();
            report.note(IN_PART);
        }
        Ok((
            Absent {
                keys: keys.shared_with(owed).without(&unsure),
                present_items,
            },
            unseen,
        ))
    }

    /// Notes the rows of the `unseen` messages, any of which may be in the table with no identity.
    fn claim(
        &self,
        batch: &Batch,
        (owed, unseen): (&Keys, &Keys),
        claims: &mut Claims,
        report: &mut Report,
    ) -> anyhow::Result<()> {
        let mut unseen = unseen.clone();
        if self.target.statement().by_identity {
            // The daemon sends them with their identity.
            unseen = unseen.without(&self.scope.owed);
        }
        let window = batch.window(&unseen, usize::MAX, usize::MAX)?;
        let messages = window.rows();
        let hashes = match &self.target.fallback {
            Some(Fallback::Key(key)) => self.target.keys_of(key, &messages)?,
            _ => messages
                .iter()
                .map(|message| {
                    vec![payload_hash(message.record.payload); message.sought_items().len()]
                })
                .collect(),
        };
        for ((sequence, message), hashes) in window.keys.iter().copied().zip(&messages).zip(hashes)
        {
            let kind = match owed.contains(sequence) {
                true => Kind::Owed,
                false if self.scope.owed.contains(sequence) => Kind::Coming,
                false => Kind::Excused,
            };
            if hashes.len() != message.sought_items().len() {
                report.refused_rows += u64::from(kind == Kind::Owed);
                continue;
            }
            let content = xxhash_rust::xxh64::xxh64(
                message.record.payload,
                payload_hash(message.record.subject),
            );
            for (&item, hash) in message.sought_items().iter().zip(hashes) {
                claims.push(&Claim {
                    sequence,
                    item,
                    kind,
                    hash,
                    content: content ^ u64::from(item),
                })?;
            }
        }
        Ok(())
    }

    fn judge(
        &self,
        mut claims: Claims,
        missing: &mut Absent,
        report: &mut Report,
    ) -> anyhow::Result<()> {
        let Self {
            replay,
            scope,
            target,
            ..
        } = self;
        let explained_rows = claims.judge(
            |hashes| Ok(target.count_hashes(hashes)?),
            |done, all| replay.progress.show("comparing", done, all),
        )?;
        let mut origins = Origins::default();
        let mut found_missing = Keys::default();
        claims.each_message(|sequence, rows| {
            let with = |wanted| {
                rows.iter()
                    .filter(move |(_, verdict)| *verdict == wanted)
                    .map(|(item, _)| *item)
            };
            let is_earlier = sequence < replay.reach.start.0;
            if with(Verdict::Unknown).next().is_some() {
                report.unchecked_rows += 1;
                report.note(NOT_UNIQUE);
            } else if with(Verdict::Missing).next().is_none() {
                report.stored_rows += 1;
                origins.earlier_stored += u64::from(is_earlier);
            } else {
                found_missing.add(sequence);
                if is_earlier {
                    origins.earlier_missing += 1;
                } else if !scope.lost.contains(sequence) {
                    let has_identity =
                        target.statement().by_identity && scope.was_sent_by_identity(sequence);
                    origins.own_missing += u64::from(!has_identity);
                }
                let present = Vec::from_iter(with(Verdict::Stored));
                missing
                    .present_items
                    .extend((!present.is_empty()).then_some((sequence, present)));
            }
        })?;
        found_missing.add_all(&missing.keys);
        missing.keys = found_missing;

        report.unmatched_rows = target.anonymous_rows.saturating_sub(explained_rows);
        if report.unmatched_rows > 0 && !target.is_forced {
            origins.check_none_may_be_unmatched(target, report.unmatched_rows)?;
        }
        Ok(())
    }
}

/// Counts messages by who was to store them.
#[derive(Clone, Copy, Default)]
struct Origins {
    /// From before this spool began.
    earlier_stored: u64,
    earlier_missing: u64,
    /// This spool has sent them without their identity.
    own_missing: u64,
}

impl Origins {
    /// A row that matches no message may be a missing one, in a form that we do not recognise.
    fn check_none_may_be_unmatched(&self, target: &Target, unmatched: u64) -> anyhow::Result<()> {
        let (
            Self {
                earlier_stored,
                earlier_missing,
                own_missing,
            },
            name,
        ) = (*self, target.name());
        ensure!(
            own_missing == 0,
            "{own_missing} messages that this spool has delivered are not found in {name}, but {unmatched} of its \
             rows match no message. They may have gone in before a column was added or changed, so nothing was \
             sent. Give --key with columns that have not changed, or --force if they were deleted."
        );
        ensure!(
            earlier_missing == 0 || !matches!(target.fallback, Some(Fallback::Payload)),
            "{earlier_missing} messages from before this spool began are not in {name} as published, but {unmatched} \
             of its rows match no message. An earlier writer may have changed the payloads, so nothing was sent. \
             Give --key with columns that it left alone, or with the payload's column if it changed nothing."
        );
        // A few match by chance, as where a writer has rounded its times.
        ensure!(
            earlier_missing <= earlier_stored,
            "of the messages from before this spool began, {earlier_stored} have their key in {name} and \
             {earlier_missing} do not, but {unmatched} of its rows match no message. An earlier writer may have \
             changed those columns, so nothing was sent. Give another --key, a range in which most messages are \
             stored, or --force if so many are missing."
        );
        Ok(())
    }
}
