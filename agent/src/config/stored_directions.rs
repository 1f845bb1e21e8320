//! What the agent remembers of the cluster's directions, for a boot at which its own endpoint does not answer.

use std::path::Path;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use serval_enrollment::Directions;

use crate::files::{self, KubeconfigFile};

const MAX_LEFT: usize = 16;

/// The file's version is that of its directions.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct StoredDirections {
    pub directions: Option<Directions>,
    /// The endpoints that this host has moved from, the latest last.
    left: Vec<String>,
}

impl StoredDirections {
    /// A file that cannot be read counts as none, since the cluster has the directions too.
    pub fn load(kubeconfig: &Path) -> Self {
        let bytes = std::fs::read(KubeconfigFile::Directions.beside(kubeconfig)).unwrap_or_default();
        serde_json::from_slice(&bytes).unwrap_or_default()
    }

    pub fn save(&self, kubeconfig: &Path) -> Result<()> {
        files::replace(&KubeconfigFile::Directions.beside(kubeconfig), &serde_json::to_string(self)?)
    }

    pub fn has_left(&self, server: &str) -> bool {
        self.left.iter().any(|left| Directions::is_same(left, server))
    }

    pub fn leave(&mut self, server: &str) {
        self.left.retain(|left| left != server);
        self.left.push(server.to_owned());
        self.left.drain(..self.left.len().saturating_sub(MAX_LEFT));
    }

    /// The last endpoint that worked before `current`, for as long as the cluster serves it.
    pub fn fallback(&self, current: &str) -> Option<&str> {
        let directions = self.directions.as_ref()?;
        self.left.iter().rfind(|left| *left != current && directions.is_former(left)).map(String::as_str)
    }
}
