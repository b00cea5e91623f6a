//! What a story leaves behind, as `tests/fixtures/format-1/NAME.tar.gz`.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;

use parking_lot::Mutex;
use spool_rig::Value;
use tempfile::TempDir;

use super::recorder;
use super::stories::Story;
use crate::compatibility::{fixtures_dir, is_recording};

pub fn dir() -> PathBuf {
    fixtures_dir().join("format-1")
}

/// Where the story's archive is. With `SPOOL_RECORD`, one that is missing is recorded first.
pub fn path(story: &Story) -> PathBuf {
    static RECORDING: Mutex<()> = Mutex::new(());
    let path = dir().join(format!("{}.tar.gz", story.name));
    let _only_recorder = RECORDING.lock();
    if is_recording() && !path.exists() {
        recorder::record(story).pack(&path);
    }
    path
}

/// An archive's contents, in a temporary directory.
pub struct Unpacked {
    home: TempDir,
}

impl Unpacked {
    pub fn empty() -> Unpacked {
        Unpacked {
            home: TempDir::with_prefix("spool-archive-").unwrap(),
        }
    }

    pub fn of(story: &Story) -> Unpacked {
        let (path, unpacked) = (path(story), Unpacked::empty());
        println!("unpacking {}", path.display());
        let tar = Command::new("tar")
            .arg("-xzf")
            .arg(path)
            .current_dir(unpacked.home.path())
            .status();
        assert!(
            tar.unwrap().success(),
            "cannot unpack the archive of {}",
            story.name
        );
        unpacked
    }

    /// Fails if `path` exists: a release's archive never changes.
    fn pack(&self, path: &Path) {
        let mut tar = Command::new("tar");
        tar.args([
            "--sort=name",
            "--numeric-owner",
            "--owner=0",
            "--group=0",
            "--mtime=@0",
            "-cz",
        ]);
        tar.args([
            "account.json",
            "nats",
            "spool/default",
            "table.tsv",
            "token",
        ]);
        let output = tar.current_dir(self.home.path()).output().unwrap();
        assert!(
            output.status.success(),
            "{}",
            String::from_utf8_lossy(&output.stderr)
        );
        let mut file = File::create_new(path).expect("an archive is never overwritten");
        file.write_all(&output.stdout).unwrap();
    }

    /// The daemon's `spool.dir`.
    pub fn spool_dir(&self) -> PathBuf {
        self.home.path().join("spool")
    }

    pub fn pipeline_dir(&self) -> PathBuf {
        self.spool_dir().join("default")
    }

    /// The store of nats-server 2.9, which later servers can open too.
    pub fn nats_dir(&self) -> PathBuf {
        self.home.path().join("nats")
    }

    /// The rows that the table had.
    pub fn table_file(&self) -> PathBuf {
        self.home.path().join("table.tsv")
    }

    /// The token of the insert whose reply was lost. Empty if there was none.
    pub fn token_file(&self) -> PathBuf {
        self.home.path().join("token")
    }

    /// What the release's `inspect` said of the directory.
    pub fn account_file(&self) -> PathBuf {
        self.home.path().join("account.json")
    }

    pub fn account(&self) -> Value {
        serde_json::from_slice(&fs::read(self.account_file()).unwrap()).unwrap()
    }
}
