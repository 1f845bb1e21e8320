//! Writes files and folders that only their owner can read.

use std::{
    fs::{self, DirBuilder, File, OpenOptions},
    io::{self, Write},
    os::unix::fs::{DirBuilderExt, OpenOptionsExt},
    path::{self, Path},
};

use anyhow::{Context, Result};

use super::names::unfinished;

pub fn create_folder(dir: &Path) -> Result<()> {
    let created = DirBuilder::new().recursive(true).mode(0o700).create(dir);
    created.with_context(|| format!("cannot create {}", dir.display()))
}

/// Replaces a file whole or not at all, readable by its owner alone. On return it would survive a power cut.
pub fn replace(path: &Path, content: &str) -> Result<()> {
    if fs::read(path).is_ok_and(|old| old == content.as_bytes()) {
        return Ok(());
    }
    replace_bytes(path, content.as_bytes())
}

/// As [`replace`], even if the content is the same.
pub fn replace_bytes(path: &Path, content: &[u8]) -> Result<()> {
    // A command and the service may write one file at the same time.
    replace_after(path, content, File::lock)
}

/// As [`replace_bytes`], for a file that has one writer. No write of another file waits for it.
pub fn replace_unshared(path: &Path, content: &[u8]) -> Result<()> {
    replace_after(path, content, |_| Ok(()))
}

fn replace_after(path: &Path, content: &[u8], lock: fn(&File) -> io::Result<()>) -> Result<()> {
    let written = path::absolute(path).and_then(|path| -> io::Result<()> {
        let folder = File::open(path.parent().unwrap_or(&path))?;
        lock(&folder)?;
        let temporary = unfinished(&path);
        let _ = fs::remove_file(&temporary);
        let mut file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(&temporary)?;
        let replaced =
            file.write_all(content).and_then(|()| file.sync_all()).and_then(|()| fs::rename(&temporary, &path));
        replaced.inspect_err(|_| _ = fs::remove_file(&temporary))?;
        folder.sync_all()
    });
    written.with_context(|| format!("cannot write {}", path.display()))
}
