//! The file with the history of flows.

use std::{
    fs::File,
    io::{ErrorKind, Read},
};

use anyhow::Result;
use serval_history::{FlowHistory, MAX_STORED_BYTES};

use crate::files::{self, StateDir, StateFile};

/// `None` if there is no file.
pub fn read(state: &StateDir) -> Result<Option<FlowHistory>> {
    let mut bytes = Vec::new();
    match File::open(state.path(StateFile::FlowHistory)) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        file => file?.take(MAX_STORED_BYTES).read_to_end(&mut bytes)?,
    };
    Ok(Some(FlowHistory::from_bytes(&bytes)?))
}

/// Returns the file's length.
pub fn write(state: &StateDir, history: &FlowHistory) -> Result<usize> {
    let bytes = history.to_bytes()?;
    files::replace_unshared(&state.path(StateFile::FlowHistory), &bytes).map(|()| bytes.len())
}
