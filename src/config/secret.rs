//! A password or token, given in the config or in a file of its own.

use std::path::{Path, PathBuf};

use secrecy::{ExposeSecret, SecretString};

use super::{Error, MAX_FILE_BYTES, read_bounded};

#[derive(Debug, Clone)]
pub enum Secret {
    Value(SecretString),
    /// Read at each connection, so that it can be rotated without a restart.
    File(PathBuf),
}

impl PartialEq for Secret {
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Value(ours), Self::Value(theirs)) => {
                ours.expose_secret() == theirs.expose_secret()
            }
            (Self::File(ours), Self::File(theirs)) => ours == theirs,
            _ => false,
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
            return Err(
                Error::new("the file must hold only the secret, on one line").in_file(path),
            );
        }
        Ok(text)
    }
}

/// A secret of any number of lines, without the byte-order mark and last line ending that an editor
/// adds.
pub fn read_secret_file(path: &Path) -> Result<SecretString, Error> {
    let fail = |message: String| Error::new(message).in_file(path);
    let bytes = read_bounded(path).map_err(|error| {
        fail(format!(
            "cannot read the secret: {error}. Check the path, and that spool's user may read it"
        ))
    })?;
    let (text, _, malformed) = encoding_rs::UTF_8.decode(&bytes);
    if malformed || bytes.len() > MAX_FILE_BYTES {
        return Err(fail("the file must hold only the secret, in UTF-8".into()));
    }
    Ok(text.trim_end_matches(['\r', '\n']).into())
}
