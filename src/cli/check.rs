//! `spool check`: tries everything that `run` will need, and stores nothing.

use std::collections::BTreeSet;
use std::fmt::Write;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use bytesize::ByteSize;
use serde::Serialize;
use spool_wal::{FileSystem, Reader};
use tokio::runtime::Handle;

use super::target::Pipelines;
use super::trial::Trial;
use super::{Outcome, sample};
use crate::clickhouse::{Client, Level, Server, Statement, Table};
use crate::config::{self, Config, OnFull};
use crate::event::Finding;
use crate::pipeline::{self, Budget};
use crate::{fleet, intake, jetstream, memory, status};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    pipelines: Pipelines,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Default, Serialize)]
struct Report {
    name: String,
    /// `None` if no table could be read.
    guarantee: Option<Level>,
    checks: Vec<Check>,
}

#[derive(Serialize)]
struct Check {
    part: &'static str,
    result: Grade,
    message: String,
    fix: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Grade {
    Ok,
    Note,
    /// Rows are at risk, but it runs.
    Warning,
    /// It would not deliver.
    Error,
}

impl Report {
    fn add(&mut self, part: &'static str, result: Grade, message: String, fix: Option<String>) {
        self.checks.push(Check {
            part,
            result,
            message,
            fix,
        });
    }

    fn add_findings(&mut self, part: &'static str, findings: Vec<Finding>) {
        for Finding {
            warning,
            message,
            fix,
        } in findings
        {
            self.add(
                part,
                if warning { Grade::Warning } else { Grade::Note },
                message,
                fix,
            );
        }
    }

