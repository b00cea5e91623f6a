//! Everything that can happen to a run.

use std::path::Path;

use spool_wal::simulation::{Fault, ReadFault};

use super::clickhouse::{Obstacle, Shape};
use super::stage::{DIR, Stage};
use super::world::World;
use crate::clickhouse::Level;
use crate::flusher::Request;

/// Lists each kind once, with the one in how many runs that it is possible in.
macro_rules! mishaps {
    ($($(#[$doc:meta])* $name:ident: $one_in:literal,)+) => {
        #[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
        pub enum Mishap {
            $($(#[$doc])* $name,)+
        }

        const CHANCES: &[(Mishap, u64)] = &[$((Mishap::$name, $one_in),)+];
    };
}

mishaps! {
    PowerCut: 2,
    CrashAtDisk: 1,
    CrashAtServer: 2,
    CleanStop: 4,
    Reload: 4,
    DiskError: 2,
    DiskFull: 4,
    StrayFile: 8,
    /// It passes by itself, as a rule before spool has set anything aside.
    ReadError: 3,
    BadSegmentPage: 5,
    BadLetterPage: 2,
    BadCheckpointPage: 16,
    SegmentDamage: 6,
    CheckpointDamage: 8,
    CheckpointLost: 8,

    NatsKill: 2,
    NatsPowerCut: 2,
    NatsRestore: 4,
    Purge: 4,
    ConsumerMeddling: 4,
    ConsumerPaused: 8,

    ClickHouseRestart: 4,
    ClickHousePowerCut: 2,
    TokensForgotten: 4,
    FetchesStopped: 2,
    /// From then on it may die just before an insert's commit.
    ZooKeeperLost: 2,
    Obstacle: 4,
    /// From then on, or no longer, the table hides every row from spool's user.
    RowPolicy: 8,
    /// The rows past the TTL go.
    Merge: 4,
    IdentityAdded: 4,
    IdentityDropped: 12,
    StrictnessChanged: 4,
    /// An empty table takes the name of ours.
    TableReplaced: 12,

    RetryDead: 4,
    DropDead: 4,
    Skip: 4,
    Release: 6,
    VerifyRepair: 4,
}

impl Mishap {
    /// Each run leaves most kinds out, so that the rest strike often enough to meet each other.
    pub fn some(stage: &Stage, shape: &Shape) -> Vec<Self> {
        let mut kinds = Vec::from_iter(
            CHANCES
                .iter()
                .filter(|(_, one_in)| stage.one_in(*one_in))
                .map(|(kind, _)| *kind),
        );
        // Never both: only the checkpoint can tell that rows are gone from the log.
        if kinds.iter().any(|kind| kind.harms_segments()) {
            let spares_segments =
                kinds.iter().any(|kind| kind.harms_checkpoint()) && stage.one_in(2);
            kinds.retain(|kind| {
                if spares_segments {
                    !kind.harms_segments()
                } else {
                    !kind.harms_checkpoint()
                }
            });
        }
        // docs/guarantees.md: what replicas take back is found only where rows can be looked for.
        let ends_looks = |kind: &Self| matches!(kind, Self::RowPolicy | Self::IdentityDropped);
        if shape.has_balancer {
            kinds.retain(|kind| !ends_looks(kind));
        }
        if shape.replicas == 1 || shape.level() < Level::ExactlyOnce || kinds.iter().any(ends_looks)
        {
            kinds.retain(|kind| *kind != Self::ZooKeeperLost);
        }
        kinds
    }

    pub fn harms_segments(self) -> bool {
        matches!(
            self,
            Self::SegmentDamage | Self::BadSegmentPage | Self::BadLetterPage
        )
    }

    pub fn harms_checkpoint(self) -> bool {
        matches!(
            self,
            Self::CheckpointDamage | Self::CheckpointLost | Self::BadCheckpointPage
        )
    }
}

impl World {
    pub fn strike(&mut self, mishap: Mishap) {
        let stage = self.stage.clone();
        stage.tell(format_args!("FAULT {mishap:?}"));
        stage.upset();
        self.happened.insert(mishap);
        let server = stage.roll(..self.setup.shape.replicas as u64) as usize;
        match mishap {
            Mishap::PowerCut => self.cut_power(),
            Mishap::CrashAtDisk => stage.disk.fail(stage.roll(1..25), Fault::Crash),
            Mishap::CrashAtServer => stage.light_fuse(stage.roll(1..15)),
            Mishap::CleanStop => self.stop_daemon(),
            Mishap::Reload => self.reload(),
            Mishap::DiskError => stage.disk.fail(
                stage.roll(1..25),
                stage.pick(&[Fault::Once, Fault::Lasting]),
            ),
            Mishap::DiskFull => stage.disk.set_full(true),
            Mishap::StrayFile => {
                let name = stage.pick(&["notes.txt", "copy.seg", "checkpoint.bak"]);
                stage
                    .disk
                    .tamper(&Path::new(DIR).join(name), Some(vec![7; 100]));
            }
            Mishap::ReadError => self.fail_reads(),
            Mishap::BadSegmentPage => self.spoil_segment(Path::new(DIR)),
            Mishap::BadLetterPage => self.spoil_segment(&Path::new(DIR).join("dead")),
            Mishap::BadCheckpointPage => self.spoil_checkpoint(),
            Mishap::SegmentDamage => self.damage_segment(),
            Mishap::CheckpointDamage => self.damage_checkpoint(),
            Mishap::CheckpointLost => self.lose_checkpoint(),

            Mishap::NatsKill => self.nats().kill(),
            Mishap::NatsPowerCut => self.nats().cut_power(stage.one_in(2)),
            Mishap::NatsRestore => self.nats().restore(),
            Mishap::Purge => self.nats().purge(),
            Mishap::ConsumerMeddling => self.nats().meddle(),
            Mishap::ConsumerPaused => self.nats().is_paused = self.setup.stream.can_reset,

            Mishap::ClickHouseRestart => self.clickhouse().restart(server),
            Mishap::ClickHousePowerCut => self.clickhouse().cut_power(server),
            Mishap::TokensForgotten => self.clickhouse().forget_tokens(),
            Mishap::FetchesStopped => self.clickhouse().stop_fetches(),
            Mishap::ZooKeeperLost => self.clickhouse().may_lose_zookeeper = true,
            Mishap::Obstacle => {
                let obstacles = [Obstacle::Refusal, Obstacle::Impostor, Obstacle::FailingView];
                self.clickhouse().obstacle = Some(stage.pick(&obstacles));
            }
            Mishap::RowPolicy => self.clickhouse().hides_rows ^= true,
            Mishap::Merge => self.clickhouse().merge(),
            Mishap::IdentityAdded => self.clickhouse().set_identity(self.setup.shape.has_window),
            Mishap::IdentityDropped => self.clickhouse().set_identity(false),
            Mishap::StrictnessChanged => self.clickhouse().shape.is_strict ^= true,
            Mishap::TableReplaced => self.clickhouse().replace_table(),

            Mishap::RetryDead => self.ask(|ledger| {
                Some(Request::RetryDead {
                    until: ledger.letters_tail.end,
                })
            }),
            Mishap::DropDead => self.ask(|ledger| {
                Some(Request::DropDead {
                    until: ledger.letters_tail.end,
                })
            }),
            Mishap::Skip => self.ask(|ledger| {
                ledger
                    .stuck_plan()
                    .map(|plan| Request::Skip { token: plan.token })
            }),
            Mishap::Release => self.carry_out(),
            Mishap::VerifyRepair => self.verify(),
        }
    }

    /// Most reads are made at a start, so that is when it strikes half of the time.
    fn fail_reads(&mut self) {
        if self.has_bad_page {
            return;
        }
        if self.stage.one_in(2) {
            self.cut_power();
        }
        let reach = self.stage.pick(&[
            ReadFault::Once,
            ReadFault::Page,
            ReadFault::File,
            ReadFault::Disk,
        ]);
        self.stage.tell(format_args!("reads fail: {reach:?}"));
        self.stage.disk.fail_read(self.stage.roll(1..20), reach);
        self.reads_fail_since.get_or_insert(self.stage.now());
    }

    /// Ends the faults that last, but for a bad page.
    pub fn mend(&mut self) {
        self.stage.disk.set_full(false);
        if self.stage.disk.struck() == Some(Fault::Lasting) {
            self.stage.disk.mend();
        }
        if !self.has_bad_page {
            self.mend_reads();
        }
        self.nats().is_paused = false;
        self.clickhouse().obstacle = None;
    }

    pub fn mend_reads(&mut self) {
        if self.reads_fail_since.take().is_some() | std::mem::take(&mut self.has_bad_page) {
            self.stage.tell(format_args!("reads work again"));
        }
        self.stage.disk.mend_reads();
    }
}
