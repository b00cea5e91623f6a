//! The fleet as its last reports show it. Its JSON is `spool fleet --json`.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};

use jiff::Timestamp;
use serde::Serialize;

use super::problem::{self, INTERVALS, Problem};
use super::report::Report;
use super::table::{FORGOTTEN, Run, StatusTable};
use crate::clickhouse::Error;
use crate::status::{self, PipelineStatus, Status, Tone, Verdict};

/// The last report of a daemon that was killed may land a moment after its successor's first.
const OVERLAP_MS: i64 = 1_000;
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
        let runs = present_runs(runs);
        let mut reports = HashMap::<_, Vec<_>>::new();
        for (run, report) in table.last_reports(&runs)? {
            reports.entry(run).or_default().push(report);
        }
        let reports = runs.into_iter().map(|run| {
            let own = reports.remove(&(run.name.clone(), run.id)).unwrap_or_default();
            (run, own)
        });
        Ok(Self::of(reports.collect(), now_ms))
    }

    /// Each run comes with the text of its last reports. Those of one name stand together, newest first.
    fn of(runs: Vec<(Run, Vec<String>)>, now_ms: i64) -> Self {
        let mut boxes = Vec::new();
        for namesakes in runs.chunk_by(|(one, _), (other, _)| one.name == other.name) {
            let members =
                namesakes.iter().map(|(run, reports)| (run.first_ms, Member::of(run, reports, now_ms)));
            let mut members = Vec::from_iter(members);
            // A namesake that has fallen silent may as well have been renamed.
            let mut is_newest = true;
            members.retain(|(_, member)| std::mem::take(&mut is_newest) || !member.silent);
            members.sort_by_key(|(first_ms, _)| *first_ms);
            let hosts = Vec::from_iter(members.iter().map(|(_, member)| member.status.host.clone()));
            for (index, (_, mut member)) in members.into_iter().enumerate() {
                member.place_in_name = index + 1;
                if hosts.len() > 1 {
                    let what = format!(
                        "{} boxes report under this name, from {}.",
                        hosts.len(),
                        hosts.join(" and ")
                    );
                    member.add(
                        Problem::SharedName,
                        &what,
                        "Give each its own fleet.box, and run `spool reload` there.",
                    );
                }
                boxes.push(member);
            }
        }
        mark_odd_ones(&mut boxes);
        // `None` would sort first.
        let rank = |member: &Member| {
            (member.problems.is_empty(), member.problems.first().copied(), Reverse(member.verdict.tone))
        };
        boxes.sort_by(|one, other| (rank(one), &one.name).cmp(&(rank(other), &other.name)));
        Self { at_ms: now_ms, boxes }
    }

    pub fn needs_a_person(&self) -> bool {
        self.boxes.iter().any(|member| member.verdict.tone == Tone::Bad)
    }
}

/// Of each name the newest run, and those that have reported beside it. A forgotten box has none.
fn present_runs(newest_first: Vec<Run>) -> Vec<Run> {
    let mut by_name = BTreeMap::<String, Vec<Run>>::new();
    for run in newest_first {
        by_name.entry(run.name.clone()).or_default().push(run);
    }
    let mut present = Vec::new();
    for runs in by_name.into_values() {
        let mut kept: Vec<Run> = Vec::new();
        for run in runs.into_iter().take_while(|run| run.id != FORGOTTEN) {
            if kept.iter().all(|newer| run.last_ms > newer.first_ms.saturating_add(OVERLAP_MS)) {
                kept.push(run);
            }
        }
        present.extend(kept);
    }
    present
}

