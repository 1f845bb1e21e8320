//! The records that have not been delivered, on disk.
//!
//! A window has one file for each kind of record, such as `17.flows`, which holds lines of JSON compressed with zstd.
//! The open window's files are replaced as it grows, and are not sent yet. To the next agent they are like any others.

use std::{
    collections::BTreeMap,
    fs,
    io::{self, Read, Write},
    path::PathBuf,
};

use serde_json::Value;
use tracing::warn;

use crate::files;

/// Days of an ordinary server's flows. Beyond it, the oldest records go.
pub const MAX_SPOOL_BYTES: u64 = 64 << 20;
/// A file takes whole blocks.
const BLOCK_BYTES: u64 = 4096;
/// What cannot be written stays in memory, where it counts this many times.
const MEMORY_WEIGHT: u64 = 16;
/// Of one file's lines. No window comes near it.
const MAX_TEXT_BYTES: u64 = 32 << 20;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, strum::Display, strum::EnumString)]
#[strum(serialize_all = "lowercase")]
pub enum RecordKind {
    Flows,
    Rules,
}

impl RecordKind {
    pub const ALL: [Self; 2] = [Self::Flows, Self::Rules];
}

/// A window's number, and a kind.
type FileName = (u64, RecordKind);

#[derive(Default)]
struct SpoolFile {
    /// What it counts for.
    weight: u64,
    /// Its content, if that could not be written.
    unwritten: Option<Vec<u8>>,
    /// The bytes of its lines that are done with. The next agent sends those again.
    done: usize,
}

pub struct LogSpool {
    folder: PathBuf,
    limit: u64,
    files: BTreeMap<FileName, SpoolFile>,
    open_window: u64,
    /// Records that were given up since the last [`Self::take_lost`].
    lost: u64,
}

/// The oldest records of one kind.
pub struct RecordBatch {
    pub kind: RecordKind,
    pub lines: String,
    /// The window of the last line, the byte after that line, and whether the window ends there.
    end: (u64, usize, bool),
}

impl RecordBatch {
    pub fn records(&self) -> u64 {
        self.lines.lines().count() as u64
    }
}

impl LogSpool {
    /// Creates nothing.
    pub fn open(folder: PathBuf, limit: u64) -> Self {
        let mut files = BTreeMap::new();
        for entry in fs::read_dir(&folder).into_iter().flatten().flatten() {
            let name = entry.file_name().to_string_lossy().into_owned();
            let parsed = name.split_once('.').and_then(|(window, kind)| window.parse().ok().zip(kind.parse().ok()));
            if let Some(name) = parsed {
                let weight = entry.metadata().map_or(0, |file| file.len().next_multiple_of(BLOCK_BYTES));
                files.insert(name, SpoolFile { weight, ..SpoolFile::default() });
            } else if files::unfinished(&entry.path().with_extension("")) == entry.path() {
                let _ = fs::remove_file(entry.path());
            }
        }
        let open_window = files.keys().next_back().map_or(0, |(window, _): &FileName| window.saturating_add(1));
        Self { folder, limit, files, open_window, lost: 0 }
    }

    pub fn bytes(&self) -> u64 {
        self.files.values().map(|file| file.weight).sum()
    }

    pub fn take_lost(&mut self) -> u64 {
        std::mem::take(&mut self.lost)
    }

    /// Replaces what the open window has of this kind.
    pub fn write(&mut self, kind: RecordKind, records: impl Iterator<Item = Value>) {
        let name = (self.open_window, kind);
        let content = compress(records).expect("a vector takes every write");
        let written =
            files::create_folder(&self.folder).and_then(|()| files::replace_bytes(&self.path(name), &content));
        let weight = (content.len() as u64).next_multiple_of(BLOCK_BYTES);
        let file = match written {
            Ok(()) => SpoolFile { weight, ..SpoolFile::default() },
            Err(error) => {
                if self.files.values().all(|file| file.unwritten.is_none()) {
                    warn!("log records are kept in memory, where a restart loses them: {error:#}");
                }
                SpoolFile { weight: weight * MEMORY_WEIGHT, unwritten: Some(content), done: 0 }
            }
        };
        self.files.insert(name, file);
        while self.bytes() > self.limit
            && let Some((&oldest, file)) = self.files.first_key_value()
            && oldest.0 < self.open_window
        {
            self.lost +=
                self.read(oldest).map_or(1, |text| text.get(file.done..).unwrap_or_default().lines().count() as u64);
            self.remove(oldest);
        }
    }

    /// Lets the open window be sent.
    pub fn close_window(&mut self) {
        self.open_window = self.open_window.saturating_add(1);
    }

    /// Up to `most` bytes, or one record that is longer. They stay in the spool until [`Self::finish`].
    pub fn oldest(&mut self, kind: RecordKind, most: usize) -> Option<RecordBatch> {
        let mut batch = RecordBatch { kind, lines: String::new(), end: (0, 0, false) };
        for name in self.closed(kind) {
            let text = match self.read(name) {
                Ok(text) => text,
                Err(error) => {
                    warn!("the log records in {} are lost: {error}", self.path(name).display());
                    self.lost += 1;
                    self.remove(name);
                    continue;
                }
            };
            let mut done = self.files[&name].done;
            for line in text.get(done..).unwrap_or_default().split_inclusive('\n') {
                if !batch.lines.is_empty() && batch.lines.len() + line.len() > most {
                    return Some(batch);
                }
                batch.lines += line;
                done += line.len();
                batch.end = (name.0, done, done == text.len());
            }
        }
        (!batch.lines.is_empty()).then_some(batch)
    }

    /// Takes a batch out, and says whether more of its kind wait.
    pub fn finish(&mut self, &RecordBatch { kind, end: (last, done, is_whole), .. }: &RecordBatch) -> bool {
        for name in self.closed(kind).into_iter().filter(|(window, _)| *window < last || *window == last && is_whole) {
            self.remove(name);
        }
        self.files.entry((last, kind)).and_modify(|file| file.done = done);
        !self.closed(kind).is_empty()
    }

    /// Removes the folder, with all that is in it.
    pub fn clear(&mut self) {
        let _ = fs::remove_dir_all(&self.folder);
        self.files.clear();
    }

    fn closed(&self, kind: RecordKind) -> Vec<FileName> {
        self.files.keys().filter(|name| name.0 < self.open_window && name.1 == kind).copied().collect()
    }

    fn path(&self, (window, kind): FileName) -> PathBuf {
        self.folder.join(format!("{window}.{kind}"))
    }

    fn read(&self, name: FileName) -> io::Result<String> {
        let content = self.files[&name].unwritten.clone().map_or_else(|| fs::read(self.path(name)), Ok)?;
        let text = io::read_to_string(zstd::Decoder::new(&*content)?.take(MAX_TEXT_BYTES))?;
        if text.ends_with('\n') { Ok(text) } else { Err(io::ErrorKind::UnexpectedEof.into()) }
    }

    fn remove(&mut self, name: FileName) {
        self.files.remove(&name);
        let _ = fs::remove_file(self.path(name));
    }
}

fn compress(records: impl Iterator<Item = Value>) -> io::Result<Vec<u8>> {
    // The lowest level takes the least memory.
    let mut encoder = zstd::Encoder::new(Vec::new(), 1)?;
    encoder.include_checksum(true)?;
    for record in records {
        encoder.write_all(format!("{record}\n").as_bytes())?;
    }
    encoder.finish()
}
