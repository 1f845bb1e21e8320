//! The one secret that replicas share. Each use derives keys of its own from it.

use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, ensure};
use aws_lc_rs::{hmac, rand};
use serval_files::Live;

const MIN_SECRET: usize = 32;

/// Follows the file, and gives each secret to `derive`. Without a file the secret is random, and this process's alone.
pub fn follow<T>(
    what: &'static str,
    path: Option<PathBuf>,
    derive: impl Fn(hmac::Key) -> T + Send + Sync + 'static,
) -> Result<Live<T>> {
    let keys = Live::new(what, move |files| {
        let root = match &path {
            Some(path) => files.parse(path, |text| {
                ensure!(text.trim().len() >= MIN_SECRET, "it must hold at least {MIN_SECRET} random characters");
                Ok(hmac::Key::new(hmac::HMAC_SHA256, text.trim().as_bytes()))
            }),
            None => {
                hmac::Key::generate(hmac::HMAC_SHA256, &rand::SystemRandom::new()).map_err(|_| anyhow!("no randomness"))
            }
        }?;
        Ok(derive(root))
    });
    keys.context("SERVAL_TICKET_SECRET_PATH")
}
