//! Where a config's spool lies, for commands that only look at it. They must work when the rest of
//! the file does not: a variable may be set only for the service, and a reload may just have been
//! refused.

use std::path::{Path, PathBuf};

use super::field::Field;
use super::pipelines::named_sections;
use super::section::Section;
use super::{Config, Error, keys, read_file, resolve, with_root, yaml};

pub struct Outline {
    pub dir: PathBuf,
    pub pipelines: Vec<String>,
}

impl Outline {
    pub fn of(config: &Config) -> Self {
        let pipelines = config
            .pipelines
            .iter()
            .map(|pipeline| pipeline.name.clone())
            .collect();
        Self {
            dir: config.dir.clone(),
            pipelines,
        }
    }
}

/// Reads `spool.dir` and the pipelines' names, and no other value.
pub fn outline(path: &Path) -> Result<Outline, Error> {
    with_root(path, |root| {
        let top = Section::open(root.clone(), keys::TOP)?;
        let pipelines = named_sections(&top)?
            .iter()
            .map(|(name, _)| (*name).to_owned())
            .collect();
        Ok(Outline {
            dir: resolve::spool_dir(&root)?,
            pipelines,
        })
    })
}

/// `spool.dir`, even if the lines outside the `spool` section are not YAML.
pub fn spool_dir(path: &Path) -> Result<PathBuf, Error> {
    // The error of the whole file is the one with the right line.
    with_root(path, |root| resolve::spool_dir(&root))
        .or_else(|error| dir_of_section(path).or(Err(error)))
}

fn dir_of_section(path: &Path) -> Result<PathBuf, Error> {
    let (bytes, file) = read_file(path)?;
    let (text, _, _) = encoding_rs::UTF_8.decode(&bytes);
    let mut lines = text.lines().skip_while(|line| !line.starts_with("spool:"));
    let heading = lines.next();
    let indented = lines.take_while(|line| !line.starts_with(char::is_alphabetic));
    let section = Vec::from_iter(heading.into_iter().chain(indented)).join("\n");
    let root = yaml::read(section.as_bytes())?;
    resolve::spool_dir(&Field::root(&root, &super::context_of(&file)))
}
