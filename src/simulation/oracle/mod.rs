//! The promise: each message that we acknowledged or that NATS still has is in the table once, or
//! where the operator can see it. A count excuses a row only if something happened that allows it.

use std::collections::BTreeSet;
use std::path::Path;

use spool_wal::{Offset, Reader};

use super::daemon::DIR;
use super::faults::Mishap;
use super::world::{Message, World};
use crate::clickhouse::Level;
use crate::config::OnFull;
use crate::event::LossCause;
use crate::facts::Facts;
use crate::flusher::Snapshot;
use crate::intake::{JournalState, Missed};
use crate::jetstream::Retention;

/// What the files tell an operator.
struct Account {
    facts: Facts,
    missed: Missed,
    dead: Vec<usize>,
    /// What expired before our first connection was never ours to count.
    has_begun_late: bool,
}

macro_rules! require {
    ($holds:expr, $($breach:tt)*) => {
        let holds: bool = $holds;
        if !holds {
            return Err(format!($($breach)*));
        }
    };
}

impl Account {
    fn read(world: &World) -> spool_wal::Result<Self> {
        let (disk, dir, mut dead) = (&world.stage.disk, Path::new(DIR), Vec::new());
        let snapshot = Snapshot::read(disk.clone(), dir)?;
        snapshot.dead_letters(Offset(0), |letter| {
            dead.push(Message::read(letter.record.payload).0);
            spool_wal::Result::Ok(())
        })?;
        Ok(Self {
            facts: snapshot.facts()?,
            missed: Missed::read(&mut Reader::new(disk.clone(), dir))?,
            dead,
            has_begun_late: JournalState::read(&mut Reader::new(disk.clone(), dir))?.source.start.0 > 1,
        })
    }
}

impl World {
    fn saw(&self, mishaps: &[Mishap]) -> bool {
        mishaps.iter().any(|mishap| self.happened.contains(mishap))
    }

    fn has_stream_gone_back(&self) -> bool {
        self.saw(&[Mishap::NatsPowerCut, Mishap::NatsRestore])
    }

    /// The log's end is damaged, and the stream can neither bring it back nor show that it is missing.
    fn has_lost_both_copies(&self) -> bool {
        let is_filtered_queue = self.setup.has_subject_filter && self.setup.retention != Retention::Limits;
        self.saw(&[Mishap::UntraceableDamage])
            || self.saw(&[Mishap::TailDamage]) && (self.has_stream_gone_back() || is_filtered_queue)
    }

    fn allows(&self, cause: LossCause) -> bool {
        use Mishap::*;
        match cause {
            LossCause::Damage => self.saw(&[SegmentDamage, CheckpointDamage]),
            LossCause::DropOldest => self.setup.on_full == OnFull::DropOldest,
            LossCause::DeadLettersFull => self.setup.dead_segments < 10 || self.saw(&[DiskFull]),
            LossCause::DeadLettersDropped => self.saw(&[DropDead]),
            LossCause::Expired | LossCause::PossiblyExpired => {
                self.saw(&[Expiry]) || self.setup.retention != Retention::Limits
            }
            LossCause::CutTail => self.setup.retention != Retention::Limits,
        }
    }
}

pub fn judge(world: &World) -> Result<(), String> {
    let account = Account::read(world).map_err(|error| error.to_string())?;
    world.stage.tell(format_args!("{:?}\n{:?}\ndead: {:?}", account.facts, account.missed, account.dead));
    for &cause in world.witness.loss_causes.lock().unwrap().iter() {
        require!(world.allows(cause), "a loss by {cause:?} with nothing to cause it");
    }
    require!(account.facts.backlog_rows == 0, "{} rows still wait", account.facts.backlog_rows);
    let contents = world.clickhouse().contents();
    for ids in contents {
        let mut copies = vec![0; world.messages.len()];
        ids.into_iter().for_each(|id| copies[id] += 1);
        judge_absences(world, &account, &copies)?;
        judge_doubles(world, &account, &copies)?;
    }
    Ok(())
}

