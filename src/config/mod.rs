//! The config file: reading it, checking it, and what it comes to.
//!
//! `yaml` turns bytes into a tree of text with line numbers, `section` lays a pipeline's keys over
//! the shared ones, and `resolve` and the file of each section give each key its type. A value gets
//! its type from its key and never from its looks, so a password of `007` stays `007`.

mod address;
mod clickhouse;
mod decode;
mod digest;
mod error;
mod field;
pub mod filter;
mod fleet;
mod format;
mod keys;
mod model;
mod nats;
mod outline;
mod overlap;
mod pipelines;
mod resolve;
mod rows;
mod secret;
mod section;
#[cfg(test)]
mod tests;
mod units;
mod yaml;

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

pub use address::listen as parse_listen;
pub use digest::Digest;
pub use error::Error;
#[cfg(any(test, fuzzing))]
pub use format::Schema;
pub use format::{Compression, Decode, EACH, Format};
pub use model::*;
pub use nats::{overlap as subjects_overlap, subject as parse_subject};
pub use outline::{Outline, outline, spool_dir};
pub use overlap::store_same_messages;
pub use resolve::DEFAULT_DIR;
pub use secret::{Secret, read_secret_file};
pub use units::duration as parse_duration;

use field::{Context, Field};
use section::Section;

const MAX_FILE_BYTES: usize = 1 << 20;

/// Reads and checks a config file. Relative paths in it count from its folder.
pub fn load(path: &Path) -> Result<Config, Error> {
    let mut config = with_root(path, resolve::config)?;
    for pipeline in &mut config.pipelines {
        if let Format::Protobuf(schema) = &mut pipeline.clickhouse.decode.format {
            schema.load()?;
        }
    }
    Ok(config)
}

/// The table that boxes report to. Nothing else in the file needs to be there, or to have its
/// variables set.
pub fn load_status_table(path: &Path) -> Result<Option<ClickHouse>, Error> {
    with_root(path, |root| {
        fleet::status_table(&Section::open(root, keys::TOP)?)
    })
}

/// Of the file as it is now.
pub fn digest(path: &Path) -> Result<Digest, Error> {
    with_root(path, |root| Ok(Digest::of(root.node)))
}

/// Checks the contents of a config file, touching neither the disk nor the real environment.
pub fn parse(
    bytes: &[u8],
    base_dir: &Path,
    env: &dyn Fn(&str) -> Option<String>,
) -> Result<Config, Error> {
    resolve::config(Field::root(
        &yaml::read(bytes)?,
        &Context::new(base_dir, env),
    ))
}

/// Gives `read` the file's tree, with the real environment.
fn with_root<T>(path: &Path, read: impl FnOnce(Field) -> Result<T, Error>) -> Result<T, Error> {
    let (bytes, file) = read_file(path)?;
    let value = yaml::read(&bytes).and_then(|root| read(Field::root(&root, &context_of(&file))));
    value.map_err(|error| error.in_file(path))
}

fn context_of(file: &Path) -> Context<'_> {
    Context::new(file.parent().unwrap_or(file), &|name| {
        std::env::var(name).ok()
    })
}

/// Its bytes, and its absolute path.
fn read_file(path: &Path) -> Result<(Vec<u8>, PathBuf), Error> {
    let read = || io::Result::Ok((read_bounded(path)?, std::path::absolute(path)?));
    read().map_err(|error| {
        let fix = "Name it with --config, or write one with `spool init`";
        Error::new(format!("cannot read the config: {error}. {fix}")).in_file(path)
    })
}

/// Reads at most one byte more than the limit, so that the caller can tell that it was passed.
fn read_bounded(path: &Path) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)?
        .take(MAX_FILE_BYTES as u64 + 1)
        .read_to_end(&mut bytes)?;
    Ok(bytes)
}