fn mark_odd_ones(boxes: &mut [Member]) {
    let version: fn(&Member) -> Option<&str> =
        |member| Some(&*member.status.version).filter(|text| !text.is_empty());
    let hash: fn(&Member) -> Option<&str> = |member| Some(&member.status.config.as_ref()?.hash);
    let kinds = [
        (Problem::OtherVersion, version, "version", "Install the release that the others run."),
        (Problem::OtherConfig, hash, "config", "Compare its config file with another box's."),
    ];
    for (problem, value_of, noun, next) in kinds {
        let mut counts = HashMap::<&str, usize>::new();
        boxes.iter().filter_map(value_of).for_each(|value| *counts.entry(value).or_default() += 1);
        let Some((usual, _)) = counts.into_iter().find(|(_, count)| count * 2 > boxes.len()) else {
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
    fn of(run: &Run, texts: &[String], now_ms: i64) -> Self {
        let mut reports =
            Vec::from_iter(texts.iter().filter_map(|text| serde_json::from_str::<Report>(text).ok()));
        reports.retain(|report| !report.status.pipelines.is_empty());
        reports.iter_mut().for_each(|report| report.set_clock(run.last_ms));
        let first = reports.first().cloned().unwrap_or_default();
        let every_ms = if first.every_ms == 0 { USUAL_INTERVAL_MS } else { first.every_ms };
        let quiet_ms = u64::try_from(now_ms.saturating_sub(run.last_ms)).unwrap_or(0);
        let mut member = Self {
            name: run.name.clone(),
            silent: quiet_ms > every_ms.saturating_mul(INTERVALS),
            last_seen: Timestamp::from_millisecond(run.last_ms).unwrap_or_default(),
            every_ms,
            labels: first.labels,
            problems: Vec::new(),
            verdict: Verdict { headline: "Safe.".into(), ..Verdict::default() },
            status: Status { pipelines: Vec::new(), ..first.status },
            place_in_name: 1,
        };
        member.add_pipelines(&reports);
        if reports.is_empty() || reports.len() < texts.len() {
            let what = "Its report cannot be read: it may be of a later release.";
            member.add(Problem::Unknown, what, "Run `spool fleet` from the newest release that any box has.");
        }
        if let Some((what, next)) = member.status.config.as_ref().and_then(|config| config.trouble()) {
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
                let mut pipeline = PipelineStatus { counters: report.counters.clone(), ..pipeline.clone() };
                // Worded again for its times, unless the box has seen trouble that this release does not know.
                let verdict = Verdict::of(&pipeline, report.status.at_ms);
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
                let name = if is_alone { String::new() } else { format!("{}: ", pipeline.name) };
                self.say(&format!("{name}{}", verdict.detail));
                verdict.next.iter().for_each(|step| self.advise(step));
            }
            if let Some(finding) = pipeline.findings.first().filter(|_| problems.is_empty() && index == 0) {
                self.say(&format!("Warning: {}.", finding.message.trim_end_matches('.')));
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
        let lead = format!("No report for {}, since {since}.", status::duration(quiet_seconds));
        let next = "Check the box's power, its link to ClickHouse and its daemon. If it is retired, run `spool fleet --forget` with its name.";
        let pipelines = self.status.pipelines.iter_mut().map(|pipeline| &mut pipeline.verdict);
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
            self.verdict.detail = format!("{what} {}", self.verdict.detail).trim_end().to_owned();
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
        self.verdict.detail = format!("{} {sentences}", self.verdict.detail).trim_start().to_owned();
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

    fn run(name: &str, id: u64, minutes_ago: [i64; 2]) -> Run {
        let [first_ms, last_ms] = minutes_ago.map(|minutes| NOW_MS - minutes * MINUTE_MS);
        Run { name: name.into(), id, first_ms, last_ms }
    }

    /// From a box whose clock says `at_ms`.
    fn report(at_ms: i64, facts: Facts) -> String {
        let pipelines = vec![PipelineStatus::from_files("default", Overall::Flowing, facts)];
        let status = Status { at_ms, version: "1".into(), pipelines, ..Status::default() };
        serde_json::to_string(&Report { status, every_ms: MINUTE_MS as u64, ..Report::default() }).unwrap()
    }

    fn only_box(minutes_ago: i64, report: String) -> Member {
        Fleet::of(vec![(run("a", 1, [99, minutes_ago]), vec![report])], NOW_MS).boxes.remove(0)
    }

    #[test]
    fn a_restart_is_one_box_and_two_that_report_side_by_side_are_two() {
        let ids = |runs: Vec<Run>| Vec::from_iter(present_runs(runs).iter().map(|run| run.id));
        assert_eq!(ids(vec![run("a", 2, [5, 0]), run("a", 1, [60, 6])]), [2]);
        assert_eq!(ids(vec![run("a", 3, [5, 0]), run("a", 2, [60, 1]), run("a", 1, [60, 6])]), [3, 2]);
    }

    #[test]
    fn a_forgotten_box_is_back_when_it_reports() {
        assert_eq!(present_runs(vec![run("a", FORGOTTEN, [1, 1]), run("a", 1, [60, 6])]), []);
        assert_eq!(present_runs(vec![run("a", 1, [60, 0]), run("a", FORGOTTEN, [1, 1])]).len(), 1);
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
        assert_eq!(behind.status.pipelines[0].facts.oldest_waiting_at_ms, Some(NOW_MS - 60 * MINUTE_MS));
    }

    #[test]
    fn nothing_is_called_safe_of_a_box_that_is_silent_or_not_understood() {
        let silent = only_box(4, report(0, Facts::default()));
        assert!(silent.silent && !serde_json::to_string(&silent).unwrap().contains("Safe"));
        for text in ["", "{}", r#"{"status":{"pipelines":[{"state":"unheard_of"}]}}"#] {
            assert_eq!(only_box(0, text.into()).verdict.headline, "Not known.");
        }
    }
}
