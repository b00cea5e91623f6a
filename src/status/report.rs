//! The status as `spool inspect` prints it.

use super::history::{Happening, Kind};
use super::model::{Overall, PipelineStatus, SideStatus, Status, Tone};
use super::running_config::RunningConfig;
use super::terminal::{paint, printable};

use super::words::{self, bytes, count, duration, number, time};
use crate::clickhouse::Level;
use crate::event::{Side, State};

const RECENT_EVENTS: usize = 8;
const LONGEST_LIST: usize = 10;
const DAY_MS: i64 = 86_400_000;
const UNANSWERED: &str = "This insert may or may not have been stored.";

pub fn report(status: &Status, colour: bool) -> String {
    let mut report = Report {
        text: String::new(),
        colour,
        now_ms: status.at_ms,
    };
    for pipeline in &status.pipelines {
        report.verdict(pipeline);
        if pipeline.unreadable.is_none() {
            report.account(pipeline);
            report.trouble(pipeline);
            report.history(pipeline);
        }
        report.text.push('\n');
    }
    if let Some((what, next)) = status.config.as_ref().and_then(RunningConfig::trouble) {
        let heading = report.paint(Tone::Warning.style(), "Config:");
        report.text += &format!("{heading} {} {next}\n\n", printable(&what));
    }
    let daemon = match status.uptime_seconds {
        Some(seconds) => format!("spool {} has run for {}", status.version, duration(seconds)),
        None => "no daemon answers".into(),
    };
    let footer = report.paint(
        "2",
        &format!("{} on {}: {daemon}.", status.spool_dir, status.host),
    );
    report.text + &footer
}

struct Report {
    text: String,
    colour: bool,
    now_ms: i64,
}

impl Report {
    /// Every text passes through here or through `printable`.
    fn paint(&self, style: &str, text: &str) -> String {
        paint(self.colour, style, text)
    }

    /// Lines under one label, which is left out if there are none.
    fn field(&mut self, mut label: &str, lines: impl IntoIterator<Item = String>) {
        for line in lines {
            self.text += &format!(
                "  {} {}\n",
                self.paint("2", &format!("{label:<12}")),
                printable(&line)
            );
            label = "";
        }
    }

    fn verdict(&mut self, pipeline: &PipelineStatus) {
        let verdict = &pipeline.verdict;
        let style = verdict.tone.style();
        let (name, headline) = (
            self.paint("1", &pipeline.name),
            self.paint(style, &verdict.headline),
        );
        self.text += &format!("{name}: {headline} {}\n\n", printable(&verdict.detail));
        if !verdict.next.is_empty() {
            self.field("Next", verdict.next.iter().cloned());
            self.text.push('\n');
        }
    }

    fn account(&mut self, pipeline: &PipelineStatus) {
        let facts = &pipeline.facts;
        let [received, delivered, waiting, filtered, dead, lost] = [
            facts.received_rows,
            facts.delivered_rows,
            facts.backlog_rows,
            facts.filtered_rows,
            facts.dead_rows,
            facts.lost_rows,
        ]
        .map(number);
        let account = format!(
            "{received} received = {delivered} delivered + {waiting} waiting + {filtered} filtered \
             + {dead} dead + {lost} lost"
        );
        self.field("Account", [account]);

        let pending = pipeline
            .jetstream
            .map(|view| format!(", {} not yet taken", number(view.pending_messages)));
        let stream = facts
            .stream
            .as_ref()
            .map(|stream| format!("from {stream}{}", pending.unwrap_or_default()));
        self.field("Intake", side(pipeline.intake.as_ref(), stream));
        let table = facts.table.as_ref().map(|table| format!("to {table}"));
        self.field("Delivery", side(pipeline.flusher.as_ref(), table));
        let level = facts
            .guarantee
            .map_or("not known until the table has been seen", |level| {
                level.name()
            });
        self.field("Guarantee", [level.into()]);
        let rows = facts.unsettled_rows.saturating_sub(facts.unconfirmed_rows);
        // Below this level, spool may have no way to find the rows in the table.
        let why = match facts.guarantee {
            Some(Level::ExactlyOnce) => "until they have been checked in the table",
            _ => "in case ClickHouse loses them in a crash",
        };
        self.field(
            "Kept",
            (rows > 0).then(|| format!("{}, {why}", count(rows, "delivered row"))),
        );
        if let Some(batch) = &facts.batch {
            let what = format!(
                "{} for {}, token {}",
                count(batch.rows, "row"),
                batch.server,
                batch.token
            );
            match pipeline.flusher.as_ref().filter(|_| !batch.in_doubt) {
                Some(flusher) if flusher.condition.state == State::Flowing => {
                    self.field("In flight", [what])
                }
                Some(_) => self.field("Next batch", [what]),
                None => self.field("No answer", [what, UNANSWERED.into()]),
            }
        }

        let share = pipeline
            .disk_limit_bytes
            .map(|share| format!(" of {}", bytes(share)))
            .unwrap_or_default();
        let mut disk = format!(
            "{}{share}, {}",
            bytes(facts.disk_bytes),
            count(facts.segments, "segment")
        );
        if facts.backlog_rows > 0 {
            disk += &format!("; {} of payloads waiting", bytes(facts.backlog_bytes));
        }
        self.field("Disk", [disk]);
    }

