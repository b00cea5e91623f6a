//! Messages that are not in the table.

use std::collections::BTreeSet;

use super::{Account, matching, require};
use crate::config::OnFull;
use crate::event::{Loss, LossCause};
use crate::jetstream::Retention;
use crate::simulation::clickhouse::Destination;
use crate::simulation::faults::Mishap;
use crate::simulation::message::{Message, Removal};
use crate::simulation::setup::{Limit, Share, TIGHT};
use crate::simulation::world::World;

/// All that is known of one message.
#[derive(Debug, Clone, Copy)]
struct Case {
    id: usize,
    message: Message,
    is_in_stream: bool,
    was_logged: bool,
    is_damaged: bool,
    is_wiped: bool,
    is_displaced: bool,
    was_unread: bool,
    /// It came before the first message that spool took, and before spool first asked for one.
    is_before_beginning: bool,
}

fn cases(world: &World) -> Vec<Case> {
    let (nats, heard) = (world.nats(), world.witness.heard());
    let kept = BTreeSet::from_iter(nats.kept_ids());
    let beginning = nats.published_at_first_pull.unwrap_or(usize::MAX);
    let beginning = heard
        .logged
        .first()
        .map_or(beginning, |first| beginning.min(*first));
    let case = |(id, &message): (usize, &Message)| Case {
        id,
        message,
        is_in_stream: kept.contains(&id),
        was_logged: heard.logged.contains(&id),
        is_damaged: world.harmed.damaged.contains(&id),
        is_wiped: world.harmed.wiped.contains(&id),
        is_displaced: heard.displaced.contains(&id),
        was_unread: world.harmed.unread.contains(&id),
        is_before_beginning: id < beginning,
    };
    nats.messages.iter().enumerate().map(case).collect()
}

impl Case {
    /// Whether it must be in the table or in a report.
    fn is_owed(&self, world: &World) -> bool {
        let message = &self.message;
        let has_expired =
            message.removal.is_some() && !message.was_unwanted && !self.is_before_beginning;
        let was_ours =
            self.is_in_stream || self.was_logged || message.is_acknowledged || has_expired;
        message.is_ours && was_ours && !self.has_left_no_trace(world)
    }

    /// Whether neither the spool's files nor the stream can show that it ever was. No client can
    /// report such a message, and docs/guarantees.md names each way.
    fn has_left_no_trace(&self, world: &World) -> bool {
        let (message, stream) = (&self.message, &world.setup.stream);
        // A blank spool begins where its consumer stands, and that may have been moved past the
        // message.
        let may_be_passed =
            self.was_logged || message.is_acknowledged || world.saw(&[Mishap::ConsumerMeddling]);
        if self.is_wiped && (may_be_passed || !self.is_in_stream) {
            return true;
        }
        let is_known_to_log = (self.was_logged || message.is_acknowledged) && !self.is_displaced;
        if self.is_in_stream || is_known_to_log {
            return false;
        }
        // The stream ends before its sequence, or spool had passed that sequence in another
        // history.
        if message.is_rolled_back || message.is_successor {
            return true;
        }
        // There, other messages come and go all the time, and only a limit tells that ours went
        // too.
        let is_shared_queue =
            stream.share == Share::Filtered && stream.retention != Retention::Limits;
        let is_limit_hidden = match stream.limit {
            Some(Limit::Age(_)) => message.has_seen_clock_set_back,
            _ => message.has_outlived_its_evidence,
        };
        let is_unexplained = message.removal == Some(Removal::Purge) || is_limit_hidden;
        let is_torn_off = self.is_displaced && self.is_damaged;
        (is_shared_queue || stream.share == Share::Mirrored) && (is_unexplained || is_torn_off)
    }

    /// Whether something happened to this message that explains a loss by `cause`.
    fn allows(&self, world: &World, cause: LossCause) -> bool {
        let setup = &world.setup;
        let may_be_dead = self.was_logged && (self.message.is_bad || world.saw(&[Mishap::Skip]));
        // Unread rows are given up only for room, or on the operator's word.
        let may_be_given_up =
            self.was_unread && (setup.segments == TIGHT || world.saw(&[Mishap::Release]));
        let is_gone_from_log = self.is_damaged || may_be_given_up;
        match cause {
            LossCause::Damage => is_gone_from_log,
            LossCause::DropOldest => self.was_logged && setup.on_full == OnFull::DropOldest,
            LossCause::DeadLettersFull => {
                may_be_dead && (setup.dead_segments == TIGHT || world.saw(&[Mishap::DiskFull]))
            }
            LossCause::DeadLettersDropped => may_be_dead && world.saw(&[Mishap::DropDead]),
            LossCause::Expired | LossCause::PossiblyExpired | LossCause::CutTail => {
                let was_taken = self.was_logged || self.message.is_acknowledged;
                // An end that was set aside is left to the stream, if that has its messages at the
                // time.
                let has_expired_since_cut = self.is_displaced && self.message.removal.is_some();
                // A blank spool can only begin where its consumer has been moved to, and names all
                // before that.
                let is_passed_over = cause == LossCause::CutTail
                    && !world.harmed.wiped.is_empty()
                    && world.saw(&[Mishap::ConsumerMeddling]);
                is_passed_over && !was_taken
                    || !self.is_in_stream
                        && (!was_taken || is_gone_from_log || has_expired_since_cut)
            }
        }
    }

    fn is_covered_by(&self, loss: &Loss) -> bool {
        (loss.first.sequence..=loss.last.sequence).contains(&self.message.sequence)
    }
}

