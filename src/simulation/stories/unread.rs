//! Pages that stay unreadable for a long time, or for good.

use std::path::{Path, PathBuf};
use std::time::Duration;

use spool_wal::simulation::Fault;

use super::{SEEDS, checkpoint, exactly_once, roomy};
use crate::flusher::{Ledger, Request};
use crate::jetstream::Retention;
use crate::read_retry::SEGMENT_PATIENCE;
use crate::simulation::faults::Mishap;
use crate::simulation::harm::PAGE_BYTES;
use crate::simulation::setup::{Limit, Setup, Share, TIGHT};
use crate::simulation::stage::DIR;
use crate::simulation::world::World;

fn work_queue(setup: &mut Setup) {
    roomy(setup);
    setup.stream.retention = Retention::WorkQueue;
}

impl World {
    /// From the next boot on, the whole of `path` fails to read.
    pub(super) fn spoil_file(&mut self, path: &Path) {
        self.cut_power();
        self.happened.insert(Mishap::BadSegmentPage);
        self.stage.disk.spoil(path, 0..u64::MAX);
        self.has_bad_page = true;
    }

    fn segment(&self, index: usize) -> PathBuf {
        self.segments_in(Path::new(DIR)).remove(index)
    }

    fn stored_rows(&self) -> usize {
        self.clickhouse().destinations()[0].tables[0].len()
    }

    fn ledger(&self) -> Ledger {
        self.daemon
            .as_ref()
            .and_then(|daemon| daemon.flusher.ledger())
            .unwrap()
            .clone()
    }

    #[track_caller]
    fn expect_all_back(mut self) {
        self.mend_reads();
        self.drain().unwrap();
        assert_eq!(self.witness.heard().losses, []);
        let published = self.nats().messages.len();
        assert_eq!(
            (self.stored_rows(), self.ledger().delivered_until().0),
            (published, published as u64)
        );
        assert_eq!(self.verdict(), Ok(()));
    }
}

#[test]
fn an_unreadable_segment_holds_up_nothing_and_outlives_those_after_it() {
    let mut world = World::plain(0, work_queue);
    world.spool(100);
    let spoilt = world.segment(1);
    world.spoil_file(&spoilt);
    world.drain().unwrap();
    world.deliver(100);
    world.cut_power();
    world.drain().unwrap();

    let unread = world.ledger().unread_rows();
    assert!(unread > 0 && world.stored_rows() as u64 == 200 - unread);
    assert_eq!(world.segment(0), spoilt);
    world.expect_all_back();
}

#[test]
fn an_unreadable_end_is_taken_back_after_more_messages_than_are_remembered() {
    let mut world = World::plain(0, |setup| {
        work_queue(setup);
        (setup.remembered_messages, setup.segment_bytes) = (32, 3 * 4096);
    });
    world.deliver(5);
    world.spool(30);
    let spoilt = world.segment(0);
    let bytes = world.stage.disk.contents(&spoilt);
    world.spoil_file(&spoilt);
    world.drain().unwrap();
    world.deliver(100);
    world.drain().unwrap();

    assert_eq!(world.stored_rows(), 105);
    assert_eq!(world.stage.disk.contents(&spoilt), bytes);
    world.expect_all_back();
}

#[test]
fn an_unreadable_end_is_taken_back_once_though_the_segment_after_it_fails_too() {
    for retention in [Retention::WorkQueue, Retention::Limits] {
        let mut world = World::plain(0, |setup| {
            roomy(setup);
            (setup.stream.retention, setup.segment_bytes) = (retention, 3 * 4096);
        });
        world.deliver(100);
        for _ in 0..2 {
            world.spool(8);
            world.spoil_file(&world.segments_in(Path::new(DIR)).pop().unwrap());
            world.drain().unwrap();
            world.mend_reads();
        }
        world.expect_all_back();
    }
}

#[test]
fn rows_that_the_stream_has_brought_again_are_not_taken_back_too() {
    let mut world = World::plain(0, roomy);
    world.spool(100);
    let segments = world.segments_in(Path::new(DIR));
    world.spoil_file(segments.last().unwrap());
    world.stage.disk.spoil(&segments[1], 0..u64::MAX);
    world.drain().unwrap();
    assert_eq!(world.stored_rows(), 100);
    world.expect_all_back();
}

