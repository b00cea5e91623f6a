//! The loads that take the most memory, and what is left of it afterwards.

use std::time::Duration;

use rustix::process::Signal;
use spool_rig::{Message, Nats, Value};

use crate::Options;
use crate::report::{Report, figure};
use crate::rows::{Published, Shape};
use crate::site::{Site, Table, start_until_ready};
use crate::usage::Usage;

/// Long enough for the daemon to give back what it has freed.
const REST: Duration = Duration::from_secs(6);

struct Case {
    name: &'static str,
    shape: Shape,
    messages: usize,
    pipelines: u64,
    headers: usize,
}

const USUAL: Case = Case {
    name: "As usual",
    shape: Shape::Telemetry,
    messages: 600_000,
    pipelines: 1,
    headers: 0,
};

/// With its subject and headers, it is just within a `max_payload` of so many MiB.
const fn noise(mib: usize) -> Shape {
    Shape::Random((mib << 20) - 1024)
}

const CASES: [Case; 6] = [
    USUAL,
    Case {
        name: "1 MiB of random bytes",
        shape: noise(1),
        messages: 160,
        ..USUAL
    },
    Case {
        name: "8 MiB of random bytes",
        shape: noise(8),
        messages: 20,
        ..USUAL
    },
    Case {
        name: "32 MiB of random bytes",
        shape: noise(32),
        messages: 6,
        ..USUAL
    },
    Case {
        name: "4,000 headers",
        headers: 4000,
        messages: 1000,
        ..USUAL
    },
    Case {
        name: "100 pipelines",
        pipelines: 100,
        messages: 200_000,
        ..USUAL
    },
];

pub fn run(options: &Options) {
    let mut report = Report::new(&["", "Idle before, MiB", "Peak, MiB", "Idle after, MiB"]);
    for case in CASES.iter().filter(|case| options.names_case(case.name)) {
        measure(options, case, &mut report);
    }
    report.print();
}

fn measure(options: &Options, case: &'static Case, report: &mut Report) {
    let nats = Nats::builder().config("max_payload: 32MB").start();
    let site = Site::with(
        nats,
        &options.binary,
        case.pipelines,
        &Value::Null,
        Table::Plain,
    );
    let mut daemon = site.daemon(0..case.pipelines);
    let published = Published::default();
    let publish = |messages: &mut dyn Iterator<Item = Message>| {
        site.nats.publish(published.counting(messages))
    };
    let memory_at_rest = |pid| {
        site.check_table(published.tally());
        std::thread::sleep(REST);
        Usage::of(pid)
    };

    // Idle as a box in service is, with a row behind it in each pipeline.
    publish(
        &mut Shape::Telemetry
            .messages(0, case.pipelines)
            .take(case.pipelines as usize),
    );
    start_until_ready(&mut daemon);
    let before = memory_at_rest(daemon.process().pid());

    // It meets the load as a backlog, which is the worst.
    daemon.process().signal(Signal::STOP);
    let with_headers = |message: Message| {
        (0..case.headers).fold(message, |message, name| {
            message.header(&name.to_string(), "x")
        })
    };
    publish(
        &mut case
            .shape
            .messages(case.pipelines, case.pipelines)
            .take(case.messages)
            .map(with_headers),
    );
    daemon.process().signal(Signal::CONT);
    let after = memory_at_rest(daemon.process().pid());
    report.row(&[
        &case.name,
        &figure(before.memory_mib),
        &figure(after.peak_memory_mib),
        &figure(after.memory_mib),
    ]);
}
