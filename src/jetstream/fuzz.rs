//! Fuzz targets for messages, as they are delivered and as they are read from a stream.

use serde::de::DeserializeOwned;
use spool_wal::Group;
use spool_wal::fuzz::Target;

use super::{Error, Stored, api, delivery, headers};
use crate::config::filter;

pub fn answer<T: DeserializeOwned>(bytes: &[u8]) -> Option<T> {
    api::parse(bytes).ok()?.map_err(Error::from).ok()
}

pub const MESSAGE: Target = Target {
    samples: || {
        let message = r#"{"message":{"subject":"a.b","seq":7,"time":"2026-01-02T03:04:05.678Z",
            "hdrs":"TkFUUy8xLjANCkE6IGINCg0K","data":"e30="}}"#;
        vec![message.into()]
    },
    run: |bytes| {
        if let Ok(Ok(message)) = Stored::parse(bytes) {
            let mut group = Group::default();
            group.push(&message.record());
            assert!(group.records().eq([message.record()]));
        }
    },
};

/// Each input serves as a reply subject, as a subject and as a block of headers.
pub const DELIVERY: Target = Target {
    samples: || {
        [
            "$JS.ACK.S.c.1.70.9.1797500000000000000.3",
            "$JS.ACK.hub.A.S.c.2.7.9.-5.3.x",
            "NATS/1.0 408 Timeout\r\nA: b\r\n c\r\n\r\n",
        ]
        .map(Vec::from)
        .into()
    },
    run: |bytes| {
        let text = String::from_utf8_lossy(bytes);
        assert!(
            delivery::parse(&text, bytes, bytes, bytes).is_none() || text.starts_with("$JS.ACK.")
        );
        headers::is_undeliverable("a", bytes);
        filter::subject_matches(&text, b"a.b");
        assert!(headers::header_lines(bytes).len() <= bytes.len());
    },
};
