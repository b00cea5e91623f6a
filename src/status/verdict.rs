//! Is the data safe, and what should be typed next? The same sentences serve every view.

use super::model::{Overall, PipelineStatus, Status, Tone, Verdict};
use super::words::{count, duration, rows, sentence, set_aside, time};
use crate::event::{Side, State};
use crate::facts::Doubt;

/// While both sides flow, rows younger than this are merely on their way.
const ON_THEIR_WAY_MS: i64 = 10_000;
const YEAR_SECONDS: u64 = 365 * 86_400;

/// Fills in each pipeline's verdict from the rest of its status.
pub fn add_verdicts(status: &mut Status) {
    for pipeline in &mut status.pipelines {
        pipeline.verdict = verdict(pipeline, status.at_ms);
    }
}

pub fn verdict(pipeline: &PipelineStatus, now_ms: i64) -> Verdict {
    if let Some(error) = &pipeline.unreadable {
        let fix = pipeline
            .sides()
            .find_map(|(_, side)| side.condition.fix.as_deref());
        let fix = fix
            .unwrap_or("Run this as the user that owns the spool, and check the disk (`dmesg`).");
        return Verdict {
            tone: Tone::Bad,
            headline: "Unreadable.".into(),
            detail: sentence(error),
            next: vec![fix.into()],
        };
    }
    let (tone, headline) = headline(pipeline);
    let detail: Vec<_> = [flow(pipeline, now_ms), doubts(pipeline)].concat();
    Verdict {
        tone,
        headline,
        detail: detail.join(" "),
        next: next(pipeline),
    }
}

fn headline(pipeline: &PipelineStatus) -> (Tone, String) {
    let facts = &pipeline.facts;
    let worth_a_look = facts.dead_rows > 0
        || facts.suspected_double_rows > 0
        || matches!(
            pipeline.state,
            Overall::CutOff | Overall::Orphaned | Overall::Stopped
        )
        || pipeline.findings.iter().any(|finding| finding.warning);
    let (tone, headline) = match (pipeline.state, pipeline.unwanted_loss_rows()) {
        _ if pipeline
            .deep
            .as_ref()
            .is_some_and(|deep| deep.found_damage()) =>
        {
            (Tone::Bad, "Damaged.")
        }
        (Overall::Paused, _) => (Tone::Bad, "Paused."),
        (Overall::Full, _) => (Tone::Bad, "Full."),
        _ if pipeline.is_stuck() => (Tone::Bad, "Stuck."),
        _ if pipeline.is_expiring() => (Tone::Bad, "At risk."),
        (_, lost @ 1..) => return (Tone::Warning, format!("{} lost.", rows(lost))),
        _ if pipeline.is_uncertain() => (Tone::Warning, "Rows may be missing."),
        _ if worth_a_look => (Tone::Warning, "Safe."),
        _ => (Tone::Good, "Safe."),
    };
    (tone, headline.into())
}

/// How far behind it is, why, and for how long that can go on.
fn flow(pipeline: &PipelineStatus, now_ms: i64) -> Vec<String> {
    let facts = &pipeline.facts;
    let oldest_ms = facts.oldest_waiting_at_ms;
    let since = oldest_ms
        .map(|ms| format!(" since {}", time(ms, now_ms)))
        .unwrap_or_default();
    let is_fresh = oldest_ms.is_none_or(|ms| now_ms.saturating_sub(ms) < ON_THEIR_WAY_MS);
    let is_intake_behind = pipeline.state == Overall::Flowing
        && pipeline
            .untaken_seconds
            .is_some_and(|seconds| seconds >= ON_THEIR_WAY_MS as u64 / 1_000);
    let mut said = vec![match (facts.backlog_rows, pipeline.state) {
        (0, Overall::Flowing) if facts.received_rows == 0 => "No message has arrived yet.".into(),
        (0, Overall::Flowing)
            if facts.delivered_rows == facts.received_rows && facts.unconfirmed_rows == 0 =>
        {
            "Everything received is in the table.".into()
        }
        (0, _) => "Nothing is waiting.".into(),
        (waiting, Overall::Flowing) if is_fresh => {
            format!("{} on the way to the table.", rows(waiting))
        }
        (waiting, _) => format!("{} waiting on disk{since}.", rows(waiting)),
    }];

    for (side, status) in pipeline.sides() {
        let lead = match (side, status.condition.state) {
            (_, State::Flowing) => continue,
            (Side::Intake, State::Starting) => "Connecting to NATS",
            (Side::Flusher, State::Starting) => "Connecting to ClickHouse",
            (_, State::Disabled) => "Delivery is switched off in the config",
            (Side::Intake, State::CutOff) => "Cut off from NATS",
            (Side::Flusher, State::CutOff) => "Cut off from ClickHouse",
            (Side::Intake, State::Full) => "New messages stay in JetStream",
            (Side::Intake, State::Paused) => "Intake has stopped",
            (Side::Flusher, State::Full | State::Paused) => "Delivery has stopped",
        };
        let reason = status
            .condition
            .reason
            .as_ref()
            .filter(|_| status.condition.state != State::Disabled);
        said.push(sentence(&match reason {
            Some(reason) if reason.starts_with("ClickHouse ") || reason.starts_with("NATS ") => {
                reason.clone()
            }
            Some(reason) => format!("{lead}: {reason}"),
            None => lead.into(),
        }));
    }
    match pipeline.state {
        Overall::Stopped => said.push("No daemon answers, so this is what the files say.".into()),
        Overall::Orphaned => said.push("The config no longer names this pipeline.".into()),
        _ => {}
    }
    if let Some(seconds) = pipeline
        .time_to_full_seconds
        .filter(|_| pipeline.state != Overall::Full)
    {
        said.push(match seconds {
            0 => "The spool is full.".into(),
            1..YEAR_SECONDS => format!("Disk full in about {}.", duration(seconds)),
            _ => "Disk full in more than a year.".into(),
        });
    }
    match pipeline.time_to_empty_seconds {
        _ if is_fresh || !pipeline.is_delivering() => {}
        Some(seconds @ ..YEAR_SECONDS) => {
            said.push(format!("Backlog gone in about {}.", duration(seconds)))
        }
        _ => said.push("The backlog is not shrinking yet.".into()),
    }
    if let Some(view) = pipeline.jetstream.filter(|_| pipeline.is_expiring()) {
        let pending = count(view.pending_messages, "message");
        said.push(format!(
            "JetStream is close to removing the oldest of {pending} not yet taken."
        ));
    } else if let Some(view) = pipeline.jetstream.filter(|_| is_intake_behind) {
        said.push(format!(
            "{} not yet taken from JetStream.",
            count(view.pending_messages, "message")
        ));
    }
    said
}

