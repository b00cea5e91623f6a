use std::fmt;
use std::path::{Path, PathBuf};

/// What is wrong with a config, where, and how to mend it.
///
/// It quotes neither the file nor a value: one misplaced space can put a password under any key.
#[derive(Debug, Clone)]
pub struct Error {
    file: Option<PathBuf>,
    line: Option<usize>,
    key: String,
    message: String,
    is_unset_variable: bool,
}

impl Error {
    pub(super) fn new(message: impl Into<String>) -> Self {
        Self {
            file: None,
            line: None,
            key: String::new(),
            message: message.into(),
            is_unset_variable: false,
        }
    }

    pub(super) fn unset_variable(name: &str) -> Self {
        let message = format!(
            "the environment variable {name} is not set; set it, or write $${{ for a literal ${{"
        );
        Self {
            is_unset_variable: true,
            ..Self::new(message)
        }
    }

    /// The same error, for a `${NAME}` whose name may be part of a password.
    pub(super) fn without_variable_name(self) -> Self {
        let message = "holds a ${NAME} that is not set in the environment; set it, or write $${ for a literal ${";
        if self.is_unset_variable {
            Self {
                message: message.into(),
                ..self
            }
        } else {
            self
        }
    }

    /// The file may then be right for a process with another environment.
    pub fn is_unset_variable(&self) -> bool {
        self.is_unset_variable
    }

    pub(super) fn on_line(self, line: usize) -> Self {
        Self {
            line: Some(line),
            ..self
        }
    }

    pub(super) fn for_key(self, key: &str) -> Self {
        Self {
            key: key.to_owned(),
            ..self
        }
    }

    pub(super) fn in_file(self, file: &Path) -> Self {
        Self {
            file: Some(file.to_owned()),
            ..self
        }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(file) = &self.file {
            write!(f, "{}: ", file.display())?;
        }
        if let Some(line) = self.line {
            write!(f, "line {line}: ")?;
        }
        if !self.key.is_empty() {
            write!(f, "{}: ", self.key.escape_debug())?;
        }
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}
