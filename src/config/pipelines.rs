//! The `pipelines` section: their names, and each one's keys laid over the shared ones.

use super::section::Section;
use super::{Error, keys};

pub const DEFAULT_PIPELINE: &str = "default";
const MAX_PIPELINES: usize = 256;

pub fn named_sections<'a>(top: &Section<'a>) -> Result<Vec<(&'a str, Section<'a>)>, Error> {
    let Some(listed) = top.get("pipelines") else {
        return Ok(vec![(DEFAULT_PIPELINE, top.clone())]);
    };
    let entries = listed.entries()?;
    if entries.is_empty() || entries.len() > MAX_PIPELINES {
        return Err(listed.error(format!(
            "list 1 to {MAX_PIPELINES} pipelines, or remove the key"
        )));
    }
    let mut named: Vec<(&str, Section)> = Vec::new();
    for (name, field) in entries {
        check_name(name).map_err(|message| field.error(message))?;
        if let Some((other, _)) = named
            .iter()
            .find(|(other, _)| other.eq_ignore_ascii_case(name))
        {
            return Err(field.error(format!(
                "would share a folder with {other} on a disk that ignores case; rename it"
            )));
        }
        if let Some(spool) = field.child("spool") {
            return Err(spool.error(
                "spool is set once, at the top level; for a share, put max_size directly in the pipeline",
            ));
        }
        named.push((name, Section::open(field, keys::PIPELINE)?.over(top)));
    }
    Ok(named)
}

fn check_name(name: &str) -> Result<(), &'static str> {
    let allowed = |c: char| c.is_ascii_alphanumeric() || "_-.".contains(c);
    if name.is_empty()
        || name.len() > 64
        || name.starts_with(['.', '-'])
        || !name.chars().all(allowed)
    {
        return Err(
            "a pipeline's name is its folder's: use up to 64 of a-z A-Z 0-9 _ - . and begin with neither . nor -",
        );
    }
    if ["history", "lock", "status.sock"]
        .iter()
        .any(|ours| name.eq_ignore_ascii_case(ours))
    {
        return Err("spool keeps a file or folder of its own under this name; choose another");
    }
    // A pipeline could be called `decode` before that was a key.
    if keys::PIPELINE.contains(&name) && name != "decode" {
        return Err("is a key, where a pipeline's name belongs; indent it under a name");
    }
    Ok(())
}
