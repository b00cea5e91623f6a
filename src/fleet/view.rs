//! The fleet as its last reports show it. Its JSON is `spool fleet --json`.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap};

use jiff::Timestamp;
use serde::Serialize;

use super::problem::{self, INTERVALS, Problem};
use super::report::Report;
use super::runs::{Daemon, daemons};
use super::table::{Run, StatusTable};
use crate::clickhouse::Error;
use crate::status::{self, PipelineStatus, Status, Tone, Verdict};

/// For a report that cannot be read.
const USUAL_INTERVAL_MS: u64 = 60_000;

#[derive(Serialize)]
pub struct Fleet {
    /// By the server's clock.
    pub at_ms: i64,
    /// Worst first.
    pub boxes: Vec<Member>,
}

#[derive(Serialize)]
pub struct Member {
    #[serde(rename = "box")]
    pub name: String,
    pub silent: bool,
    pub last_seen: Timestamp,
    pub every_ms: u64,
    pub labels: BTreeMap<String, String>,
    /// Worst first.
    pub problems: Vec<Problem>,
    pub verdict: Verdict,
    #[serde(flatten)]
    pub status: Status,
    /// 1, unless it came later than another box of its name.
    #[serde(skip)]
    pub place_in_name: usize,
}

impl Fleet {
    pub fn read(table: &StatusTable) -> Result<Self, Error> {
        let (runs, now_ms) = table.runs()?;
        let daemons = daemons(runs, now_ms);
        let runs = Vec::from_iter(daemons.iter().map(|daemon| daemon.run.clone()));
        let mut reports = HashMap::<_, Vec<_>>::new();
        for (run, report) in table.last_reports(&runs)? {
            reports.entry(run).or_default().push(report);
        }
        let reports = daemons.into_iter().map(|daemon| {
            let own = reports
                .remove(&(daemon.run.name.clone(), daemon.run.id))
                .unwrap_or_default();
            (daemon, own)
        });
        Ok(Self::of(reports.collect(), now_ms))
    }

    /// Each comes with the text of its last reports. Those of one name stand together.
    fn of(daemons: Vec<(Daemon, Vec<String>)>, now_ms: i64) -> Self {
        let mut boxes = Vec::new();
        for namesakes in daemons.chunk_by(|(one, _), (other, _)| one.run.name == other.run.name) {
            let mut members = Vec::new();
            for (daemon, reports) in namesakes {
                let mut member = Member::of(&daemon.run, reports, now_ms);
                if daemon.keeps_restarting() {
                    let what = "Its daemon keeps starting again.";
                    member.add(
                        Problem::Restarting,
                        what,
                        "Read `journalctl -u spool`, and check the box's power.",
                    );
                }
                members.push((daemon.first_ms, member));
            }
            members.sort_by_key(|(first_ms, _)| *first_ms);
            let mut members = Vec::from_iter(members.into_iter().map(|(_, member)| member));
            mark_namesakes(&mut members);
            boxes.extend(members);
        }
        mark_odd_ones(&mut boxes);
        // `None` would sort first.
        let rank = |member: &Member| {
            (
                member.problems.is_empty(),
                member.problems.first().copied(),
                Reverse(member.verdict.tone),
            )
        };
        boxes.sort_by(|one, other| (rank(one), &one.name).cmp(&(rank(other), &other.name)));
        Self {
            at_ms: now_ms,
            boxes,
        }
    }

    pub fn needs_a_person(&self) -> bool {
        self.boxes
            .iter()
            .any(|member| member.verdict.tone == Tone::Bad)
    }
}

fn mark_namesakes(members: &mut [Member]) {
    if members.len() < 2 {
        return;
    }
    let hosts = BTreeSet::from_iter(members.iter().map(|member| member.status.host.as_str()));
    let hosts = Vec::from_iter(hosts).join(", ");
    let what = format!(
        "At least {} boxes have reported under this name, from {hosts}.",
        members.len()
    );
    for (index, member) in members.iter_mut().enumerate() {
        member.place_in_name = index + 1;
        member.add(
            Problem::SharedName,
            &what,
            "Give each its own fleet.box, and run `spool reload` there.",
        );
    }
}

fn mark_odd_ones(boxes: &mut [Member]) {
    let version: fn(&Member) -> Option<&str> =
        |member| Some(&*member.status.version).filter(|text| !text.is_empty());
    let hash: fn(&Member) -> Option<&str> = |member| Some(&member.status.config.as_ref()?.hash);
    let kinds = [
        (
            Problem::OtherVersion,
            version,
            "version",
            "Install the release that the others run.",
        ),
        (
            Problem::OtherConfig,
            hash,
            "config",
            "Compare its config file with another box's.",
        ),
    ];
    for (problem, value_of, noun, next) in kinds {
        let mut counts = HashMap::<&str, usize>::new();
        boxes
            .iter()
            .filter_map(value_of)
            .for_each(|value| *counts.entry(value).or_default() += 1);
        let Some((usual, _)) = counts
            .into_iter()
            .find(|(_, count)| count * 2 > boxes.len())
        else {
            continue;
        };
        let usual = usual.to_owned();
        for member in boxes.iter_mut() {
            if let Some(own) = value_of(member).filter(|own| *own != usual) {
                let what = format!("It runs {noun} {own}, and most boxes run {usual}.");
                member.add(problem, &what, next);
            }
        }
    }
}

