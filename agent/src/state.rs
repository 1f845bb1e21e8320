//! The agent's folder, which only its owner can read.

use std::{
    env,
    fs::{self, DirBuilder},
    io::Write,
    os::unix::fs::DirBuilderExt,
    path::{self, Path, PathBuf},
};

use anyhow::{Context, Result};
use serval_protocol::keys::KeyFormat;
use tempfile::NamedTempFile;

/// A Felix can outlive the agent, so the next agent must know which policy keys it holds.
const KEY_FORMAT: &str = "policy-key-format";

#[derive(Debug, Clone)]
pub struct State(PathBuf);

impl State {
    /// Creates nothing.
    pub fn at(dir: Option<PathBuf>) -> Result<Self> {
        Ok(Self(path::absolute(dir.or_else(default_dir).context("it is not set, and there is no home folder")?)?))
    }

    pub fn open(dir: Option<PathBuf>) -> Result<Self> {
        let state = Self::at(dir)?;
        create_folder(&state.0).map(|()| state)
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.join(name)
    }

    pub fn write(&self, name: &str, content: &str) -> Result<()> {
        replace(&self.path(name), content)
    }

    pub fn key_format(&self) -> Option<KeyFormat> {
        let name = fs::read_to_string(self.path(KEY_FORMAT)).ok()?;
        [KeyFormat::Legacy, KeyFormat::Modern].into_iter().find(|format| format.name() == name.trim())
    }

    pub fn set_key_format(&self, format: KeyFormat) -> Result<()> {
        self.write(KEY_FORMAT, &format!("{}\n", format.name()))
    }
}

pub fn create_folder(dir: &Path) -> Result<()> {
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(dir)
        .with_context(|| format!("cannot create {}", dir.display()))
}

/// Replaces a file whole or not at all, readable by its owner alone. On return it would survive a power cut.
pub fn replace(path: &Path, content: &str) -> Result<()> {
    if fs::read(path).is_ok_and(|old| old == content.as_bytes()) {
        return Ok(());
    }
    let written = path::absolute(path).and_then(|path| {
        let dir = path.parent().unwrap_or(&path);
        let mut file = NamedTempFile::new_in(dir)?;
        file.write_all(content.as_bytes())?;
        file.as_file().sync_all()?;
        file.persist(&path)?;
        fs::File::open(dir)?.sync_all()
    });
    written.with_context(|| format!("cannot write {}", path.display()))
}

fn default_dir() -> Option<PathBuf> {
    if rustix::process::geteuid().is_root() {
        return Some("/var/lib/serval".into());
    }
    let base = env::var_os("XDG_STATE_HOME").filter(|dir| !dir.is_empty()).map(PathBuf::from);
    base.or_else(|| Some(env::home_dir()?.join(".local/state"))).map(|base| base.join("serval"))
}
