//! The config file: reading it, checking it, and what it comes to.
//!
//! `yaml` turns bytes into a tree of text with line numbers, `section` lays a pipeline's keys over the
//! shared ones, and `resolve`, `nats`, `clickhouse`, `decode` and `rows` give each key its type. A value gets its
//! type from its key and never from its looks, so a password of `007` stays `007`.

mod address;
mod clickhouse;
mod decode;
mod error;
mod field;
pub mod filter;
mod model;
mod nats;
mod resolve;
mod rows;
mod section;
#[cfg(test)]
mod tests;
mod units;
mod yaml;

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use secrecy::{ExposeSecret, SecretString};

#[cfg(any(test, fuzzing))]
pub use decode::Schema;
pub use decode::{Compression, Decode, EACH, Format};
pub use error::Error;
pub use model::*;
pub use nats::{overlap as subjects_overlap, subject as parse_subject};
pub use resolve::DEFAULT_DIR;
pub use units::duration as parse_duration;

const MAX_FILE_BYTES: usize = 1 << 20;

/// Reads and checks a config file. Relative paths in it count from its folder.
pub fn load(path: &Path) -> Result<Config, Error> {
    let unreadable = |error| {
        Error::new(format!(
            "cannot read the config: {error}. Name it with --config, or write one with `spool init`"
        ))
        .in_file(path)
    };
    let bytes = read_bounded(path).map_err(unreadable)?;
    let absolute = std::path::absolute(path).map_err(unreadable)?;
    let base_dir = absolute.parent().unwrap_or(&absolute);
    let mut config =
        parse(&bytes, base_dir, &|name| std::env::var(name).ok()).map_err(|error| error.in_file(path))?;
    for pipeline in &mut config.pipelines {
        if let Format::Protobuf(schema) = &mut pipeline.clickhouse.decode.format {
            schema.load()?;
        }
    }
    Ok(config)
}

/// Checks the contents of a config file, touching neither the disk nor the real environment.
pub fn parse(bytes: &[u8], base_dir: &Path, env: &dyn Fn(&str) -> Option<String>) -> Result<Config, Error> {
    let root = yaml::read(bytes)?;
    let context =
        field::Context { base_dir, env, notices: Default::default(), resolved_bytes: Default::default() };
    resolve::config(field::Field::root(&root, &context))
}

/// Reads at most one byte more than the limit, so that the caller can tell that it was passed.
fn read_bounded(path: &Path) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_FILE_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    Ok(bytes)
}

impl Config {
    /// The pipeline of that name, or all of them.
    pub fn select(&self, name: Option<&str>) -> Result<Vec<&Pipeline>, Error> {
        let Some(name) = name else { return Ok(self.pipelines.iter().collect()) };
        match self.pipelines.iter().find(|pipeline| pipeline.name == name) {
            Some(pipeline) => Ok(vec![pipeline]),
            None => {
                let names: Vec<_> = self.pipelines.iter().map(|pipeline| pipeline.name.as_str()).collect();
                Err(Error::new(format!("the config has no pipeline {name:?}; it has: {}", names.join(", "))))
            }
        }
    }
}

impl Secret {
    /// The password or token as it is now.
    pub fn read(&self) -> Result<SecretString, Error> {
        let path = match self {
            Self::Value(value) => return Ok(value.clone()),
            Self::File(path) => path,
        };
        let text = read_secret_file(path)?;
        if text.expose_secret().contains(['\0', '\r', '\n']) {
            return Err(Error::new("the file must hold only the secret, on one line").in_file(path));
        }
        Ok(text)
    }
}

/// A secret of any number of lines, without the byte-order mark and last line ending that an editor adds.
pub fn read_secret_file(path: &Path) -> Result<SecretString, Error> {
    let fail = |message: String| Error::new(message).in_file(path);
    let bytes = read_bounded(path).map_err(|error| {
        fail(format!("cannot read the secret: {error}. Check the path, and that spool's user may read it"))
    })?;
    let (text, _, malformed) = encoding_rs::UTF_8.decode(&bytes);
    if malformed || bytes.len() > MAX_FILE_BYTES {
        return Err(fail("the file must hold only the secret, in UTF-8".into()));
    }
    Ok(text.trim_end_matches(['\r', '\n']).into())
}