impl Member {
    /// Of a box whose report cannot be read, nothing can be ruled out.
    pub fn may_have_label(&self, name: &str, value: &str) -> bool {
        let is_it = |(own_name, own): (&String, &String)| {
            own_name.eq_ignore_ascii_case(name) && own.eq_ignore_ascii_case(value)
        };
        self.status.pipelines.is_empty() || self.labels.iter().any(is_it)
    }

    fn of(run: &Run, texts: &[String], now_ms: i64) -> Self {
        let mut reports = Vec::from_iter(
            texts
                .iter()
                .filter_map(|text| serde_json::from_str::<Report>(text).ok()),
        );
        reports.retain(|report| !report.status.pipelines.is_empty());
        reports
            .iter_mut()
            .for_each(|report| report.set_clock(run.last_ms));
        let first = reports.first().cloned().unwrap_or_default();
        let every_ms = if first.every_ms == 0 {
            USUAL_INTERVAL_MS
        } else {
            first.every_ms
        };
        let quiet_ms = u64::try_from(now_ms.saturating_sub(run.last_ms)).unwrap_or(0);
        let mut member = Self {
            name: run.name.clone(),
            silent: quiet_ms > every_ms.saturating_mul(INTERVALS),
            last_seen: Timestamp::from_millisecond(run.last_ms).unwrap_or_default(),
            every_ms,
            labels: first.labels,
            problems: Vec::new(),
            verdict: Verdict {
                headline: "Safe.".into(),
                ..Verdict::default()
            },
            status: Status {
                pipelines: Vec::new(),
                ..first.status
            },
            place_in_name: 1,
        };
        member.add_pipelines(&reports);
        if reports.is_empty() || reports.len() < texts.len() {
            let what = "Its report cannot be read: it may be of a later release.";
            member.add(
                Problem::Unknown,
                what,
                "Run `spool fleet` from the newest release that any box has.",
            );
        }
        if let Some((what, next)) = member
            .status
            .config
            .as_ref()
            .and_then(|config| config.trouble())
        {
            member.add(Problem::ConfigOutdated, &what, next);
        }
        if member.silent {
            member.fall_silent(quiet_ms / 1_000, now_ms);
        }
        member
    }

    fn add_pipelines(&mut self, reports: &[Report]) {
        let mut judged = Vec::new();
        for report in reports {
            for pipeline in &report.status.pipelines {
                let mut pipeline = PipelineStatus {
                    counters: report.counters.clone(),
                    ..pipeline.clone()
                };
                // Worded again for its times, unless the box has seen trouble that this release
                // does not know.
                let verdict = status::verdict(&pipeline, report.status.at_ms);
                if verdict.tone >= pipeline.verdict.tone {
                    pipeline.verdict = verdict;
                }
                judged.push((problem::of_pipeline(report, &pipeline), pipeline));
            }
        }
        judged.sort_by_key(|(problems, pipeline)| {
            (
                problems.is_empty(),
                problems.first().copied(),
                Reverse(pipeline.verdict.tone),
                pipeline.name.clone(),
            )
        });
        let is_alone = judged.len() == 1;
        for (index, (problems, pipeline)) in judged.into_iter().enumerate() {
            let verdict = &pipeline.verdict;
            if verdict.tone > self.verdict.tone {
                self.verdict.tone = verdict.tone;
                self.verdict.headline.clone_from(&verdict.headline);
            }
            if index == 0 || !problems.is_empty() {
                let name = if is_alone {
                    String::new()
                } else {
                    format!("{}: ", pipeline.name)
                };
                self.say(&format!("{name}{}", verdict.detail));
                verdict.next.iter().for_each(|step| self.advise(step));
            }
            if let Some(finding) = pipeline
                .findings
                .first()
                .filter(|_| problems.is_empty() && index == 0)
            {
                self.say(&format!(
                    "Warning: {}.",
                    finding.message.trim_end_matches('.')
                ));
            }
            if verdict.next.is_empty() && !problems.is_empty() {
                self.advise(usual_step(problems[0]));
            }
            self.problems.extend(problems);
            self.status.pipelines.push(pipeline);
        }
        self.rank();
    }

