//! One binary for every target. `SPOOL_FUZZ_CORPUS` names a directory, and its last part the
//! target.

#![no_main]

use std::path::PathBuf;
use std::sync::LazyLock;

use nats_spool::fuzz::{LOG, NATS, PAYLOADS, STATE, Target};

static TARGET: LazyLock<Target> = LazyLock::new(|| {
    let corpus = PathBuf::from(std::env::var_os("SPOOL_FUZZ_CORPUS").expect("run scripts/fuzz"));
    let target = match corpus.file_name().and_then(|name| name.to_str()) {
        Some("log") => LOG,
        Some("state") => STATE,
        Some("nats") => NATS,
        Some("payloads") => PAYLOADS,
        other => panic!("there is no target {other:?}"),
    };
    for (index, sample) in (target.samples)().iter().enumerate() {
        std::fs::write(corpus.join(format!("sample-{index}")), sample).expect("write a sample");
    }
    target
});

libfuzzer_sys::fuzz_target!(init: { LazyLock::force(&TARGET); }, |input: &[u8]| (TARGET.run)(input));