#[test]
fn rows_that_are_taken_back_settle_like_any_others() {
    let mut world = World::plain(0, |setup| {
        work_queue(setup);
        setup.shape.has_identity = true;
    });
    world.spool(100);
    world.spoil_file(&world.segment(1));
    world.drain().unwrap();
    let stored = Vec::from_iter(
        world.clickhouse().destinations()[0].tables[0]
            .iter()
            .map(|row| row.id),
    );
    world.mend_reads();
    while world.stored_rows() < 100 {
        world.tick(SEGMENT_PATIENCE / 30, 1, 8);
    }
    world.deliver(0);
    world.crash_clickhouse(|id| !stored.contains(&id));
    world.expect_all_back();
}

#[test]
fn dead_letters_that_cannot_be_read_wait_and_do_not_hold_up_a_retry() {
    let mut world = World::plain(0, |setup| {
        work_queue(setup);
        setup.mix.bad = 2;
    });
    world.deliver(120);
    world.spoil_file(&world.segments_in(&Path::new(DIR).join("dead"))[0]);
    world.drain().unwrap();
    world.clickhouse().shape.is_strict = false;
    world.ask(|ledger| {
        Some(Request::RetryDead {
            until: ledger.letters_tail.end,
        })
    });
    world.drain().unwrap();

    let unread = world.ledger().unread_rows();
    assert!(unread > 0 && world.stored_rows() as u64 == 120 - unread);
    world.expect_all_back();
}

#[test]
fn unreadable_segments_are_given_up_only_when_they_fill_the_log() {
    let mut world = World::plain(0, |setup| {
        work_queue(setup);
        setup.segments = TIGHT;
    });
    while world.segments_in(Path::new(DIR)).len() < TIGHT as usize {
        world.spool(5);
    }
    let segments = world.segments_in(Path::new(DIR));
    world.spoil_file(&segments[0]);
    segments[1..3]
        .iter()
        .for_each(|segment| world.stage.disk.spoil(segment, 0..u64::MAX));
    world.drain().unwrap();
    assert_eq!(world.witness.heard().losses, []);

    world.publish(100);
    world.drain().unwrap();
    assert_eq!(world.witness.heard().losses.len(), 1);
    assert_eq!(world.segments_in(Path::new(DIR))[..2], segments[1..3]);
    assert!(world.segments_in(Path::new(DIR)).len() as u64 <= TIGHT);
    assert_eq!(world.verdict(), Ok(()));
}

#[test]
fn a_checkpoint_that_stays_unreadable_is_kept_and_replaced() {
    let mut world = World::plain(0, exactly_once);
    world.deliver(20);
    world.spool(20);
    world.spoil_file(&checkpoint());
    let bytes = world.stage.disk.contents(&checkpoint());
    world.drain().unwrap();

    assert_eq!(world.stored_rows(), 40);
    assert_eq!(
        world
            .stage
            .disk
            .contents(&checkpoint().with_extension("old")),
        bytes
    );
    world.expect_all_back();
}

#[test]
fn a_checkpoint_that_fails_under_a_running_daemon_doubles_no_row_unreported() {
    for call in 1..8 {
        let mut world = World::plain(0, roomy);
        world.deliver(20);
        world.happened.insert(Mishap::BadCheckpointPage);
        world.stage.disk.spoil(&checkpoint(), 0..u64::MAX);
        world.has_bad_page = true;
        // If this meets the flusher, it opens its files again.
        world.stage.disk.fail(call, Fault::Once);
        world.publish(5);
        world.drain().unwrap();
        assert_eq!(world.verdict(), Ok(()), "call {call}");
    }
}