    fn trouble(&mut self, pipeline: &PipelineStatus) {
        if let Some(deep) = &pipeline.deep {
            let outcome = if deep.found_damage() {
                ""
            } else {
                ", no damage"
            };
            let read = format!(
                "{} in {}{outcome}",
                count(deep.rows, "row"),
                count(deep.frames, "good frame")
            );
            let tail = format!(
                "{} of a write that is not finished, or was torn",
                bytes(deep.unfinished_bytes)
            );
            self.field(
                "Read",
                [read]
                    .into_iter()
                    .chain((deep.unfinished_bytes > 0).then_some(tail)),
            );
            let places = deep
                .damage
                .iter()
                .map(|at| format!("{}, {} bytes at {}", at.file, at.bytes, at.position));
            self.field("Damage", shortened(places));
        }
        self.field(
            "Lost",
            shortened(pipeline.facts.losses.iter().rev().map(words::loss)),
        );
        let causes = pipeline
            .dead_causes
            .iter()
            .map(|dead| format!("{}: {}", count(dead.rows, "row"), dead.cause));
        self.field("Dead letters", shortened(causes));
        let silent = pipeline.subjects.iter().filter(|subject| subject.silent);
        let silent = silent
            .map(|silent| format!("{} for {}", silent.subject, duration(silent.quiet_seconds)));
        self.field("Silent", shortened(silent));
        for finding in &pipeline.findings {
            let label = if finding.warning { "Warning" } else { "Note" };
            let fix = finding
                .fix
                .iter()
                .flat_map(|fix| fix.lines().map(String::from));
            self.field(label, [finding.message.clone()].into_iter().chain(fix));
        }
    }

    fn history(&mut self, pipeline: &PipelineStatus) {
        let (history, now_ms) = (&pipeline.history, self.now_ms);
        let batch = history.batches.back().map(|batch| {
            let (rows, size) = (count(batch.rows, "row"), bytes(batch.wire_bytes));
            format!(
                "{}, {rows} as {size} in {} ms",
                time(batch.at_ms, now_ms),
                number(batch.took_ms)
            )
        });
        self.field("Last batch", batch);
        let day = history
            .hours
            .iter()
            .filter(|hour| hour.at_ms.abs_diff(now_ms) < DAY_MS as u64);
        let totals = day.map(|hour| (hour.received_rows, hour.inserted_rows));
        let totals = totals.reduce(|a, b| (a.0.saturating_add(b.0), a.1.saturating_add(b.1)));
        self.field(
            "Last 24 h",
            totals.map(|(taken, sent)| {
                format!("{} received, {} inserted", number(taken), number(sent))
            }),
        );
        let events = history.events.iter().rev().take(RECENT_EVENTS);
        self.field(
            "History",
            events.map(|event| format!("{}  {}", time(event.at_ms, now_ms), tell(event))),
        );
    }
}

/// Such as "cut off for 93 s, to opex.telemetry".
fn side(status: Option<&SideStatus>, place: Option<String>) -> [String; 1] {
    let state = status.map_or("stopped".into(), |status| {
        format!(
            "{} for {}",
            Overall::from(status.condition.state).words(),
            duration(status.seconds)
        )
    });
    [place.map_or(state.clone(), |place| format!("{state}, {place}"))]
}

fn tell(event: &Happening) -> String {
    let what = match (event.kind, event.side) {
        (Kind::Start, _) => "started",
        (Kind::Outage, Some(Side::Intake)) => "NATS outage",
        (Kind::Outage, _) => "ClickHouse outage",
        (Kind::Full, _) => "full",
        (Kind::Pause, _) => "paused",
        (Kind::DeadLetters, _) => "dead letters",
        (Kind::Loss, _) => "lost",
        (Kind::Remark, _) => "note",
    };
    let times = if event.times > 1 {
        format!(" ({} times)", number(event.times))
    } else {
        String::new()
    };
    let lasted = match (event.side, event.ongoing) {
        (None, _) => String::new(),
        (_, true) => format!(", {} so far", duration(event.seconds)),
        (_, false) => format!(", {}", duration(event.seconds)),
    };
    format!("{what}{times}{lasted}: {}", event.text)
}

fn shortened(mut lines: impl Iterator<Item = String>) -> Vec<String> {
    let mut shown: Vec<_> = lines.by_ref().take(LONGEST_LIST).collect();
    shown.extend(
        Some(lines.count())
            .filter(|&more| more > 0)
            .map(|more| format!("and {more} more; see --json")),
    );
    shown
}
