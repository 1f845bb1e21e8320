//! The agent's folders, which only their owner can read: one that lasts, and one for a single boot.

use std::{
    env,
    fs::{self, DirBuilder, File, OpenOptions},
    io::{self, Write},
    os::unix::{
        ffi::OsStrExt,
        fs::{DirBuilderExt, OpenOptionsExt},
    },
    path::{self, Path, PathBuf},
};

use anyhow::{Context, Result};
use serval_calico::KeyFormat;

use crate::settings::Host;

/// A Felix can outlive the agent, so the next agent must know which policy keys it holds.
pub const KEY_FORMAT: &str = "policy-key-format";
const SYSTEM_STATE: &str = "/var/lib/serval";
const SYSTEM_RUNTIME: &str = "/run/serval";

#[derive(Debug, Clone)]
pub struct State {
    folder: PathBuf,
    runtime: PathBuf,
}

impl State {
    /// Creates nothing.
    pub fn at(host: &Host) -> Result<Self> {
        let folder =
            host.state_dir.clone().or_else(default_dir).context("it is not set, and there is no home folder")?;
        // Collecting drops a slash at the end, so that each spelling of the folder has one id.
        let folder: PathBuf = path::absolute(folder)?.components().collect();
        let system = rustix::process::geteuid().is_root().then(|| SYSTEM_RUNTIME.into());
        let base = path::absolute(host.runtime_dir.clone().or(system).unwrap_or_else(|| folder.clone()))?;
        Ok(Self { runtime: base.join(id(&folder)), folder })
    }

    pub fn open(host: &Host) -> Result<Self> {
        let state = Self::at(host)?;
        create_folder(&state.folder).map(|()| state)
    }

    /// Tells this agent from another one on the same machine.
    pub fn id(&self) -> String {
        id(&self.folder)
    }

    /// Whether it is the folder that the packaged units use.
    pub fn is_systems(&self) -> bool {
        self.folder == Path::new(SYSTEM_STATE)
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.join(name)
    }

    pub fn runtime_folder(&self) -> &Path {
        &self.runtime
    }

    pub fn open_runtime(&self) -> Result<&Path> {
        create_folder(&self.runtime).context("--runtime-dir").map(|()| self.runtime_folder())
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
    replace_bytes(path, content.as_bytes())
}

/// As [`replace`], even if the content is the same.
pub fn replace_bytes(path: &Path, content: &[u8]) -> Result<()> {
    let written = path::absolute(path).and_then(|path| -> io::Result<()> {
        let folder = File::open(path.parent().unwrap_or(&path))?;
        // A command and the service may write one file at the same time.
        folder.lock()?;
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

/// Where a file's next content is written first. The name is fixed, so power cuts leave at most one such file.
pub fn unfinished(path: &Path) -> PathBuf {
    path.with_added_extension("unfinished")
}

fn id(folder: &Path) -> String {
    blake3::hash(folder.as_os_str().as_bytes()).to_hex()[..8].to_owned()
}

fn default_dir() -> Option<PathBuf> {
    if rustix::process::geteuid().is_root() {
        return Some(SYSTEM_STATE.into());
    }
    let base = env::var_os("XDG_STATE_HOME").filter(|dir| !dir.is_empty()).map(PathBuf::from);
    base.or_else(|| Some(env::home_dir()?.join(".local/state"))).map(|base| base.join("serval"))
}
