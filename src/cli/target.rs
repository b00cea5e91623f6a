//! Which config, and which of its pipelines, a command is about.

use std::path::PathBuf;

use anyhow::Context;

use super::Usage;
use crate::config::{self, Config, Outline};
use crate::{pipeline, status};

pub const DEFAULT_CONFIG: &str = "/etc/spool/spool.yaml";

#[derive(clap::Args)]
pub struct ConfigFile {
    /// The config file [default: spool.yaml if there is one here, else /etc/spool/spool.yaml]
    #[arg(short, long, value_name = "FILE", env = "SPOOL_CONFIG")]
    pub config: Option<PathBuf>,
}

#[derive(clap::Args)]
pub struct Pipelines {
    #[command(flatten)]
    pub file: ConfigFile,
    /// Only this pipeline
    #[arg(short, long, value_name = "NAME")]
    pub pipeline: Option<String>,
}

/// For commands that only read, and so need no config.
#[derive(clap::Args)]
pub struct Target {
    /// A spool directory, or one pipeline's folder, in place of a config
    #[arg(value_name = "DIR")]
    pub dir: Option<PathBuf>,
    #[command(flatten)]
    pub pipelines: Pipelines,
}

/// A spool directory, and pipelines in it by name. A pipeline that has never run has no folder yet.
pub struct Folders {
    pub spool_dir: PathBuf,
    pub pipelines: Vec<(String, PathBuf)>,
    /// The pipelines that the config names, if there is one.
    pub named: Option<Vec<String>>,
}

impl ConfigFile {
    pub fn path(&self) -> PathBuf {
        let here = Some(PathBuf::from("spool.yaml")).filter(|path| path.exists());
        self.config
            .clone()
            .or(here)
            .unwrap_or_else(|| DEFAULT_CONFIG.into())
    }

    pub fn load(&self) -> Result<Config, config::Error> {
        config::load(&self.path())
    }

    /// A mistake in the file is an error only if no daemon runs from it. If one does, its status
    /// says more.
    fn outline(&self) -> Result<Outline, config::Error> {
        let error = match self.load() {
            Ok(config) => return Ok(Outline::of(&config)),
            Err(error) if error.is_unset_variable() => return config::outline(&self.path()),
            Err(error) => error,
        };
        let dir = config::spool_dir(&self.path()).map_err(|_| error.clone())?;
        let status = status::ask_daemon(&dir).ok_or_else(|| error.clone())?;
        let runs_this_file = |file: &String| {
            std::fs::canonicalize(file)
                .is_ok_and(|file| self.path().canonicalize().is_ok_and(|ours| ours == file))
        };
        if !status
            .config
            .is_some_and(|config| runs_this_file(&config.file))
        {
            return Err(error);
        }
        super::say(&format!("warning: {error}"));
        Ok(Outline {
            dir,
            pipelines: status
                .pipelines
                .into_iter()
                .map(|pipeline| pipeline.name)
                .collect(),
        })
    }
}

impl Pipelines {
    pub fn load(&self) -> Result<(Config, Vec<config::Pipeline>), config::Error> {
        let config = self.file.load()?;
        let chosen = config
            .select(self.pipeline.as_deref())?
            .into_iter()
            .cloned()
            .collect();
        Ok((config, chosen))
    }
}

impl Target {
    /// With a config, its pipelines and then the folders that it no longer names.
    pub fn folders(&self) -> anyhow::Result<Folders> {
        let config = self
            .dir
            .is_none()
            .then(|| self.pipelines.file.outline())
            .transpose()?;
        let (spool_dir, mut pipelines) = match (&config, &self.dir) {
            (Some(config), _) => {
                let mut named: Vec<_> = config
                    .pipelines
                    .iter()
                    .map(|name| (name.clone(), config.dir.join(name)))
                    .collect();
                let found = if config.dir.exists() {
                    folders(&config.dir)?
                } else {
                    Vec::new()
                };
                named.extend(
                    found
                        .into_iter()
                        .filter(|(name, _)| !config.pipelines.contains(name)),
                );
                (config.dir.clone(), named)
            }
            (None, dir) => {
                let dir = dir.clone().unwrap_or_default();
                let dir = dir
                    .canonicalize()
                    .map_err(|error| Usage(format!("cannot open {}: {error}", dir.display())))?;
                if dir.is_file() {
                    return Err(Usage(format!(
                        "{} is a file: give a spool directory, or a config with --config",
                        dir.display()
                    ))
                    .into());
                }
                match (dir.parent(), dir.file_name()) {
                    (Some(parent), Some(name))
                        if pipeline::is_pipeline(&dir)
                            .with_context(|| format!("cannot read {}", dir.display()))? =>
                    {
                        (
                            parent.to_owned(),
                            vec![(name.to_string_lossy().into_owned(), dir.clone())],
                        )
                    }
                    _ => (dir.clone(), folders(&dir)?),
                }
            }
        };
        let names = pipelines
            .iter()
            .map(|(name, _)| name.as_str())
            .collect::<Vec<_>>()
            .join(", ");
        pipelines.retain(|(name, _)| {
            self.pipelines
                .pipeline
                .as_ref()
                .is_none_or(|wanted| wanted == name)
        });
        match &self.pipelines.pipeline {
            _ if names.is_empty() => {
                Err(Usage(format!("{} holds no spool", spool_dir.display())).into())
            }
            Some(wanted) if pipelines.is_empty() => {
                Err(Usage(format!("there is no pipeline {wanted}; there are: {names}")).into())
            }
            _ => Ok(Folders {
                spool_dir,
                pipelines,
                named: config.map(|config| config.pipelines),
            }),
        }
    }
}

fn folders(dir: &std::path::Path) -> anyhow::Result<Vec<(String, PathBuf)>> {
    pipeline::folders(dir).with_context(|| format!("cannot read {}", dir.display()))
}

/// For a command that needs a table. `purpose` completes "has no table to".
pub fn require_table(pipeline: &config::Pipeline, purpose: &str) -> anyhow::Result<()> {
    if pipeline.clickhouse.table.is_empty() {
        let name = &pipeline.name;
        anyhow::bail!(Usage(format!(
            "pipeline {name} has no table to {purpose}: set clickhouse.sink_table"
        )));
    }
    Ok(())
}
