//! How the config that runs stands to its file, and what came of the last reload.

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct RunningConfig {
    pub file: String,
    /// Equal on boxes that run the same file.
    pub hash: String,
    /// Whether the file has been changed since it was last read with success.
    pub differs: bool,
    /// Counts those that were refused too.
    pub reloads: u64,
    /// Why the last reload was refused, if it was.
    pub error: Option<String>,
    /// What the last reload has changed, as sentences.
    pub changes: Vec<String>,
    /// The pipelines that are still finishing a request before they follow it.
    pub pending: Vec<String>,
    /// The keys that the file has changed, and that keep their old values until a restart.
    pub needs_restart: Vec<String>,
}

impl RunningConfig {
    /// What is amiss, and the next step. `None` if the file is what runs.
    pub fn trouble(&self) -> Option<(String, &'static str)> {
        if let Some(error) = &self.error {
            let what = format!(
                "The last reload was refused, and the previous config is still in use: {}",
                super::words::sentence(error)
            );
            return Some((what, "Fix the file, and run `spool reload`."));
        }
        if self.differs {
            return Some((
                format!("{} differs from the config that runs.", self.file),
                "Run `spool reload`.",
            ));
        }
        let keys = Some(self.needs_restart.join(" and ")).filter(|keys| !keys.is_empty())?;
        Some((
            format!("The change to {keys} needs a restart."),
            "Restart the daemon.",
        ))
    }
}
