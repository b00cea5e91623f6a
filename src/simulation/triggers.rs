//! What sweeps leave out, because it sets off a fault that the flusher is known to have.
//!
//! Each fault is a story in `stories/known.rs` that is expected to fail. When one passes, delete its
//! trigger here. `SPOOL_TRIGGERS=on` sweeps with all of them.

use super::faults::Mishap::{self, *};
use super::setup::Setup;
use super::stage::Stage;
use crate::clickhouse::Level;
use crate::config::OnFull;

const CHECKPOINT_HARM: &[Mishap] = &[CheckpointDamage, CheckpointLost, BadCheckpointPage];
const SEGMENT_HARM: &[Mishap] = &[SegmentDamage, BadSegmentPage, BadLetterPage];
const STREAM_GOES_BACK: &[Mishap] = &[NatsPowerCut, NatsRestore];

enum Trigger {
    Alone(Mishap),
    /// Any of the first with any of the second.
    Together(&'static [Mishap], &'static [Mishap]),
    /// Any of these in such a setup.
    Given(&'static [Mishap], fn(&Setup) -> bool),
}

/// Under each, the stories that it sets off.
const TRIGGERS: &[Trigger] = &[
    // an_old_checkpoint_doubles_rows_behind_a_batch_that_the_table_has_lost
    // a_lost_checkpoint_forgets_rows_that_the_table_has_lost
    Trigger::Together(CHECKPOINT_HARM, &[ClickHousePowerCut, TableReplaced]),
    // an_old_checkpoint_doubles_rows_below_exactly_once_without_a_word
    Trigger::Given(CHECKPOINT_HARM, |setup| setup.shape.level() < Level::ExactlyOnce),
    Trigger::Together(CHECKPOINT_HARM, &[IdentityDropped]),
    // a_row_policy_that_begins_doubles_every_unsettled_row
    // a_row_policy_on_a_server_that_has_just_started_multiplies_a_batch
    // a_batch_in_doubt_under_a_row_policy_passes_as_delivered_after_a_crash
    Trigger::Alone(RowPolicy),
    // identity_columns_that_are_dropped_and_added_again_double_unsettled_rows
    // identity_columns_that_are_dropped_after_a_crash_hide_what_it_took
    Trigger::Together(&[IdentityDropped], &[IdentityAdded, ClickHousePowerCut]),
    // verify_confirms_rows_that_a_view_has_lost
    Trigger::Given(&[VerifyRepair], |setup| setup.shape.has_view),
    // repaired_rows_are_not_looked_for_after_a_crash
    Trigger::Together(&[VerifyRepair], &[ClickHousePowerCut]),
    // a_hole_across_a_fork_is_named_by_the_wrong_sequences
    Trigger::Together(SEGMENT_HARM, STREAM_GOES_BACK),
    // The same story: rows that are taken back from a cut lie out of order too.
    Trigger::Together(&[SegmentDamage], &[BadSegmentPage]),
    // drop_oldest_names_damaged_rows_by_the_wrong_sequences
    Trigger::Given(SEGMENT_HARM, |setup| setup.on_full == OnFull::DropOldest),
    // drop_oldest_names_rows_across_a_fork_by_a_range_that_runs_backwards
    Trigger::Given(STREAM_GOES_BACK, |setup| setup.on_full == OnFull::DropOldest),
    // a_repair_doubles_damaged_rows_that_were_fetched_again
    Trigger::Together(&[VerifyRepair], SEGMENT_HARM),
    // rows_are_buried_again_while_their_dead_letters_cannot_be_read
    Trigger::Together(&[BadLetterPage], &[SegmentDamage, BadSegmentPage]),
    // release_leaves_a_repair_open_that_the_copy_has_made
    Trigger::Together(&[Release], &[ClickHousePowerCut, VerifyRepair, RetryDead]),
    // release_stops_at_a_hole_though_the_copy_has_delivered_the_rows_after_it
    Trigger::Together(&[Release], SEGMENT_HARM),
    // release_takes_rows_to_have_identities_that_the_copy_sent_without
    Trigger::Together(&[Release], &[IdentityAdded]),
    // release_falls_short_while_the_log_cannot_be_recovered
    Trigger::Together(&[Release], &[DiskError]),
];

pub fn switch_off(stage: &Stage, setup: &Setup, possible: &mut Vec<Mishap>) {
    if std::env::var_os("SPOOL_TRIGGERS").is_some_and(|value| value == "on") {
        return;
    }
    for trigger in TRIGGERS {
        let has_any = |kinds: &[Mishap]| possible.iter().any(|kind| kinds.contains(kind));
        let left_out = match trigger {
            Trigger::Alone(kind) => std::slice::from_ref(kind),
            Trigger::Together(one, other) if has_any(one) && has_any(other) => stage.pick(&[*one, *other]),
            Trigger::Given(kinds, applies) if applies(setup) => kinds,
            _ => &[],
        };
        possible.retain(|kind| !left_out.contains(kind));
    }
}