fn judge_absences(world: &World, account: &Account, copies: &[u64]) -> Result<(), String> {
    use Mishap::*;
    let Account { facts, missed, dead, .. } = account;
    let nats = world.nats();
    let is_absent = |id: &usize| world.messages[*id].is_ours && copies[*id] == 0 && !dead.contains(id);
    let owed: BTreeSet<_> = nats.kept_ids().chain(nats.acknowledged.iter().copied()).collect();
    let missing = Vec::from_iter(owed.iter().copied().filter(is_absent));

    // Looking ends every doubt, unless the log has had to give delivered rows up.
    let may_be_unconfirmed = world.clickhouse().has_crashed
        && (world.setup.shape.level() < Level::ExactlyOnce
            || world.setup.segments < 10
            || world.saw(&[SegmentDamage, DiskFull]));
    let expired = missed.expired_rows + missed.possibly_expired_rows;
    let offline = missing.iter().filter(|id| world.messages[**id].is_offline).count() as u64;
    let excused = facts.lost_rows
        + if world.saw(&[CheckpointDamage]) { offline } else { offline.min(facts.filtered_rows) }
        + if may_be_unconfirmed { facts.unconfirmed_rows } else { 0 }
        + if world.saw(&[SegmentDamage]) { expired } else { 0 };
    // The checkpoint is where rows that had left the backlog were accounted for.
    let has_forgotten = world.saw(&[CheckpointDamage])
        && (world.setup.shape.has_view && world.saw(&[Obstacle])
            || world.clickhouse().has_crashed
            || !world.witness.loss_causes.lock().unwrap().is_empty());
    require!(
        has_forgotten || world.has_lost_both_copies() || missing.len() as u64 <= excused,
        "{excused} rows are accounted for, and these are missing: {missing:?}"
    );

    // A stream that goes back can remove messages at sequences that we have passed, and leave no trace.
    if !world.saw(&[NatsPowerCut, NatsRestore, SegmentDamage])
        && !has_forgotten
        && world.setup.retention == Retention::Limits
    {
        let untaken = nats.expired.iter().filter(|id| is_absent(id) && !owed.contains(id));
        let untaken = untaken.filter(|id| !world.messages[**id].is_offline).count() as u64;
        require!(
            untaken <= expired + excused || account.has_begun_late,
            "{untaken} messages expired untaken, and {expired} are counted"
        );
    }
    let innocent = Vec::from_iter(dead.iter().filter(|id| !world.messages[**id].is_bad));
    require!(innocent.is_empty() || world.saw(&[Skip]), "good rows are dead letters: {innocent:?}");
    Ok(())
}

fn judge_doubles(world: &World, account: &Account, copies: &[u64]) -> Result<(), String> {
    use Mishap::*;
    let doubled = Vec::from_iter((0..copies.len()).filter(|id| copies[*id] > 1));
    let has_lost_tokens = world.clickhouse().has_crashed || world.saw(&[TokensForgotten, CheckpointDamage]);
    let excused = match world.setup.shape.level() {
        // Neither the log nor the stream can then say which messages the damage held.
        _ if world.saw(&[SegmentDamage]) && world.has_stream_gone_back() => u64::MAX,
        Level::ExactlyOnce => 0,
        Level::Deduplicated if !has_lost_tokens => account.facts.possibly_doubled_rows,
        _ => u64::MAX,
    };
    require!(doubled.len() as u64 <= excused, "{excused} rows may be doubled, and these are: {doubled:?}");
    let strangers =
        Vec::from_iter((0..copies.len()).filter(|id| copies[*id] > 0 && !world.messages[*id].is_ours));
    require!(strangers.is_empty(), "rows from beyond the subject filter: {strangers:?}");
    Ok(())
}
