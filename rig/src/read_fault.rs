//! A disk that answers the daemon's reads with EIO, by way of a preloaded library.

use std::fs;
use std::ops::Range;
use std::path::PathBuf;
use std::process::Command;

use tempfile::TempDir;

use crate::{Daemon, scratch_dir, wait_until};

/// Touches only the daemon and its commands. The test itself can still read every file.
pub struct ReadFault {
    home: TempDir,
}

impl ReadFault {
    /// Takes effect from the daemon's next start. No read fails yet.
    #[track_caller]
    pub fn under(daemon: &mut Daemon) -> ReadFault {
        let fault = ReadFault {
            home: scratch_dir("read-fault"),
        };
        let (source, library) = (fault.path("read_fault.c"), fault.path("read_fault.so"));
        fs::write(&source, include_str!("read_fault.c")).expect("write the source");
        let mut compiler = Command::new("cc");
        compiler
            .args(["-shared", "-fPIC", "-o"])
            .args([&library, &source])
            .arg("-ldl");
        let output = compiler.output().expect("run cc");
        assert!(
            output.status.success(),
            "cc failed: {}",
            String::from_utf8_lossy(&output.stderr)
        );

        daemon.env("LD_PRELOAD", library);
        daemon.env("READ_FAULT_CONTROL", fault.path("control"));
        daemon.env("READ_FAULT_TALLY", fault.path("tally"));
        fault
    }

    /// No file whose path ends in `suffix` can be read, and no such directory can be listed.
    pub fn fail(&self, suffix: &str) {
        self.fail_within(suffix, 0..i64::MAX as u64);
    }

    /// Only these bytes of such files cannot be read. Replaces any earlier fault.
    pub fn fail_within(&self, suffix: &str, bytes: Range<u64>) {
        fs::write(self.path("tally"), "").expect("clear the tally");
        // The rename keeps the library from seeing half an order.
        let draft = self.path("draft");
        fs::write(&draft, format!("{} {} {suffix}", bytes.start, bytes.end))
            .expect("write the order");
        fs::rename(draft, self.path("control")).expect("give the order");
    }

    /// Every read works again.
    pub fn end(&self) {
        fs::remove_file(self.path("control")).expect("a fault has begun");
    }

    /// Waits until `count` further calls have failed.
    #[track_caller]
    pub fn wait_for_failures(&self, count: u64) {
        let failures = || {
            fs::metadata(self.path("tally"))
                .expect("a fault has begun")
                .len()
        };
        let before = failures();
        wait_until(&format!("{count} more reads have failed"), || {
            failures() >= before + count
        });
    }

    fn path(&self, name: &str) -> PathBuf {
        self.home.path().join(name)
    }
}
