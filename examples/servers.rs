//! An empty ClickHouse and a NATS with one stream, to try `spool` on. Run it with
//! `scripts/demo --servers`.

use std::io::BufRead;

use spool_rig::{ClickHouse, Message, Nats, json};

const STREAM: &str = "TELEMETRY";
const SUBJECT: &str = "telemetry.typed";

fn main() {
    let (nats, clickhouse) = (Nats::started(), ClickHouse::started());
    nats.create_stream(&json!({"name": STREAM, "subjects": ["telemetry.>"]}));
    println!("Both servers are up. In another terminal:\n");
    println!(
        "    export NATS_URL={} CLICKHOUSE_URL={}\n",
        nats.url(),
        clickhouse.url()
    );
    println!(
        "Each line that you type here goes to the stream {STREAM}. Ctrl-D ends both, with their data."
    );

    for line in std::io::stdin().lock().split(b'\n').map_while(Result::ok) {
        println!(
            "Published as message {}.",
            nats.publish([Message::new(SUBJECT, line)])
        );
    }
}
