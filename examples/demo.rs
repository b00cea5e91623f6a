//! Stops ClickHouse, kills `spool` with -9, and counts what arrived. Run it with `scripts/demo`.

use std::io::{IsTerminal, Write};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use spool_rig::telemetry::TABLE;
use spool_rig::{Count, Load, Plant};

const ROWS_PER_SECOND: u64 = 2_000;

fn main() -> ExitCode {
    let Some(binary) = std::env::args_os().nth(1) else {
        eprintln!("usage: demo SPOOL_BINARY (scripts/demo does this for you)");
        return ExitCode::from(2);
    };

    println!("1. Starting NATS, ClickHouse and spool.");
    let mut plant = Plant::new(binary);
    plant.daemon.start();
    println!(
        "   NATS {}, ClickHouse {}",
        plant.nats.url(),
        plant.clickhouse.url()
    );
    println!("   spool's metrics: http://{}/metrics", plant.daemon.port());

    println!("2. Four CNC machines publish {ROWS_PER_SECOND} records a second.");
    let load = plant.load(ROWS_PER_SECOND);
    watch(&plant, &load, 3);

    println!("3. Stopping ClickHouse. spool keeps acknowledging, once each record is on its disk.");
    plant.clickhouse.stop();
    watch(&plant, &load, 5);

    println!("4. Killing spool with -9. The machines go on publishing.");
    plant.daemon.kill();
    watch(&plant, &load, 2);
    let published = load.stop();

    println!("5. This is what `spool inspect` finds on the disk:\n");
    for line in plant.daemon.run(&["inspect"]).stdout.lines() {
        println!("   {line}");
    }

    println!("\n6. Starting ClickHouse and spool again.");
    plant.clickhouse.start();
    let restarted = Instant::now();
    plant.daemon.start();
    plant.wait_until_drained();
    println!("   Caught up in {:.1?}.", restarted.elapsed());
    plant.daemon.stop();

    let count = plant.clickhouse.count();
    println!("\nCounted in {TABLE}:");
    println!("   published {published:>7}");
    println!("   stored    {:>7}", count.rows);
    println!(
        "   lost      {:>7}",
        published.saturating_sub(count.distinct)
    );
    println!("   doubled   {:>7}", count.rows - count.distinct);
    if count == Count::exactly(published) {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    }
}

/// Shows where the rows are for some seconds: on one changing line, or a line a second in a file.
fn watch(plant: &Plant, load: &Load, seconds: u32) {
    let live = std::io::stdout().is_terminal();
    let looks_per_second = if live { 4 } else { 1 };
    for _ in 0..seconds * looks_per_second {
        std::thread::sleep(Duration::from_secs(1) / looks_per_second);
        let stored = plant
            .clickhouse
            .try_query(&format!("SELECT count() FROM {TABLE}"));
        let line = format!(
            "   waiting in the spool {:>6}   in the table {:>6}   published {:>6}",
            plant.daemon.inspect()["backlog_rows"].to_string(),
            stored.as_deref().unwrap_or("down"),
            load.published(),
        );
        print!("{line}{}", if live { '\r' } else { '\n' });
        std::io::stdout().flush().ok();
    }
    if live {
        println!();
    }
}
