//! A value that follows the files that it was loaded from.

use std::{
    sync::{Arc, Mutex, PoisonError},
    time::{Duration, Instant},
};

use anyhow::Result;
use tracing::{info, warn};

use crate::Files;

/// How stale a value can be. Files are only looked at when the value is used.
const CHECK_INTERVAL: Duration = Duration::from_secs(1);

type Load<T> = dyn Fn(&mut Files) -> Result<T> + Send + Sync;

/// A reload that fails keeps the last good value, and is tried again.
pub struct Live<T> {
    what: &'static str,
    load: Box<Load<T>>,
    loaded: Mutex<Loaded<T>>,
}

/// The last good value, and the files that it came from.
struct Loaded<T> {
    value: Arc<T>,
    files: Files,
    checked: Instant,
    last_error: Option<String>,
}

impl<T> Live<T> {
    pub fn new(what: &'static str, load: impl Fn(&mut Files) -> Result<T> + Send + Sync + 'static) -> Result<Self> {
        let mut files = Files::default();
        let value = Arc::new(load(&mut files)?);
        let loaded = Mutex::new(Loaded { value, files, checked: Instant::now(), last_error: None });
        Ok(Self { what, load: Box::new(load), loaded })
    }

    pub fn get(&self) -> Arc<T> {
        self.get_at(Instant::now())
    }

    fn get_at(&self, now: Instant) -> Arc<T> {
        let mut loaded = self.loaded.lock().unwrap_or_else(PoisonError::into_inner);
        if now >= loaded.checked + CHECK_INTERVAL {
            loaded.checked = now;
            if loaded.files.changed() {
                self.reload(&mut loaded);
            }
        }
        loaded.value.clone()
    }

    fn reload(&self, loaded: &mut Loaded<T>) {
        let mut files = Files::default();
        match (self.load)(&mut files) {
            Ok(value) => {
                (loaded.value, loaded.files, loaded.last_error) = (Arc::new(value), files, None);
                info!("reloaded {}", self.what);
            }
            Err(error) => {
                let error = format!("{error:#}");
                if loaded.last_error.as_ref() != Some(&error) {
                    warn!(error, "cannot reload {}; keeping what was loaded before", self.what);
                }
                loaded.last_error = Some(error);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::{fs, os::unix::fs::symlink};

    use super::*;

    #[test]
    fn follows_a_swapped_link_and_outlives_a_bad_file() {
        let dir = tempfile::tempdir().unwrap();
        let link = dir.path().join("link");
        let point_at = |content: &str| {
            fs::write(dir.path().join(content), content).unwrap();
            symlink(content, dir.path().join("new")).unwrap();
            fs::rename(dir.path().join("new"), &link).unwrap();
        };
        point_at("1");
        let path = link.clone();
        let live = Live::new("a number", move |files| files.parse(&path, |text| Ok(text.parse::<u8>()?))).unwrap();
        let mut now = Instant::now();
        for (content, expected) in [("2", 2), ("bad", 2), ("3", 3)] {
            point_at(content);
            now += CHECK_INTERVAL;
            assert_eq!(*live.get_at(now), expected);
        }
    }
}
