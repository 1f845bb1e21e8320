//! A note of the newest store that Felix may have been given in this boot.
//!
//! The stored copy is written later, so after a crash it may be older than the firewall. The note is rewritten before each
//! change reaches Felix. It is kept in memory-backed storage, and is never flushed.

use std::{
    fs::{File, OpenOptions},
    os::unix::fs::{FileExt, OpenOptionsExt},
    path::Path,
    time::Duration,
};

use anyhow::{Context, Result};
use serval_protocol::{content::Digest, freshness::Evidence};
use serval_relay::ServedView;

use crate::machine::network;

/// The note has the boot's id, the digest, the evidence, the uptime in milliseconds, and
/// a byte that is 1 if the host has a HostEndpoint. A note that ends before that byte reads as 0.
const LENGTH: usize = 32 + 32 + Evidence::BYTES + 8 + 1;

pub struct ServedNote {
    file: File,
    boot: blake3::Hash,
}

impl ServedNote {
    /// Also returns what an earlier agent noted in this boot.
    pub fn open(path: &Path) -> Result<(Self, Option<(ServedView, Evidence)>)> {
        let mut note = [0; LENGTH];
        let opened = OpenOptions::new().read(true).write(true).create(true).truncate(false).mode(0o600).open(path);
        let opened = opened.and_then(|file| {
            file.read_at(&mut note, 0)?;
            // With its space taken now, no later write can find the file system full.
            file.write_all_at(&note, 0).map(|()| file)
        });
        let file = opened.with_context(|| format!("cannot write {}", path.display()))?;
        let opened = Self { file, boot: network::boot_id() };
        let served = opened.parse(&note);
        Ok((opened, served))
    }

    fn parse(&self, note: &[u8]) -> Option<(ServedView, Evidence)> {
        let (digest, rest) = note.strip_prefix(self.boot.as_bytes())?.split_first_chunk()?;
        let (evidence, rest) = rest.split_first_chunk()?;
        let (millis, rest) = rest.split_first_chunk()?;
        let changed = Duration::from_millis(u64::from_le_bytes(*millis));
        let served = ServedView { digest: Digest(*digest), changed, has_endpoint: rest == [1] };
        Some((served, Evidence::from_bytes(*evidence)))
    }

    pub fn record(&self, served: ServedView, evidence: Evidence) -> std::io::Result<()> {
        let millis = served.changed.as_millis() as u64;
        let note = [
            &self.boot.as_bytes()[..],
            &served.digest.0,
            &evidence.to_bytes(),
            &millis.to_le_bytes(),
            &[served.has_endpoint.into()],
        ];
        self.file.write_all_at(&note.concat(), 0)
    }
}