fn is_counted_by_intake(cause: LossCause) -> bool {
    matches!(
        cause,
        LossCause::Expired | LossCause::PossiblyExpired | LossCause::CutTail
    )
}

fn has_lost_checkpoint(world: &World) -> bool {
    world
        .happened
        .iter()
        .any(|mishap| mishap.harms_checkpoint())
}

fn has_lost_frames(world: &World) -> bool {
    world.happened.iter().any(|mishap| mishap.harms_segments())
}

pub fn judge(world: &World, account: &Account, destination: &Destination) -> Result<(), String> {
    let stored = BTreeSet::from_iter(destination.tables.iter().flatten().map(|row| row.id));
    let mut missing = cases(world);
    missing.retain(|case| case.is_owed(world) && !stored.contains(&case.id));
    missing.retain(|case| {
        !account.dead.contains(&case.id) && !world.dead_in_copies.contains(&case.id)
    });
    let is_evicted = |case: &Case| {
        account.evicted.contains(&case.message.sequence)
            && case.allows(world, LossCause::DeadLettersFull)
    };
    missing.retain(|case| !is_evicted(case));
    missing.retain(|case| !destination.past_ttl.contains(&case.id));

    // A lost checkpoint forgets the totals, but not that the operator was told.
    let heard = world.witness.heard();
    let is_unconfirmed = |id: &usize| {
        account.unconfirmed.contains(id)
            || world.unconfirmed_in_copies.contains(id)
            || has_lost_checkpoint(world) && heard.once_unconfirmed.contains(id)
    };
    missing.retain(|case| !(destination.lost.contains(&case.id) && is_unconfirmed(&case.id)));
    // The config is the report of what is filtered: it is for the operator to say.
    missing.retain(|case| !(case.message.is_offline && case.was_logged));

    // The files name a loss whose event died with the daemon. That may be twice, so totals are
    // checked too.
    let mut losses = Vec::from_iter(
        heard
            .losses
            .iter()
            .chain(&account.missed.losses)
            .chain(&account.facts.losses),
    );
    // They keep only the latest, and damage can take those.
    let is_forgotten = |shown: &&Loss| {
        has_lost_frames(world) || losses.iter().all(|loss| loss.first != shown.first)
    };
    let forgotten = Vec::from_iter(heard.once_shown.values().filter(is_forgotten));
    losses.extend(forgotten);
    let covering = |case: &Case| {
        let fits = |index: &usize| {
            case.is_covered_by(losses[*index]) && case.allows(world, losses[*index].cause)
        };
        Vec::from_iter((0..losses.len()).filter(fits))
    };
    let room = Vec::from_iter(losses.iter().map(|loss| loss.rows));
    let reports = matching::assign(&Vec::from_iter(missing.iter().map(covering)), &room);
    let unexcused = Vec::from_iter(
        missing
            .iter()
            .zip(&reports)
            .filter(|(_, report)| report.is_none()),
    );
    if let Some((first, _)) = unexcused.first() {
        world.stage.tell(format_args!(
            "{first:?}, lost by the table: {}",
            destination.lost.contains(&first.id)
        ));
        let ids = Vec::from_iter(unexcused.iter().map(|(case, _)| case.id));
        return Err(format!(
            "missing from the {}, and in no report: {ids:?}",
            destination.name
        ));
    }

    let by_intake = reports
        .iter()
        .flatten()
        .filter(|index| is_counted_by_intake(losses[**index].cause))
        .count();
    let (facts, missed) = (&account.facts, &account.missed);
    let total = facts.lost_rows + missed.expired_rows + missed.possibly_expired_rows;
    let forgettable = if has_lost_checkpoint(world) {
        missing.len() - by_intake
    } else {
        0
    } + if has_lost_frames(world) { by_intake } else { 0 };
    require!(
        (missing.len() - forgettable) as u64 <= total,
        "{} messages are missing, and the totals count {total}",
        missing.len()
    );
    Ok(())
}

/// A false alarm is a breach too.
pub fn judge_reports(world: &World, account: &Account) -> Result<(), String> {
    let (cases, stream) = (cases(world), &world.setup.stream);
    let has_gone_back = world.saw(&[Mishap::NatsPowerCut, Mishap::NatsRestore]);
    let has_removed = cases.iter().any(|case| case.message.removal.is_some());
    for loss in &world.witness.heard().losses {
        let has_cause = match loss.cause {
            LossCause::Damage => has_lost_frames(world) || has_lost_checkpoint(world),
            LossCause::Expired | LossCause::PossiblyExpired => {
                has_removed
                    || stream.retention != Retention::Limits
                    || stream.share == Share::Mirrored && has_gone_back
            }
            LossCause::CutTail => stream.retention != Retention::Limits || has_lost_frames(world),
            cause => cases.iter().any(|case| case.allows(world, cause)),
        };
        require!(
            has_cause,
            "a loss by {:?} with nothing to cause it",
            loss.cause
        );
    }
    if stream.retention == Retention::Limits && stream.share == Share::All && !has_gone_back {
        let is_untaken = |case: &&Case| !case.was_logged || case.is_damaged || case.was_unread;
        let untaken = cases
            .iter()
            .filter(|case| case.message.removal.is_some())
            .filter(is_untaken)
            .count();
        let counted = account.missed.expired_rows;
        require!(
            counted <= untaken as u64,
            "{counted} are counted as expired, and {untaken} did expire untaken"
        );
    }
    let innocent = Vec::from_iter(account.dead.iter().filter(|id| !cases[**id].message.is_bad));
    require!(
        innocent.is_empty() || world.saw(&[Mishap::Skip]),
        "good rows are dead letters: {innocent:?}"
    );
    Ok(())
}