/// Every row that is neither in the table nor plainly waiting.
fn doubts(pipeline: &PipelineStatus) -> Vec<String> {
    let facts = &pipeline.facts;
    let unreadable = pipeline
        .deep
        .as_ref()
        .map_or(0, |deep| deep.unreadable_waiting_rows);
    let causes = Vec::from_iter(facts.unconfirmed_causes.iter().map(ToString::to_string));
    let unconfirmed = format!(
        "delivered, but possibly missing from the table ({})",
        causes.join("; ")
    );
    let counts = [
        (
            facts.lost_rows.saturating_sub(facts.discarded_rows),
            "lost after being received",
        ),
        (
            facts.expired_rows,
            "expired in JetStream before being taken",
        ),
        (
            facts.possibly_expired_rows,
            "at most may have been removed from JetStream before being taken",
        ),
        (
            facts.damaged_rows.max(unreadable),
            "damaged on disk, to be fetched from JetStream again",
        ),
        (
            facts.unread_rows,
            "at most cannot be read from the disk, and will be delivered when they can",
        ),
        (facts.dead_rows, set_aside(facts.dead_rows)),
        (facts.unconfirmed_rows, &unconfirmed),
        (facts.suspected_double_rows, "possibly stored twice"),
    ];
    let named = counts.into_iter().filter(|(count, _)| *count > 0);
    let mut said: Vec<_> = named
        .map(|(count, what)| format!("{} {what}.", rows(count)))
        .collect();
    if pipeline.is_stuck() && pipeline.state != Overall::Paused {
        said.push("A batch does not move, though ClickHouse answers.".into());
    }
    if facts.has_unread_end {
        said.push("The end of the log cannot be read, and may hold more rows.".into());
    }
    if unreadable == 0
        && pipeline
            .deep
            .as_ref()
            .is_some_and(|deep| deep.found_damage())
    {
        said.push("The damage touches no waiting row.".into());
    }
    if said.is_empty() && matches!(pipeline.state, Overall::Paused | Overall::Full) {
        said.push("Nothing is lost.".into());
    }
    said
}

