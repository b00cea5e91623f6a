//! What a quiet box costs: four daemons side by side, each on an ext4 image of its own.

use std::thread::sleep;
use std::time::{Duration, Instant};

use spool_rig::{Daemon, Load, Proxy, ScratchDisk, Value, wait_until};

use crate::Options;
use crate::report::{MIB, Report, Samples, Target};
use crate::rows::{self, Published, Shape};
use crate::site::{Site, Table, log_dir};
use crate::usage::Usage;

const ROWS_PER_SECOND: u64 = 4;
const IDLE: usize = 3;
/// For the first segment, the history and the file system's journal to have been written.
const WARM_UP: Duration = Duration::from_secs(12);
/// Long enough for the slowest log to zero ahead once.
const WATCH: Duration = Duration::from_mins(15);

struct EdgeBox {
    daemon: Daemon,
    proxy: Proxy,
    disk: ScratchDisk,
    pipeline: u64,
}

#[derive(Clone, Copy)]
struct Reading {
    usage: Usage,
    device_bytes: u64,
    wire_bytes: u64,
}

impl EdgeBox {
    fn start(site: &Site, pipeline: u64, interval_seconds: Option<u64>) -> Self {
        let (mut daemon, proxy) = (site.daemon([pipeline]), Proxy::before(&site.clickhouse));
        let disk = ScratchDisk::new(2048);
        daemon
            .set("spool.dir", disk.path().join("spool").to_str())
            .set("clickhouse.url", proxy.url());
        if let Some(seconds) = interval_seconds {
            daemon.set("spool.sync_interval", format!("{seconds}s"));
            daemon.set(
                "clickhouse.sink_batch.sink_batch_interval_ms",
                seconds * 1000,
            );
        }
        if pipeline == IDLE as u64 {
            // Its last write is for the rows that settle, which must happen before the watch
            // begins.
            daemon.set("spool.retain", "5s");
        }
        daemon.start();
        Self {
            daemon,
            proxy,
            disk,
            pipeline,
        }
    }

    /// Whatever is still in the page cache is written first, so that it counts where it belongs.
    fn read(&mut self) -> Reading {
        rustix::fs::syncfs(std::fs::File::open(self.disk.path()).expect("open the disk"))
            .expect("sync");
        let usage = Usage::of(self.daemon.process().pid());
        Reading {
            usage,
            device_bytes: self.disk.written_bytes(),
            wire_bytes: self.proxy.traffic().bytes,
        }
    }

    /// The median frame's, which leaves out the first and its notes.
    fn log_bytes_per_row(&self) -> f64 {
        let frames = rows::frames(&log_dir(&self.daemon.dir(), self.pipeline))
            .filter(|frame| frame.count() > 0);
        frames
            .map(|frame| frame.stored_bytes() as f64 / frame.count() as f64)
            .collect::<Samples>()
            .median()
    }
}

pub fn run(options: &Options, report: &mut Report) {
    if !rustix::process::geteuid().is_root() {
        return report.row(&[
            &"At 4 rows a second; idle",
            &"",
            &"",
            &"not measured: mounting needs root",
            &"",
        ]);
    }
    let site = Site::new(&options.binary, 4, &Value::Null, Table::ExactlyOnce);
    let mut boxes = [(0, None), (1, Some(10)), (2, Some(10)), (IDLE as u64, None)]
        .map(|(pipeline, seconds)| EdgeBox::start(&site, pipeline, seconds));
    boxes[2].disk.remount("lazytime");
    let published = Published::default();
    // The last has work once, and then no more.
    let once = Shape::Telemetry.messages(1 << 20, 4).filter(|message| {
        message
            .subject
            .starts_with(&rows::subject_prefix(IDLE as u64))
    });
    site.nats.publish(published.counting(once.take(100)));
    wait_until("the first rows are stored", || site.stored_rows() == 100);
    let load = Load::start(
        &site.nats,
        published.counting(Shape::Telemetry.messages(0, 3)),
        3 * ROWS_PER_SECOND,
    );

    sleep(WARM_UP);
    let (before, started) = (boxes.each_mut().map(EdgeBox::read), Instant::now());
    sleep(options.time.unwrap_or(WATCH));
    let (after, seconds) = (
        boxes.each_mut().map(EdgeBox::read),
        started.elapsed().as_secs_f64(),
    );
    load.stop();
    site.check_table(published.tally());

    let mut value =
        |name: &str, value, unit, target| report.value(name, &Samples::one(value), unit, target);
    let mib_a_day = |bytes: u64| bytes as f64 / MIB / seconds * 86_400.0;
    let written = |index: usize| after[index].device_bytes - before[index].device_bytes;
    value(
        "Memory at 4 rows a second",
        after[0].usage.peak_memory_mib,
        "MiB",
        Target::AtMost(24.0),
    );
    for (index, name, most) in [
        (0, "at 4 rows a second", 1536.0),
        (1, "the same, with 10 s intervals", 200.0),
    ] {
        let sent = after[index].wire_bytes - before[index].wire_bytes;
        value(
            &format!("Written to the device, {name}"),
            mib_a_day(written(index)),
            "MiB a day",
            Target::AtMost(most),
        );
        value(
            "taken in the log",
            boxes[index].log_bytes_per_row(),
            "bytes a row",
            Target::None,
        );
        value(
            "sent to ClickHouse",
            mib_a_day(sent),
            "MiB a day",
            Target::None,
        );
    }
    value(
        "Written to the device, 10 s and `lazytime`",
        mib_a_day(written(2)),
        "MiB a day",
        Target::AtMost(200.0),
    );
    let idle_share = after[IDLE]
        .usage
        .cpu
        .saturating_sub(before[IDLE].usage.cpu)
        .as_secs_f64()
        / seconds;
    value(
        "Idle, written to the device",
        written(IDLE) as f64,
        "bytes",
        Target::AtMost(0.0),
    );
    value(
        "Idle, CPU",
        idle_share * 100.0,
        "% of a core",
        Target::AtMost(0.5),
    );
}
