//! Everything that can happen to a run.

use std::path::{Path, PathBuf};

use spool_wal::simulation::Fault;

use super::clickhouse::{LONGEST_INSERT, Obstacle};
use super::daemon::DIR;
use super::stage::Stage;
use super::world::World;
use crate::flusher::{Request, Snapshot};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Mishap {
    PowerCut,
    CrashAtDisk,
    CrashAtServer,
    CleanStop,
    DiskError,
    DiskFull,
    StrayFile,
    SegmentDamage,
    /// Damage beyond what the checkpoint names, which looks like a write that never finished.
    TailDamage,
    /// The same twice, or before the checkpoint names anything.
    UntraceableDamage,
    CheckpointDamage,

    NatsKill,
    NatsPowerCut,
    NatsRestore,
    Expiry,
    ConsumerMeddling,

    ClickHouseRestart,
    ClickHousePowerCut,
    TokensForgotten,
    Obstacle,
    IdentityAdded,
    StrictnessChanged,

    RetryDead,
    DropDead,
    Skip,
}

impl Mishap {
    /// Each run leaves most kinds out, so that the rest strike often enough to meet each other.
    pub fn some(stage: &Stage) -> Vec<Self> {
        use Mishap::*;
        let common = [PowerCut, CrashAtServer, DiskError, NatsKill, NatsPowerCut, ClickHousePowerCut];
        let rare = [
            CleanStop,
            DiskFull,
            StrayFile,
            NatsRestore,
            Expiry,
            ConsumerMeddling,
            ClickHouseRestart,
            TokensForgotten,
            Obstacle,
            IdentityAdded,
            StrictnessChanged,
            RetryDead,
            DropDead,
            Skip,
        ];
        let mut kinds = vec![CrashAtDisk];
        kinds.extend(common.into_iter().filter(|_| stage.one_in(2)));
        kinds.extend(rare.into_iter().filter(|_| stage.one_in(4)));
        // Never both: only the checkpoint can tell that a segment is gone.
        kinds.extend(stage.pick(&[None, None, None, None, Some(SegmentDamage), Some(CheckpointDamage)]));
        kinds
    }
}

impl World {
    pub fn strike(&mut self, mishap: Mishap) {
        let stage = self.stage.clone();
        stage.tell(format_args!("FAULT {mishap:?}"));
        self.happened.insert(mishap);
        let server = stage.roll(..self.setup.shape.replicas as u64) as usize;
        match mishap {
            Mishap::PowerCut => self.cut_power(),
            Mishap::CrashAtDisk => stage.disk.fail(stage.roll(1..25), Fault::Crash),
            Mishap::CrashAtServer => stage.light_fuse(stage.roll(1..15)),
            Mishap::CleanStop => {
                if let Some(mut daemon) = self.daemon.take() {
                    daemon.intake.stop();
                    daemon.flusher.stop();
                }
            }
            Mishap::DiskError => {
                stage.disk.fail(stage.roll(1..25), stage.pick(&[Fault::Once, Fault::Lasting]))
            }
            Mishap::DiskFull => stage.disk.set_full(true),
            Mishap::StrayFile => {
                let name = stage.pick(&["notes.txt", "copy.seg", "checkpoint.bak"]);
                stage.disk.tamper(&Path::new(DIR).join(name), Some(vec![7; 100]));
            }
            Mishap::SegmentDamage => {
                let is_segment = |path: &PathBuf| {
                    path.parent() == Some(Path::new(DIR)) && path.extension().is_some_and(|end| end == "seg")
                };
                let segments = Vec::from_iter(stage.disk.paths().into_iter().filter(is_segment));
                if !segments.is_empty() {
                    let index = stage.roll(..segments.len() as u64) as usize;
                    self.damage(&segments[index]);
                    // The newest may have been an unfinished one, which the power cut has taken.
                    if index + 2 >= segments.len() {
                        self.note_tail_damage();
                    }
                }
            }
            Mishap::TailDamage | Mishap::UntraceableDamage => unreachable!("kinds of damage to a segment"),
            Mishap::CheckpointDamage => self.damage(&Path::new(DIR).join("checkpoint")),

            Mishap::NatsKill => self.nats().kill(),
            Mishap::NatsPowerCut => self.nats().cut_power(stage.one_in(2)),
            Mishap::NatsRestore => self.nats().restore(),
            Mishap::Expiry => self.nats().expire(),
            Mishap::ConsumerMeddling => self.nats().meddle(),

            Mishap::ClickHouseRestart => self.clickhouse().restart(server),
            Mishap::ClickHousePowerCut => self.clickhouse().cut_power(server),
            Mishap::TokensForgotten => self.clickhouse().forget_tokens(),
            Mishap::Obstacle => {
                let obstacles = [Obstacle::Refusal, Obstacle::Impostor, Obstacle::FailingView];
                self.clickhouse().obstacle = Some(stage.pick(&obstacles));
            }
            Mishap::IdentityAdded => self.clickhouse().shape.has_identity = self.setup.shape.has_window,
            Mishap::StrictnessChanged => self.clickhouse().shape.is_strict ^= true,

            Mishap::RetryDead | Mishap::DropDead | Mishap::Skip => self.ask(mishap),
        }
    }

    /// Ends the faults that last.
    pub fn mend(&mut self) {
        self.stage.disk.set_full(false);
        if self.stage.disk.struck() == Some(Fault::Lasting) {
            self.stage.disk.mend();
        }
        self.clickhouse().obstacle = None;
    }

    /// The page cache hides decay until the next boot, which no abandoned insert outlasts.
    fn damage(&mut self, path: &Path) {
        self.cut_power();
        self.stage.pass(LONGEST_INSERT);
        let Some(mut bytes) = self.stage.disk.contents(path).filter(|bytes| !bytes.is_empty()) else {
            return;
        };
        let used = bytes.iter().rposition(|byte| *byte != 0).unwrap_or(0);
        let (at, kind) = (self.stage.roll(..=used as u64) as usize, self.stage.roll(..5));
        self.stage.tell(format_args!("damage of kind {kind} to {} at {at} of {used}", path.display()));
        match kind {
            0 => return self.stage.disk.tamper(path, None),
            1 => bytes.truncate(at),
            2 => bytes[at..].fill(0),
            _ => bytes[at] ^= 0x40,
        }
        self.stage.disk.tamper(path, Some(bytes));
    }

    fn note_tail_damage(&mut self) {
        let ledger = Snapshot::read_ledger(&*self.stage.disk, Path::new(DIR)).unwrap();
        if !self.happened.insert(Mishap::TailDamage) || ledger.is_none_or(|ledger| ledger.tail.end.0 == 0) {
            self.happened.insert(Mishap::UntraceableDamage);
        }
    }

    fn ask(&mut self, mishap: Mishap) {
        let Some(ledger) = self.daemon.as_ref().and_then(|daemon| daemon.flusher.ledger()) else { return };
        let until = ledger.dead.tail.end;
        let paused = ledger.plan.as_ref().filter(|_| ledger.is_paused_on_plan);
        let request = match mishap {
            Mishap::RetryDead => Some(Request::RetryDead { until }),
            Mishap::DropDead => Some(Request::DropDead { until }),
            _ => paused.map(|plan| Request::Skip { token: plan.token }),
        };
        self.request = self.request.take().or(request);
    }
}