#[test]
fn a_disk_that_reads_nothing_is_waited_for_however_long() {
    let mut world = World::plain(0, work_queue);
    world.spool(100);
    world.cut_power();
    let paths = world.stage.disk.paths();
    paths
        .iter()
        .for_each(|path| world.stage.disk.spoil(path, 0..u64::MAX));
    for _ in 0..100 {
        world.tick(SEGMENT_PATIENCE, 2, 2);
    }
    assert_eq!(world.stage.disk.paths(), paths);
    world.expect_all_back();
}

#[test]
fn an_end_that_reads_again_in_part_does_not_move_our_place_past_the_rest() {
    let mut world = World::plain(0, |setup| {
        roomy(setup);
        setup.segment_bytes = 16 * PAGE_BYTES;
    });
    world.spool(120);
    let segment = world.segment(0);
    world.spoil_file(&segment);
    while world
        .stage
        .disk
        .paths()
        .iter()
        .all(|path| path.extension().is_none_or(|kind| kind != "cut"))
    {
        world.nats().kill();
        world.tick(SEGMENT_PATIENCE / 4, 1, 1);
    }
    world.stage.disk.mend_reads();
    world.stage.disk.spoil(&segment, PAGE_BYTES..2 * PAGE_BYTES);
    world.stage.pass(SEGMENT_PATIENCE);
    world.tick(Duration::ZERO, 4, 0);
    world.drain().unwrap();

    assert_eq!(world.stored_rows(), 120);
    world.expect_all_back();
}

#[test]
fn an_unreadable_end_that_is_replaced_by_zeros_is_a_named_loss() {
    let mut world = World::plain(0, |setup| {
        work_queue(setup);
        (setup.stream.share, setup.segment_bytes) = (Share::Filtered, 3 * PAGE_BYTES);
    });
    world.deliver(5);
    world.spool(30);
    let segment = world.segment(0);
    world.spoil_file(&segment);
    world.drain().unwrap();
    world.cut_power();
    world.stage.disk.mend_reads();
    world
        .stage
        .disk
        .tamper(&segment, Some(vec![0; 3 * PAGE_BYTES as usize]));
    world.drain().unwrap();

    let named: u64 = world
        .witness
        .heard()
        .losses
        .iter()
        .map(|loss| loss.rows)
        .sum();
    assert_eq!((world.stored_rows(), named), (5, 30));
}

#[test]
fn a_checkpoint_that_was_being_replaced_at_a_crash_is_found() {
    let mut world = World::plain(0, roomy);
    world.deliver(20);
    world.stop_daemon();
    let bytes = world.stage.disk.contents(&checkpoint());
    world
        .stage
        .disk
        .tamper(&checkpoint().with_extension("new"), bytes);
    world.stage.disk.tamper(&checkpoint(), None);
    world.drain().unwrap();
    assert_eq!(
        world
            .stage
            .disk
            .contents(&checkpoint().with_extension("new")),
        None
    );
    world.expect_all_back();
}

#[test]
fn a_spool_whose_only_segment_is_unreadable_counts_what_expires_while_it_starts() {
    for seed in SEEDS {
        let mut world = World::plain(seed, |setup| {
            roomy(setup);
            setup.stream.limit = Some(Limit::Messages(50));
        });
        world.spool(5);
        world.spoil_file(&world.segment(0));
        world.publish(70);
        world.nats().trickle = 2;
        (0..12).for_each(|_| world.tick(SEGMENT_PATIENCE / 4, 3, 3));
        assert_eq!(world.verdict(), Ok(()), "seed {seed}");
    }
}

#[test]
fn rows_that_are_taken_back_cut_off_again_and_given_up_are_named() {
    let mut world = World::plain(0, |setup| {
        work_queue(setup);
        setup.segments = TIGHT;
    });
    let append_and_cut = |world: &mut World, count| {
        world.take_in(count);
        world.spoil_file(&world.segments_in(Path::new(DIR)).pop().unwrap());
        world.drain().unwrap();
    };
    world.deliver(5);
    append_and_cut(&mut world, 8);
    world.deliver(5);
    world.cut_power();
    world.mend_reads();
    append_and_cut(&mut world, 0);
    (0..2).for_each(|_| append_and_cut(&mut world, 8));
    world.deliver(100);
    assert_eq!(world.verdict(), Ok(()));
}
