//! The commands that a person runs beside the daemon.

use std::path::Path;
use std::time::Duration;

use spool_wal::{Offset, Writer};

use super::clickhouse::{self, Place, WRITEBACK};
use super::daemon::named_tail;
use super::message::Payload;
use super::nats;
use super::stage::DIR;
use super::world::World;
use crate::clickhouse::Server;
use crate::flusher::verify::{Tables, Verification, Witness};
use crate::flusher::{Ledger, Request, Snapshot};
use crate::handoff::Handoff;

const DRAIN_STEPS: u32 = 5000;

struct Repairs(Vec<Request>);

impl Witness for Repairs {
    fn progress(&mut self, _: u64, _: u64) {}

    fn missing(&mut self, repair: Request) -> anyhow::Result<()> {
        self.0.push(repair);
        Ok(())
    }
}

pub fn dead_letters(snapshot: &Snapshot) -> spool_wal::Result<Vec<usize>> {
    let mut ids = Vec::new();
    snapshot.dead_letters(Offset(0), |letter| {
        ids.push(Payload::read(letter.record.payload).id);
        spool_wal::Result::Ok(())
    })?;
    Ok(ids)
}

impl World {
    /// One command at a time, and only while the daemon shows what it is asked about.
    pub fn ask(&mut self, request: impl FnOnce(&Ledger) -> Option<Request>) {
        let ledger = self
            .daemon
            .as_ref()
            .and_then(|daemon| daemon.flusher.ledger());
        if let Some(request) = ledger
            .filter(|_| self.requests.is_empty())
            .and_then(request)
        {
            self.post(request);
        }
    }

    fn post(&mut self, request: Request) {
        self.stage.tell(format_args!("request: {request:?}"));
        self.requests_posted += 1;
        self.requests.push_back((self.requests_posted, request));
    }

    fn may_run_command(&self) -> bool {
        let clickhouse = self.clickhouse();
        self.requests.is_empty() && clickhouse.is_quiet() && clickhouse.obstacle.is_none()
    }

    /// `spool verify --repair`.
    pub fn verify(&mut self) {
        if !self.may_run_command() {
            return;
        }
        let snapshot = Snapshot::read(self.stage.disk.flawless(), Path::new(DIR)).unwrap();
        // The command sees an earlier repair to its end before it compares.
        if snapshot.ledger.is_repairing() {
            return;
        }
        let mut repairs = Repairs(Vec::new());
        let confirmation = self.stage.undisturbed(|| {
            let servers = clickhouse::servers(&self.clickhouse, Place::Office);
            let tables = Tables::read(
                servers
                    .into_iter()
                    .map(|server| server as Box<dyn Server>)
                    .collect(),
            )
            .unwrap();
            let report = Verification::new(
                &snapshot,
                &tables,
                nats::connector(&self.nats),
                &mut repairs,
            )
            .run();
            report
                .unwrap()
                .confirmation(&snapshot.ledger, &tables, false)
        });
        repairs
            .0
            .into_iter()
            .chain(confirmation)
            .for_each(|request| self.post(request));
    }

    /// Copies the directory, runs `spool drain` on the copy, and comes back for `spool release`.
    pub fn carry_out(&mut self) {
        if !self.may_run_command() || !self.stage.disk.spoilt().is_empty() {
            return;
        }
        let release = self.drain_copy();
        // The way back takes longer than ClickHouse needs to write the rows out.
        self.stage.pass(WRITEBACK);
        self.clickhouse().is_box_cut_off = true;
        self.post(release);
    }

    /// Returns the release that `drain` tells the operator to make.
    fn drain_copy(&mut self) -> Request {
        let copy = self.stage.disk.copy();
        copy.mend();
        copy.mend_reads();
        copy.set_full(false);
        let log = self.log_on(copy.clone());
        let writer = Writer::open(log.clone(), &named_tail(&*copy).unwrap()).unwrap();
        self.witness.follow_log(writer.tail().end);
        let mut flusher = self.flusher(copy.clone(), Handoff::new(log), Place::Office);
        let was_dying = std::mem::take(&mut self.clickhouse().may_die_inserting);
        self.stage.undisturbed(|| {
            for _ in 0..DRAIN_STEPS {
                if flusher.is_drained() {
                    return flusher.stop();
                }
                self.stage
                    .pass(flusher.step().min(Duration::from_millis(300)));
            }
            panic!("the copy does not drain");
        });
        self.clickhouse().may_die_inserting = was_dying;

        // `drain` tells the operator to keep a copy that has something to show.
        let snapshot = Snapshot::read(copy, Path::new(DIR)).unwrap();
        self.dead_in_copies.extend(dead_letters(&snapshot).unwrap());
        self.unconfirmed_in_copies
            .extend(self.witness.heard().unconfirmed(&snapshot.ledger));
        let until = snapshot.ledger.delivered_until();
        Request::Release {
            until,
            sequence: snapshot.ledger.sequence_before(until),
            sent_until: snapshot.ledger.sent_until(),
        }
    }
}