    fn text(&self) -> String {
        let mut text = format!(
            "{}: {}\n",
            self.name,
            self.guarantee.map_or("no guarantee known", Level::name)
        );
        for Check {
            part,
            result,
            message,
            fix,
        } in &self.checks
        {
            let result = ["ok", "note", "WARNING", "ERROR"][*result as usize];
            let _ = writeln!(
                text,
                "  {result:<8}{part:<11}{}",
                status::printable(message)
            );
            for line in fix.iter().flat_map(|fix| fix.lines()) {
                let _ = writeln!(text, "{:21}{}", "", status::printable(line));
            }
        }
        text
    }
}

pub fn run(args: &Args) -> anyhow::Result<Outcome> {
    let ((config, chosen), runtime) = (args.pipelines.load()?, super::runtime()?);
    let mut reports = Vec::new();
    for pipeline in &chosen {
        let mut report = Report {
            name: pipeline.name.clone(),
            ..Report::default()
        };
        config
            .notices
            .iter()
            .for_each(|notice| report.add("config", Grade::Note, notice.clone(), None));
        report.add_findings("config", pipeline::doubling_pipelines(&config, pipeline));
        report.add_findings(
            "config",
            Vec::from_iter(pipeline::former_name(&config, pipeline)),
        );
        check_disk(&config, pipeline, &mut report);
        if let Err(error) = check_nats(&config, pipeline, &mut report) {
            report.add("nats", Grade::Error, error.message, error.fix);
        }
        check_clickhouse(pipeline, runtime.handle(), &mut report);
        if let Some(fleet) = config.fleet.as_ref().filter(|_| reports.is_empty()) {
            check_fleet(fleet, runtime.handle(), &mut report);
        }
        reports.push(report);
    }
    match args.json {
        true => status::print_json(&serde_json::json!({"pipelines": reports}))?,
        false => status::print(
            reports
                .iter()
                .map(Report::text)
                .collect::<Vec<_>>()
                .join("\n")
                .trim_end(),
        )?,
    }
    Ok(Outcome::wrong_if(
        reports
            .iter()
            .flat_map(|report| &report.checks)
            .any(|check| check.result == Grade::Error),
    ))
}

/// For a server that has not answered. The error has no fix, since the daemon would just try again.
fn check_the_link(key: &str) -> String {
    format!("Check that the server is up, and that {key} has its address and port.")
}

/// Rows flow without reports, so trouble here is a warning.
fn check_fleet(config: &config::Fleet, runtime: &Handle, report: &mut Report) {
    let table = fleet::StatusTable::new(&config.server, runtime.clone());
    match table.try_insert() {
        Ok(()) => report.add(
            "fleet",
            Grade::Ok,
            format!("this box can report to {} as {}", table.name(), config.name),
            None,
        ),
        Err(error) => report.add(
            "fleet",
            Grade::Warning,
            format!("this box cannot report: {error}"),
            error.fix,
        ),
    }
}

fn nearest_existing(dir: &Path) -> &Path {
    dir.ancestors()
        .find(|dir| dir.exists())
        .unwrap_or(Path::new("."))
}

/// What endangers rows about the place of the spool.
pub fn disk_findings(config: &Config) -> Vec<Finding> {
    const TMPFS: u32 = 0x0102_1994;
    const RAMFS: u32 = 0x8584_58f6;
    let dir = nearest_existing(&config.dir);
    let (Ok(disk), Some(free)) = (rustix::fs::statfs(dir), crate::status::free_bytes(dir)) else {
        return Vec::new();
    };
    let warn = |message, fix: &str| Finding {
        warning: true,
        message,
        fix: Some(fix.into()),
    };
    let mut findings = Vec::new();
    if [TMPFS, RAMFS].contains(&(disk.f_type as u32)) {
        findings.push(warn(
            format!(
                "{} is in memory (tmpfs), so a reboot loses every waiting row",
                config.dir.display()
            ),
            "Set spool.dir to a directory on a disk.",
        ));
    }
    let unused = |pipeline: &config::Pipeline| {
        pipeline
            .share_bytes
            .saturating_sub(pipeline::disk_bytes(&pipeline.dir))
    };
    let wanted: u64 = config.pipelines.iter().map(unused).sum();
    if free < wanted {
        findings.push(warn(
            format!(
                "the disk has {} free, and spool.max_size allows {} more",
                ByteSize(free),
                ByteSize(wanted)
            ),
            "Free some space, or lower spool.max_size.",
        ));
    }
    findings
}

fn check_disk(config: &Config, pipeline: &config::Pipeline, report: &mut Report) {
    use rustix::fs::{Access, access};
    let (dir, existing) = (pipeline.dir.display(), nearest_existing(&pipeline.dir));
    let fix = Some("Give spool's user that directory, or set another spool.dir.".to_owned());
    match (
        access(existing, Access::WRITE_OK | Access::EXEC_OK),
        pipeline::read_facts(&pipeline.dir),
    ) {
        (Err(error), _) => report.add(
            "disk",
            Grade::Error,
            format!("cannot write in {}: {error}", existing.display()),
            fix,
        ),
        (_, Err(error)) => {
            let fix = "Check that spool's user may read it. For an input/output error, see dmesg.";
            report.add(
                "disk",
                Grade::Error,
                format!("{error:#}"),
                Some(fix.to_owned()),
            )
        }
        (_, Ok(facts)) => {
            let (used, share) = (ByteSize(facts.disk_bytes), ByteSize(pipeline.share_bytes));
            let message = format!(
                "{dir} uses {used} of {share}; {} waiting",
                status::count(facts.backlog_rows, "row")
            );
            let log = Budget::of(config, pipeline).log;
            if facts.backlog_rows > 0
                && facts.backlog_disk_bytes + log.segment_bytes > log.max_bytes
            {
                let then = match pipeline.on_full {
                    OnFull::Block => "new messages stay in JetStream",
                    OnFull::DropOldest => "the oldest rows are dropped",
                };
                let fix = "Get delivery going, or raise spool.max_size. `spool inspect` says why rows wait.";
                report.add(
                    "disk",
                    Grade::Warning,
                    format!("the spool is full, so {then}: {message}"),
                    Some(fix.into()),
                );
            } else {
                report.add("disk", Grade::Ok, message, None);
            }
        }
    }
    report.add_findings("disk", disk_findings(config));
    for (name, facts) in pipeline::orphans(config) {
        let message = format!(
            "pipeline {name} is not in the config, and holds {}",
            status::count(facts.backlog_rows + facts.dead_rows, "row")
        );
        report.add(
            "disk",
            Grade::Warning,
            message,
            Some("Put it back into the config until it has drained.".into()),
        );
    }
}

fn check_nats(
    config: &Config,
    pipeline: &config::Pipeline,
    report: &mut Report,
) -> jetstream::Result<()> {
    let nats = &pipeline.nats;
    let mut link = jetstream::connector(nats)().map_err(|mut error| {
        error.fix.get_or_insert_with(|| check_the_link("nats.url"));
        error
    })?;
    let stream = link.existing_stream(&nats.stream)?;
    let consumer = link.consumer(&nats.stream, &nats.consumer)?;
    let waiting = consumer.as_ref().map_or("will be created".into(), |info| {
        format!(
            "has {} pending",
            status::number(info.num_pending + info.num_ack_pending)
        )
    });
    let message = format!(
        "stream {} holds {}; consumer {} {waiting}",
        nats.stream,
        status::count(stream.state.messages, "message"),
        nats.consumer
    );
    report.add("nats", Grade::Ok, message, None);
    report.add_findings(
        "nats",
        intake::findings(
            nats,
            &stream,
            link.server(),
            Budget::of(config, pipeline).log.max_bytes,
        ),
    );
    let largest_bytes = stream
        .config
        .largest_message_bytes(link.server().max_payload_bytes);
    report.add_findings(
        "nats",
        Vec::from_iter(memory::finding(largest_bytes, memory::box_bytes())),
    );
    report.add_findings(
        "nats",
        intake::unmatched_subjects(&mut *link, nats, &stream)?,
    );
    // A log that cannot be read has been reported with the disk.
    let id = intake::JournalState::read(&mut Reader::new(Arc::new(FileSystem), &pipeline.dir))
        .map_or(0, |state| state.id);
    let place = pipeline::place(pipeline);
    let findings =
        intake::check_consumer(&mut *link, nats, &stream, consumer.as_ref(), (id, &place))?;
    report.add_findings("nats", findings);
    Ok(())
}

/// Says what stands behind one URL, and whether `retain` is long enough for it.
fn check_servers(client: &Client, statement: &Statement, retain: Duration, report: &mut Report) {
    /// Behind a balancer, each may reach another server.
    const PULSES: usize = 8;
    /// Linux writes a part out within about 35 s.
    const FOR_ONE_SERVER: Duration = Duration::from_mins(1);
    /// A replica can show a part for 300 s that it then takes back.
    const FOR_REPLICAS: Duration = Duration::from_mins(6);

    let hosts = BTreeSet::from_iter(
        (0..PULSES)
            .filter_map(|_| client.pulse().ok())
            .map(|pulse| pulse.host),
    );
    let found = match (hosts.len(), statement.replicated) {
        (..2, false) => "one server".to_owned(),
        (..2, true) => "a replica of a replicated table".to_owned(),
        (hosts, true) => format!("a balancer before {hosts} replicas or more"),
        (hosts, false) => format!("a balancer before {hosts} servers or more"),
    };
    report.add(
        "clickhouse",
        Grade::Ok,
        format!("{} is {found}", client.url()),
        None,
    );
    if hosts.len() > 1 && !statement.can_look() {
        let message =
            "behind a balancer, spool cannot tell which server took rows that it cannot look for";
        let fix = "Raise the table to exactly-once, or list the servers in clickhouse.url.";
        report.add(
            "clickhouse",
            Grade::Warning,
            message.into(),
            Some(fix.into()),
        );
    }
    let needed = if statement.replicated {
        FOR_REPLICAS
    } else {
        FOR_ONE_SERVER
    };
    if retain < needed {
        let [retain, needed] = [retain, needed].map(humantime::format_duration);
        let message = format!(
            "spool.retain is {retain}, and ClickHouse can take rows back for longer than that"
        );
        report.add(
            "clickhouse",
            Grade::Warning,
            message,
            Some(format!("Set spool.retain to {needed} or more.")),
        );
    }
}

/// Tries the mapping on the stream's last messages. What keeps it from that is no finding of its
/// own.
fn check_rows(pipeline: &config::Pipeline, client: &Client, table: &Table, report: &mut Report) {
    const MESSAGES: usize = 20;

    if report
        .checks
        .iter()
        .any(|check| check.part == "nats" && check.result == Grade::Error)
    {
        return;
    }
    let nats = &pipeline.nats;
    let messages = jetstream::connector(nats)()
        .and_then(|mut link| sample::newest(&mut *link, nats, MESSAGES));
    match messages
        .map_err(Into::into)
        .and_then(|messages| Trial::run(pipeline, client, table, &messages))
    {
        Ok(Trial { messages: 0, .. }) => {}
        Ok(trial) if trial.findings().is_empty() => {
            let (messages, rows) = (
                status::count(trial.messages, "message"),
                status::count(trial.table_rows, "row"),
            );
            report.add(
                "rows",
                Grade::Ok,
                format!("the last {messages} would become {rows}"),
                None,
            );
        }
        Ok(trial) => report.add_findings("rows", trial.findings()),
        Err(error) => report.add(
            "rows",
            Grade::Note,
            format!("no message could be tried: {error}"),
            None,
        ),
    }
}

fn check_clickhouse(pipeline: &config::Pipeline, runtime: &Handle, report: &mut Report) {
    const PART: &str = "clickhouse";
    let config = &pipeline.clickhouse;
    if !config.enabled {
        return report.add(
            PART,
            Grade::Note,
            "switched off: rows are only spooled".into(),
            None,
        );
    }
    let mut first_home = None;
    for client in Client::new(config, runtime.clone()) {
        let table = match client.pulse().and_then(|_| client.describe()) {
            Ok(table) => table,
            Err(error) => {
                let advice = error
                    .code
                    .is_none()
                    .then(|| check_the_link("clickhouse.url"));
                report.add(PART, Grade::Error, error.message, error.fix.or(advice));
                continue;
            }
        };
        if first_home.is_none() {
            check_rows(pipeline, &client, &table, report);
        }
        let statement = &table.statement;
        let message = format!(
            "{}.{} at {} is {}",
            statement.database,
            statement.table,
            client.url(),
            statement.level.name()
        );
        report.add(PART, Grade::Ok, message, None);
        check_servers(&client, statement, pipeline.retain, report);
        report.add_findings(PART, table.findings.clone());
        report.guarantee = Some(
            report
                .guarantee
                .map_or(statement.level, |level| level.min(statement.level)),
        );
        if *first_home.get_or_insert_with(|| statement.home.clone()) != statement.home {
            let message = format!(
                "{} does not share the first server's table, so a failover splits the rows between them",
                client.url()
            );
            report.add(
                PART,
                Grade::Warning,
                message,
                Some("List only replicas of one replicated table.".into()),
            );
        }
    }
}
