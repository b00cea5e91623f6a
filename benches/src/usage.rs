//! What a process uses, as the kernel counts it.

use std::fs;
use std::time::Duration;

#[derive(Clone, Copy, Default)]
pub struct Usage {
    pub cpu: Duration,
    pub memory_mib: f64,
    pub peak_memory_mib: f64,
    pub open_files: usize,
}

impl Usage {
    pub fn of(pid: u32) -> Self {
        let status = fs::read_to_string(format!("/proc/{pid}/status")).expect("the process runs");
        let mib = |name| kib(&status, name) / 1024.0;
        Self {
            cpu: cpu(pid),
            memory_mib: mib("VmRSS"),
            peak_memory_mib: mib("VmHWM"),
            open_files: open_files(pid),
        }
    }
}

/// `None` once the process has ended.
pub fn peak_memory_mib(pid: u32) -> Option<f64> {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    field(&status, "VmHWM").map(|_| kib(&status, "VmHWM") / 1024.0)
}

pub fn open_files(pid: u32) -> usize {
    fs::read_dir(format!("/proc/{pid}/fd"))
        .expect("the process runs")
        .count()
}

/// User and system time. The threads' own counts are finer; the process's also has the threads and
/// children that have ended.
fn cpu(pid: u32) -> Duration {
    const TICK: Duration = Duration::from_millis(10);
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).expect("the process runs");
    let fields = stat.rsplit(") ").next().unwrap_or_default().split(' ');
    let ticks: u32 = fields
        .skip(11)
        .take(4)
        .map(|field| field.parse::<u32>().expect("a count"))
        .sum();
    let threads = fs::read_dir(format!("/proc/{pid}/task"))
        .expect("the process runs")
        .flatten();
    let ran_ns = |thread: fs::DirEntry| {
        fs::read_to_string(thread.path().join("schedstat"))
            .ok()?
            .split(' ')
            .next()?
            .parse::<u64>()
            .ok()
    };
    Duration::from_nanos(threads.filter_map(ran_ns).sum()).max(TICK * ticks)
}

/// The value on the line `name: value` of a file in /proc.
pub fn field<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    text.lines().find_map(|line| {
        Some(
            line.strip_prefix(name)?
                .trim_start()
                .strip_prefix(':')?
                .trim(),
        )
    })
}

fn kib(text: &str, name: &str) -> f64 {
    field(text, name)
        .and_then(|value| value.strip_suffix(" kB")?.parse().ok())
        .expect("a size in kB")
}

pub fn machine() -> String {
    let read = |path| fs::read_to_string(path).expect("the benchmarks need Linux");
    format!(
        "{} cores of {}, {:.0} GiB of memory. Medians, with the least and the most in brackets.",
        std::thread::available_parallelism().map_or(1, usize::from),
        field(&read("/proc/cpuinfo"), "model name").unwrap_or(std::env::consts::ARCH),
        kib(&read("/proc/meminfo"), "MemTotal") / f64::from(1 << 20),
    )
}
