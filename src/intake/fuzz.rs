//! Fuzz targets for what intake reads: its notes, and what JetStream says of a stream and a
//! consumer.

use std::path::Path;

use spool_wal::fuzz::{Target, complete, group, log};
use spool_wal::simulation::SimulatedDisk;
use spool_wal::{Identity, Sequence, Tail, Writer};

use super::accountant::Accountant;
use super::consumer::check_owner;
use super::findings;
use super::journal::{Journal, State};
use super::missed::Missed;
use super::position::Lookup;
use crate::config::{self, NatsLogin, Start};
use crate::event::{Loss, LossCause};
use crate::jetstream::fuzz::answer;
use crate::jetstream::{ConsumerInfo, ServerInfo, StreamInfo};

const CAPACITY: usize = 4;

pub const NOTE: Target = Target {
    samples: || {
        let mut state = State::default();
        for sequence in (1..12).chain(10..13) {
            state.position.push(
                Identity {
                    sequence: Sequence(sequence),
                    timestamp_ns: sequence as i64,
                },
                CAPACITY,
            );
        }
        let losses = vec![Loss::of_sequences(
            LossCause::Expired,
            "S",
            Sequence(1)..Sequence(3),
        )];
        vec![spool_wal::encode(&(
            Missed {
                losses,
                ..Missed::default()
            },
            Some(state),
        ))]
    },
    run: |bytes| {
        let note = complete::<(Missed, Option<State>)>(bytes)
            .map_or(bytes.to_vec(), |note| spool_wal::encode(&note));
        let log = log(&SimulatedDisk::new(0), Path::new("log"));
        Writer::open(log.clone(), &Tail::default())
            .unwrap()
            .append(&group(0), bytes, |_| note.clone())
            .unwrap();

        let mut journal = Journal::open(&log, &Tail::default(), CAPACITY).unwrap();
        let testimonies = [
            Lookup::Same,
            Lookup::Different,
            Lookup::BeforeStart,
            Lookup::Missing,
        ];
        let ask = |known: Identity| Ok::<_, ()>(testimonies[known.sequence.0 as usize % 4]);
        let mut replay = journal
            .state()
            .position
            .replay(bytes.len() % 2 == 0, Sequence(9), ask)
            .unwrap();
        let messages = group(CAPACITY as u64);
        for record in messages.records() {
            journal.state().position.holds(record.identity, &mut replay);
        }
        journal.commit(&messages).unwrap();
        assert_eq!(
            journal.state().position.newest().sequence,
            Sequence(CAPACITY as u64)
        );
    },
};

pub const STREAM: Target = Target {
    samples: || {
        let info = r#"{"config":{"subjects":["a.*"],"retention":"interest","storage":"memory","discard":"old",
            "max_msgs":9,"max_bytes":9,"max_msgs_per_subject":9,"max_age":9,"max_msg_size":9,"sources":null,
            "mirror":{"filter_subject":"a.b","subject_transforms":[{"src":"a.*","dest":"b.{{wildcard(1)}}"}]},
            "consumer_limits":{"inactive_threshold":9}},"ts":"2026-01-02T03:04:05Z","state":{"messages":1,"bytes":9,
            "first_seq":1,"first_ts":"0001-01-01T00:00:00Z","last_seq":2,"last_ts":"2026-01-02T03:04:05.678Z"}}"#;
        vec![
            info.into(),
            r#"{"error":{"code":503,"err_code":10008,"description":"unavailable"}}"#.into(),
        ]
    },
    run: |bytes| {
        let Some(stream) = answer::<StreamInfo>(bytes) else {
            return;
        };
        let nats = config::Nats {
            urls: Vec::new(),
            stream: "S".into(),
            subjects: vec!["a.>".into(), "*.b".into()],
            consumer: "spool".into(),
            start: Start::All,
            domain: None,
            login: NatsLogin::None,
            tls: None,
        };
        let server = ServerInfo {
            can_reset: false,
            is_slow_to_filter: true,
            is_remote: true,
            max_payload_bytes: usize::MAX,
        };
        findings(&nats, &stream, server, 1 << 20);
        let mut accountant =
            Accountant::new(&nats, &Missed::default(), Identity::default(), &stream);
        accountant.take(stream.state.last(), stream.state.messages);
        accountant.preview(&stream, stream.state.first_seq, 0);
        let ratio = findings::expiry_ratio(
            &stream,
            stream.state.last().sequence.0,
            Some(stream.state.first().timestamp_ns),
        );
        assert!((0.0..=1.0).contains(&ratio));
    },
};

pub const CONSUMER: Target = Target {
    samples: || {
        let info = r#"{"config":{"durable_name":"spool","description":"spool 00ff at box:/var","deliver_policy":"new",
            "ack_policy":"explicit","ack_wait":9,"filter_subjects":["a"],"backoff":[9]},"delivered":{"stream_seq":2},
            "ack_floor":{"stream_seq":1},"num_ack_pending":1,"num_pending":0}"#;
        vec![info.into()]
    },
    run: |bytes| {
        if let Some(Err(error)) =
            answer::<ConsumerInfo>(bytes).map(|info| check_owner(&info.config, 1, "here"))
        {
            assert!(error.fix.is_some());
        }
    },
};
