//! The agent's folders, which only their owner can read: one that lasts, and one for a single boot.

use std::{
    env, fs,
    os::unix::ffi::OsStrExt,
    path::{self, Path, PathBuf},
};

use anyhow::{Context, Result};
use serval_calico::KeyFormat;

use super::{
    names::{RuntimeFile, StateFile},
    replace::{create_folder, replace},
};
use crate::settings::HostSettings;

const SYSTEM_STATE: &str = "/var/lib/serval";
const SYSTEM_RUNTIME: &str = "/run/serval";

#[derive(Debug, Clone)]
pub struct StateDir {
    folder: PathBuf,
    pub runtime: PathBuf,
    /// Tells this agent from another one on the same machine.
    pub id: String,
}

impl StateDir {
    /// Creates nothing.
    pub fn at(host: &HostSettings) -> Result<Self> {
        let folder =
            host.state_dir.clone().or_else(default_dir).context("it is not set, and there is no home folder")?;
        // Collecting drops a slash at the end, so that each spelling of the folder has one id.
        let folder: PathBuf = path::absolute(folder)?.components().collect();
        let system = rustix::process::geteuid().is_root().then(|| SYSTEM_RUNTIME.into());
        let base = path::absolute(host.runtime_dir.clone().or(system).unwrap_or_else(|| folder.clone()))?;
        let id = blake3::hash(folder.as_os_str().as_bytes()).to_hex()[..8].to_owned();
        Ok(Self { runtime: base.join(&id), folder, id })
    }

    pub fn open(host: &HostSettings) -> Result<Self> {
        let state = Self::at(host)?;
        create_folder(&state.folder).map(|()| state)
    }

    /// Whether it is the folder that the packaged units use.
    pub fn is_systems(&self) -> bool {
        self.folder == Path::new(SYSTEM_STATE)
    }

    pub fn path(&self, file: StateFile) -> PathBuf {
        self.folder.join(file.name())
    }

    pub fn runtime_path(&self, file: RuntimeFile) -> PathBuf {
        self.runtime.join(file.name())
    }

    /// The usual place, and the spare one.
    pub fn status_sockets(&self) -> [PathBuf; 2] {
        [self.path(StateFile::StatusSocket), self.runtime_path(RuntimeFile::SpareStatusSocket)]
    }

    pub fn open_runtime(&self) -> Result<&Path> {
        create_folder(&self.runtime).context("--runtime-dir").map(|()| self.runtime.as_path())
    }

    /// Where to write `file`, in a runtime folder that exists.
    pub fn prepare(&self, file: RuntimeFile) -> Result<PathBuf> {
        self.open_runtime().map(|_| self.runtime_path(file))
    }

    pub fn write(&self, file: StateFile, content: &str) -> Result<()> {
        replace(&self.path(file), content)
    }

    pub fn key_format(&self) -> Option<KeyFormat> {
        let name = fs::read_to_string(self.path(StateFile::KeyFormat)).ok()?;
        [KeyFormat::Legacy, KeyFormat::Modern].into_iter().find(|format| format.name() == name.trim())
    }

    pub fn set_key_format(&self, format: KeyFormat) -> Result<()> {
        self.write(StateFile::KeyFormat, &format!("{}\n", format.name()))
    }
}

fn default_dir() -> Option<PathBuf> {
    if rustix::process::geteuid().is_root() {
        return Some(SYSTEM_STATE.into());
    }
    let base = env::var_os("XDG_STATE_HOME").filter(|dir| !dir.is_empty()).map(PathBuf::from);
    base.or_else(|| Some(env::home_dir()?.join(".local/state"))).map(|base| base.join("serval"))
}
