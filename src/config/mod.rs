//! The config file: reading it, checking it, and what it comes to.
//!
//! `yaml` turns bytes into a tree of text with line numbers, `section` lays a pipeline's keys over the
//! shared ones, and `resolve` and the file of each section give each key its type. A value gets its
//! type from its key and never from its looks, so a password of `007` stays `007`.

mod address;
mod clickhouse;
mod decode;
mod digest;
mod error;
mod field;
pub mod filter;
mod fleet;
mod model;
mod nats;
mod outline;
mod overlap;
mod resolve;
mod rows;
mod section;
#[cfg(test)]
mod tests;
mod units;
mod yaml;

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use secrecy::{ExposeSecret, SecretString};

pub use address::listen as parse_listen;
#[cfg(any(test, fuzzing))]
pub use decode::Schema;
pub use decode::{Compression, Decode, EACH, Format};
pub use digest::Digest;
pub use error::Error;
pub use model::*;
pub use nats::{overlap as subjects_overlap, subject as parse_subject};
pub use outline::{Outline, outline, spool_dir};
pub use resolve::DEFAULT_DIR;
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

/// The table that boxes report to. Nothing else in the file needs to be there, or to have its variables set.
pub fn load_status_table(path: &Path) -> Result<Option<ClickHouse>, Error> {
    with_root(path, |root| fleet::status_table(&Section::open(root, resolve::TOP_KEYS)?))
}

/// Of the file as it is now.
pub fn digest(path: &Path) -> Result<Digest, Error> {
    with_root(path, |root| Ok(Digest::of(root.node)))
}

/// Checks the contents of a config file, touching neither the disk nor the real environment.
pub fn parse(bytes: &[u8], base_dir: &Path, env: &dyn Fn(&str) -> Option<String>) -> Result<Config, Error> {
    resolve::config(Field::root(&yaml::read(bytes)?, &Context::new(base_dir, env)))
}

/// Gives `read` the file's tree, with the real environment.
fn with_root<T>(path: &Path, read: impl FnOnce(Field) -> Result<T, Error>) -> Result<T, Error> {
    let (bytes, file) = read_file(path)?;
    let value = yaml::read(&bytes).and_then(|root| read(Field::root(&root, &context_of(&file))));
    value.map_err(|error| error.in_file(path))
}

fn context_of(file: &Path) -> Context<'_> {
    Context::new(file.parent().unwrap_or(file), &|name| std::env::var(name).ok())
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
    File::open(path)?.take(MAX_FILE_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    Ok(bytes)
}

impl Config {
    pub fn pipeline(&self, name: &str) -> Option<&Pipeline> {
        self.pipelines.iter().find(|pipeline| pipeline.name == name)
    }

    /// The pipeline of that name, or all of them.
    pub fn select(&self, name: Option<&str>) -> Result<Vec<&Pipeline>, Error> {
        let Some(name) = name else { return Ok(self.pipelines.iter().collect()) };
        match self.pipeline(name) {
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