    /// What it last said is no longer known to hold, so none of it may read "Safe".
    fn fall_silent(&mut self, quiet_seconds: u64, now_ms: i64) {
        let since = status::time(self.last_seen.as_millisecond(), now_ms);
        let lead = format!(
            "No report for {}, since {since}.",
            status::duration(quiet_seconds)
        );
        let next = "Check the box's power, its link to ClickHouse and its daemon. If it is retired, run `spool fleet --forget` with its name.";
        let pipelines = self
            .status
            .pipelines
            .iter_mut()
            .map(|pipeline| &mut pipeline.verdict);
        for verdict in pipelines.chain([&mut self.verdict]) {
            *verdict = Verdict {
                tone: Tone::Bad,
                headline: Problem::Silent.headline().into(),
                detail: format!("{lead} It last said: {}", verdict.detail),
                next: vec![next.into()],
            };
        }
        self.problems.push(Problem::Silent);
        self.rank();
    }

    fn add(&mut self, problem: Problem, what: &str, next: &str) {
        self.problems.push(problem);
        self.rank();
        if self.problems[0] == problem {
            self.verdict.detail = format!("{what} {}", self.verdict.detail)
                .trim_end()
                .to_owned();
        } else {
            self.say(what);
        }
        self.advise(next);
    }

    fn rank(&mut self) {
        self.problems.sort_unstable();
        self.problems.dedup();
        if let Some(worst) = self.problems.first() {
            self.verdict.tone = self.verdict.tone.max(worst.tone());
            self.verdict.headline = worst.headline().into();
        }
    }

    fn say(&mut self, sentences: &str) {
        self.verdict.detail = format!("{} {sentences}", self.verdict.detail)
            .trim_start()
            .to_owned();
    }

    fn advise(&mut self, step: &str) {
        if !self.verdict.next.iter().any(|known| known == step) {
            self.verdict.next.push(step.to_owned());
        }
    }
}

/// For a problem of which the box's own verdict asks nothing.
fn usual_step(problem: Problem) -> &'static str {
    match problem {
        Problem::Losing | Problem::LostEarlier => {
            "`spool inspect` names the rows and the cause. `spool replay` sends those that the stream still has."
        }
        Problem::Behind | Problem::Filling => {
            "Check that delivery is on, the link's speed, and clickhouse.max_bytes_per_second."
        }
        _ => "`spool inspect` says more.",
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::facts::Facts;
    use crate::status::Overall;

    const NOW_MS: i64 = 1_800_000_000_000;
    const MINUTE_MS: i64 = 60_000;

    /// From a box whose clock says `at_ms`.
    fn report(at_ms: i64, facts: Facts) -> String {
        let pipelines = vec![PipelineStatus::from_files(
            "default",
            Overall::Flowing,
            facts,
        )];
        let status = Status {
            at_ms,
            version: "1".into(),
            pipelines,
            ..Status::default()
        };
        serde_json::to_string(&Report {
            status,
            every_ms: MINUTE_MS as u64,
            ..Report::default()
        })
        .unwrap()
    }

    fn only_box(minutes_ago: i64, report: String) -> Member {
        let run = Run {
            name: "a".into(),
            id: 1,
            first_ms: 0,
            last_ms: NOW_MS - minutes_ago * MINUTE_MS,
        };
        let daemon = daemons(vec![run], NOW_MS).remove(0);
        Fleet::of(vec![(daemon, vec![report])], NOW_MS)
            .boxes
            .remove(0)
    }

    #[test]
    fn a_loss_whose_time_is_not_known_is_news() {
        let lost = Facts {
            expired_rows: 900,
            ..Facts::default()
        };
        assert_eq!(only_box(0, report(0, lost)).problems, [Problem::Losing]);
    }

    #[test]
    fn a_box_whose_clock_says_1970_is_judged_by_ages() {
        let waiting = |minutes: i64| Facts {
            backlog_rows: 1,
            oldest_waiting_at_ms: Some(-minutes * MINUTE_MS),
            ..Facts::default()
        };
        assert_eq!(only_box(0, report(0, waiting(1))).problems, []);
        let behind = only_box(0, report(0, waiting(60)));
        assert_eq!(behind.problems, [Problem::Behind]);
        assert_eq!(
            behind.status.pipelines[0].facts.oldest_waiting_at_ms,
            Some(NOW_MS - 60 * MINUTE_MS)
        );
    }

    #[test]
    fn nothing_is_called_safe_of_a_box_that_is_silent_or_not_understood() {
        let silent = only_box(4, report(0, Facts::default()));
        assert!(silent.silent && !serde_json::to_string(&silent).unwrap().contains("Safe"));
        for text in [
            "",
            "{}",
            r#"{"status":{"pipelines":[{"state":"unheard_of"}]}}"#,
        ] {
            assert_eq!(only_box(0, text.into()).verdict.headline, "Not known.");
        }
    }
}
