//! A line of a file, and what is wrong there.

use std::{error::Error, fmt, sync::Arc};

use serde::{Serialize, Serializer};
use serval_cli::printable;

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Place {
    /// It is safe to print.
    pub file: Arc<str>,
    /// Counted from 1, and 0 for the whole file.
    pub line: u32,
}

impl Place {
    pub(crate) fn whole(file: &str) -> Self {
        Self { file: printable(file).into(), line: 0 }
    }

    pub(crate) fn at(&self, line: u32) -> Self {
        Self { file: self.file.clone(), line }
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.line == 0 { f.write_str(&self.file) } else { write!(f, "{}:{}", self.file, self.line) }
    }
}

impl Serialize for Place {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

/// A fault, or a note on something that is skipped or assumed.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct FileError {
    pub place: Place,
    pub message: String,
}

impl FileError {
    /// Whatever in `message` is not printable is escaped.
    pub fn new(place: Place, message: impl fmt::Display) -> Self {
        Self { place, message: printable(&message.to_string()) }
    }
}

impl fmt::Display for FileError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.place, self.message)
    }
}

impl Error for FileError {}

/// They are shown one on each line.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct FileErrors(pub Vec<FileError>);

impl fmt::Display for FileErrors {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&Vec::from_iter(self.0.iter().map(FileError::to_string)).join("\n"))
    }
}

impl Error for FileErrors {}