fn next(pipeline: &PipelineStatus) -> Vec<String> {
    let facts = &pipeline.facts;
    let spool = |command: &str| match pipeline.name.as_str() {
        "default" => format!("`spool {command}`"),
        name => format!("`spool {command} --pipeline {name}`"),
    };
    let mut steps = Vec::new();
    for (side, status) in pipeline.sides() {
        let server = if side == Side::Intake {
            "NATS"
        } else {
            "ClickHouse"
        };
        steps.push(match (status.condition.state, &status.condition.fix) {
            (_, Some(fix)) => sentence(fix),
            (State::CutOff, _) => {
                format!(
                    "If {server} should be up, {} says where the link fails. The daemon keeps trying.",
                    spool("check")
                )
            }
            (State::Full, _) => "Get delivery going, or raise spool.max_size and reload.".into(),
            (State::Paused, _) => format!("{} says more. It resumes by itself once fixed.", spool("check")),
            _ => continue,
        });
    }
    let has_damage = pipeline
        .deep
        .as_ref()
        .is_some_and(|deep| deep.found_damage());
    let further = [
        (
            pipeline.is_expiring(),
            "Raise the stream's limits (`nats stream edit`) until intake has caught up.".into(),
        ),
        (
            has_damage,
            "Check the disk (`dmesg`). The daemon fetches damaged rows again by itself.".into(),
        ),
        (
            facts.unread_rows > 0 || facts.has_unread_end,
            "Check the disk (`dmesg`). The daemon keeps trying the pages that it has set aside."
                .into(),
        ),
        (
            pipeline.state == Overall::Stopped && facts.backlog_rows > 0,
            format!(
                "Start the daemon, or deliver the backlog with {}.",
                spool("drain")
            ),
        ),
        (
            pipeline.state == Overall::Stopped && facts.backlog_rows == 0,
            "Start the daemon.".into(),
        ),
        (
            pipeline.state == Overall::Orphaned,
            format!(
                "Name it under pipelines: again and reload, or save its rows with {}.",
                spool("dump")
            ),
        ),
        (
            facts.dead_rows > 0,
            format!(
                "{} says why; fix that, then {}.",
                spool("dead list"),
                spool("dead retry")
            ),
        ),
        (
            facts.unconfirmed_rows > 0,
            format!(
                "{} sends what the table lacks, if JetStream still has it.",
                spool("verify --repair")
            ),
        ),
        (
            facts.unconfirmed_causes.contains(&Doubt::TableChanged),
            format!(
                "If they are to stay in the earlier table, run {} instead.",
                spool("verify --accept")
            ),
        ),
        (
            facts.suspected_double_rows > 0,
            format!("{} tells whether any row is stored twice.", spool("verify")),
        ),
        (
            pipeline.is_stuck() && pipeline.state != Overall::Paused,
            format!(
                "Fix what the batch waits for, or move it to the dead letters with {}.",
                spool("skip")
            ),
        ),
    ];
    steps.extend(
        further
            .into_iter()
            .filter_map(|(applies, step)| applies.then_some(step)),
    );
    steps.dedup();
    steps
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::event::{Condition, StreamView};
    use crate::facts::{BatchFacts, Facts};
    use crate::status::model::SideStatus;

    fn live(flusher: Condition, facts: Facts) -> PipelineStatus {
        let mut pipeline = PipelineStatus::from_files("alarms", flusher.state.into(), facts);
        pipeline.flusher = Some(SideStatus {
            condition: flusher,
            seconds: 5,
        });
        pipeline
    }

    #[test]
    fn an_outage_is_safe_and_says_for_how_long() {
        let facts = Facts {
            received_rows: 1_200_000,
            backlog_rows: 1_200_000,
            ..Facts::default()
        };
        let mut pipeline = live(
            Condition::because(State::CutOff, "connection refused"),
            facts,
        );
        pipeline.time_to_full_seconds = Some(3 * 86_400);
        let verdict = verdict(&pipeline, 0);
        assert_eq!(
            (verdict.tone, verdict.headline.as_str()),
            (Tone::Warning, "Safe.")
        );
        assert_eq!(
            verdict.detail,
            "1.2 M rows waiting on disk. Cut off from ClickHouse: connection refused. Disk full in about 3 days."
        );
        assert!(verdict.next[0].contains("`spool check --pipeline alarms`"));
    }

    #[test]
    fn a_spool_that_is_paused_and_full_is_not_about_to_fill() {
        let mut pipeline = live(
            Condition::paused("no table", "Create it."),
            Facts::default(),
        );
        pipeline.time_to_full_seconds = Some(0);
        assert!(verdict(&pipeline, 0).detail.contains("The spool is full."));
    }

    #[test]
    fn it_never_says_safe_of_rows_that_are_lost_or_in_doubt() {
        let headline = |facts| verdict(&live(Condition::of(State::Flowing), facts), 0).headline;
        let none = Facts::default;
        assert_eq!(
            headline(Facts {
                lost_rows: 2,
                expired_rows: 1,
                ..none()
            }),
            "3 rows lost."
        );
        assert_eq!(
            headline(Facts {
                unconfirmed_rows: 1,
                ..none()
            }),
            "Rows may be missing."
        );
        assert_eq!(
            headline(Facts {
                possibly_expired_rows: 1,
                ..none()
            }),
            "Rows may be missing."
        );
        assert_eq!(
            headline(Facts {
                unread_rows: 1,
                ..none()
            }),
            "Rows may be missing."
        );
        assert_eq!(
            headline(Facts {
                has_unread_end: true,
                ..none()
            }),
            "Rows may be missing."
        );
        let batch = BatchFacts {
            rows: 1,
            token: String::new(),
            server: String::new(),
            in_doubt: true,
            stuck: true,
        };
        assert_eq!(
            headline(Facts {
                batch: Some(batch),
                ..none()
            }),
            "Stuck."
        );
        assert_eq!(
            headline(Facts {
                lost_rows: 2,
                discarded_rows: 2,
                ..none()
            }),
            "Safe."
        );
    }

    #[test]
    fn a_stream_at_its_limit_is_a_risk_only_to_messages_not_yet_taken() {
        let headline = |pending_messages| {
            let mut pipeline = live(Condition::of(State::Flowing), Facts::default());
            pipeline.jetstream = Some(StreamView {
                pending_messages,
                expiry_ratio: 0.9,
                now_ns: 0,
            });
            verdict(&pipeline, 0).headline
        };
        assert_eq!([headline(0), headline(1)], ["Safe.", "At risk."]);
    }
}
