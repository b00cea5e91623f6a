//! The file as a whole: its pipelines, and how they divide the disk.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::field::Field;
use super::pipelines::named_sections;
use super::section::Section;
use super::units::{self, MAX_INTERVAL, MIB, in_mib};
use super::{
    Config, Digest, Error, Pipeline, address, clickhouse, decode, fleet, keys, nats, rows,
};

pub const DEFAULT_DIR: &str = "/var/lib/spool";
const MAX_RETAIN: Duration = Duration::from_hours(24 * 365);
const MIN_TOTAL_BYTES: u64 = 16 * MIB;
const MIN_SHARE_BYTES: u64 = 4 * MIB;

pub fn config(root: Field) -> Result<Config, Error> {
    if root.is_empty() {
        return Err(Error::new(
            "the config is empty; `spool init` writes one to start from",
        ));
    }
    let context = root.context;
    let top = Section::open(root.clone(), keys::TOP)?;
    let spool = top.section("spool", keys::SPOOL)?;
    let dir = spool_dir(&root)?;
    let listen = top
        .section("metrics", keys::METRICS)?
        .parse("listen", address::listen)?;

    let named = named_sections(&top)?;
    let mut pipelines: Vec<Pipeline> = Vec::new();
    for ((name, section), share_bytes) in named.iter().zip(shares(&spool, &named)?) {
        let next = pipeline(name, section, &spool, &dir, share_bytes)?;
        if let Some(other) = pipelines
            .iter()
            .find(|other| consumer(other) == consumer(&next))
        {
            let message = format!(
                "uses the same stream and consumer as the pipeline {}, so each would get only some of the \
                 messages; give it its own nats.consumer",
                other.name
            );
            return Err(section.error(message));
        }
        pipelines.push(next);
    }
    Ok(Config {
        dir,
        listen: listen.unwrap_or(Some(SocketAddr::from((Ipv4Addr::LOCALHOST, 9464)))),
        pipelines,
        fleet: fleet::read(&top)?,
        digest: Digest::of(root.node),
        notices: context.notices.take(),
    })
}

pub fn spool_dir(root: &Field) -> Result<PathBuf, Error> {
    let dir = root
        .child("spool")
        .and_then(|spool| spool.child("dir"))
        .filter(|dir| !dir.is_empty());
    dir.map_or(Ok(DEFAULT_DIR.into()), |dir| dir.path())
}

fn consumer(pipeline: &Pipeline) -> (Option<&str>, &str, &str) {
    (
        pipeline.nats.domain.as_deref(),
        &pipeline.nats.stream,
        &pipeline.nats.consumer,
    )
}

/// Pipelines that set `max_size` get it, and the others divide the rest equally.
fn shares(spool: &Section, named: &[(&str, Section)]) -> Result<Vec<u64>, Error> {
    let at_least = |floor: u64| {
        move |text: &str| match units::size(text)? {
            bytes if bytes < floor => Err(format!(
                "is too small; write at least {}, with its unit",
                in_mib(floor)
            )),
            bytes => Ok(bytes),
        }
    };
    let total = spool
        .parse("max_size", at_least(MIN_TOTAL_BYTES))?
        .unwrap_or(1024 * MIB);
    let own = named
        .iter()
        .map(|(_, section)| section.parse("max_size", at_least(MIN_SHARE_BYTES)));
    let own = own.collect::<Result<Vec<_>, _>>()?;
    let claimed: u64 = own.iter().flatten().sum();
    let others = own.iter().filter(|share| share.is_none()).count() as u64;
    let needed = claimed + others * MIN_SHARE_BYTES;
    if needed > total {
        let message = format!(
            "is too small for {} pipelines, which each need their own max_size or else {}; raise it to at least {}",
            named.len(),
            in_mib(MIN_SHARE_BYTES),
            in_mib(needed)
        );
        return Err(match spool.get("max_size") {
            Some(field) => field.error(message),
            None => Error::new(format!("the default of 1GiB {message}")).for_key("spool.max_size"),
        });
    }
    Ok(own
        .iter()
        .map(|share| share.unwrap_or_else(|| (total - claimed) / others))
        .collect())
}

fn pipeline(
    name: &str,
    section: &Section,
    spool: &Section,
    dir: &Path,
    share_bytes: u64,
) -> Result<Pipeline, Error> {
    let duration = |key, max| spool.parse(key, |text| units::duration(text, max));
    // Both are opened first, so that a misplaced key is reported rather than the gap that it
    // leaves.
    let nats = section.section("nats", keys::NATS)?;
    let clickhouse = section.section("clickhouse", keys::CLICKHOUSE)?;
    let nats = nats::read(&nats, name)?;
    let decode = decode::read(&section.section("decode", keys::DECODE)?)?;
    let drop = section.get("drop").map_or(Ok(Vec::new()), |field| {
        rows::drop_rules(&field, &decode.split)
    })?;
    let (clickhouse, on_full) = clickhouse::read(&clickhouse, decode)?;
    Ok(Pipeline {
        name: name.to_owned(),
        dir: dir.join(name),
        share_bytes,
        sync_interval: duration("sync_interval", MAX_INTERVAL)?.unwrap_or(Duration::from_secs(1)),
        retain: duration("retain", MAX_RETAIN)?.unwrap_or(Duration::from_mins(10)),
        on_full,
        nats,
        clickhouse,
        drop,
    })
}
