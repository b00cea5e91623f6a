//! Fuzz targets for what the flusher reads: the checkpoints' values, dead letters' notes, and
//! requests.

use std::path::Path;

use spool_wal::fuzz::{Target, complete, group, log};
use spool_wal::simulation::SimulatedDisk;
use spool_wal::{Offset, Reader, Tail, Writer, encode};

use super::dead::{self, DeadLetterNote, Gone};
use super::{Ledger, Request, Snapshot, format, store};

pub const LEDGER: Target = Target {
    samples: || {
        let ledger =
            store::lost_ledger(Offset(2)..Offset(5), Offset(1)..Offset(1), &Gone::default());
        // An empty ledger of version 1 is all zeros.
        vec![format::encode(&ledger), vec![0; 35]]
    },
    run: |bytes| {
        let read = |bytes: &[u8]| format::ledger(bytes, Path::new("log")).ok();
        let completed = || read(&format::encode(&complete::<Ledger>(bytes)?));
        let Some(ledger) = read(bytes).or_else(completed) else {
            return;
        };
        assert_eq!(read(&format::encode(&ledger)).as_ref(), Some(&ledger));
        for plan in ledger.plans() {
            plan.extent.rules.sieve();
        }
        let facts = Snapshot::of(SimulatedDisk::new(0), Path::new("log"), ledger, None)
            .facts()
            .unwrap();
        let parts = [
            facts.delivered_rows,
            facts.backlog_rows,
            facts.filtered_rows,
            facts.dead_rows,
            facts.lost_rows,
        ];
        assert_eq!(facts.received_rows, parts.iter().sum::<u64>());
    },
};

/// Each input serves as a dead letter's note and source, and as the list of discarded letters.
pub const DEAD_LETTERS: Target = Target {
    samples: || {
        vec![
            [&[9; 16][..], &[1, 0, 2, 0, 2, 1, b'a', 1, b'b']].concat(),
            vec![1, 1, 2, 2, 4, 1],
        ]
    },
    run: |bytes| {
        let note = complete::<DeadLetterNote>(bytes).map_or(bytes.to_vec(), |note| encode(&note));
        let (disk, dir, letters) = (SimulatedDisk::new(0), Path::new("log"), group(2));
        let mut writer = Writer::open(log(&disk, &dead::dir(dir)), &Tail::default()).unwrap();
        writer.append(&letters, bytes, |_| note.clone()).unwrap();

        let (snapshot, mut count) = (Snapshot::read(disk.clone(), dir).unwrap(), 0);
        let visit = |_: dead::Letter<'_>| {
            count += 1;
            spool_wal::Result::Ok(())
        };
        snapshot.dead_letters(Offset(0), visit).unwrap();
        assert_eq!(count, letters.len());
        let rows: Vec<_> = (0..)
            .zip(group(4).records().map(|record| record.identity))
            .collect();
        let gone = format::gone(bytes, dir).unwrap_or_default();
        dead::left_out(
            &rows,
            &snapshot.ledger,
            &gone,
            &mut Reader::new(disk, &dead::dir(dir)),
        )
        .unwrap();
    },
};

pub const REQUEST: Target = Target {
    samples: || {
        let repair = r#"{"repair":{"extent":{"origin":"Log","keys":{"start":0,"end":9},"rules":""},"missing":[[1,2],[3,4]]}}"#;
        vec![repair.into(), r#"{"release":{"until":7}}"#.into()]
    },
    run: |bytes| {
        if let Ok(request) = serde_json::from_slice::<Request>(bytes) {
            assert_eq!(
                serde_json::from_slice::<Request>(&serde_json::to_vec(&request).unwrap()).unwrap(),
                request
            );
        }
    },
};
