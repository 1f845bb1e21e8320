//! The files that paths stand for, and their text.

use std::{
    collections::HashSet,
    fs::{self, File},
    io::{self, Read},
    path::{Path, PathBuf},
};

use encoding_rs::UTF_8;

use crate::{findings::Findings, place::Place};

/// The size of all files together. Ten thousand HostEndpoints, as kubectl prints them, take 10 MiB.
const MAX_BYTES: u64 = 64 << 20;
/// The most names that are looked at in all folders together.
const MAX_NAMES: usize = 100_000;
/// How deep folders may nest.
const MAX_FOLDER_DEPTH: usize = 32;
/// How much of a hidden file is searched for a sign of objects.
const HIDDEN_FILE_PEEK_BYTES: u64 = 2 << 20;
/// What kubectl reads in a folder, and the ending for assertions, which kubectl skips.
const ENDINGS: [&str; 4] = ["yaml", "yml", "json", "assert"];

pub(crate) struct SourceWalk<'a> {
    findings: &'a Findings,
    take: &'a mut dyn FnMut(&Path, Place, &str),
    /// The files and folders so far, with links resolved. Each is read once.
    seen: HashSet<PathBuf>,
    bytes: u64,
    names: usize,
}

impl<'a> SourceWalk<'a> {
    /// `take` is given the text of each file.
    pub(crate) fn new(findings: &'a Findings, take: &'a mut dyn FnMut(&Path, Place, &str)) -> Self {
        Self { findings, take, seen: HashSet::new(), bytes: 0, names: 0 }
    }

    /// `-` stands for `stdin`.
    pub(crate) fn read(&mut self, path: &Path, stdin: impl Read) {
        if path != Path::new("-") {
            self.visit(path, 0);
        } else if self.seen.insert(path.into()) {
            let place = Place::whole("standard input");
            match self.file(path, place.clone(), stdin) {
                // That is how the failure of an earlier command in a pipe looks.
                Ok(0) => self.findings.refuse(place, "it is empty"),
                Ok(_) => {}
                Err(error) => self.findings.refuse(place, error),
            }
        }
    }

    fn visit(&mut self, path: &Path, depth: usize) {
        // A pipe that a shell has made resolves to nothing.
        let is_new = self.seen.insert(path.canonicalize().unwrap_or_else(|_| path.into()));
        if !is_new || self.bytes > MAX_BYTES || self.names > MAX_NAMES || self.findings.is_full() {
            return;
        }
        let read = fs::metadata(path).and_then(|metadata| match metadata {
            _ if metadata.is_dir() => self.folder(path, depth),
            // To open a pipe that merely lies in a folder could take for ever.
            _ if depth > 0 && !metadata.is_file() => Err(io::Error::other("it is not a regular file")),
            _ => self.file(path, place_of(path), File::open(path)?).map(drop),
        });
        if let Err(error) = read {
            self.findings.refuse(place_of(path), error);
        }
    }

    fn folder(&mut self, folder: &Path, depth: usize) -> io::Result<()> {
        if depth > MAX_FOLDER_DEPTH {
            return Err(io::Error::other(format!("folders nest more than {MAX_FOLDER_DEPTH} levels")));
        }
        let entries = fs::read_dir(folder)?.take(MAX_NAMES + 1);
        let mut names = entries.map(|entry| Ok(entry?.file_name())).collect::<io::Result<Vec<_>>>()?;
        self.names += names.len();
        if self.names > MAX_NAMES {
            return Err(io::Error::other(format!("the folders hold more than {MAX_NAMES} files")));
        }
        names.sort();
        for name in names {
            let path = folder.join(&name);
            let has_ending = path.extension().is_some_and(|own| ENDINGS.iter().any(|ending| own == *ending));
            let is_wanted = match name.as_encoded_bytes().starts_with(b".") {
                true => has_ending && names_an_api(&path),
                false => has_ending || path.is_dir(),
            };
            if is_wanted {
                self.visit(&path, depth + 1);
            }
        }
        Ok(())
    }

    /// Returns its length.
    fn file(&mut self, path: &Path, place: Place, source: impl Read) -> io::Result<usize> {
        let mut bytes = Vec::new();
        self.bytes += source.take(MAX_BYTES.saturating_sub(self.bytes) + 1).read_to_end(&mut bytes)? as u64;
        if self.bytes > MAX_BYTES {
            return Err(io::Error::other(format!("the files have more than {} MiB", MAX_BYTES >> 20)));
        }
        let (text, _, is_malformed) = UTF_8.decode(&bytes);
        match text.find(|c| c == '\0' || is_malformed && c == char::REPLACEMENT_CHARACTER) {
            Some(at) => {
                let line = text[..at].matches('\n').count() as u32 + 1;
                self.findings.refuse(place.at(line), "this is not text in UTF-8, or in UTF-16 with a byte order mark");
            }
            None => (self.take)(path, place, &text),
        }
        Ok(bytes.len())
    }
}

/// kubectl applies hidden files too, but most are the settings of other tools.
fn names_an_api(path: &Path) -> bool {
    let mut start = Vec::new();
    path.is_file()
        && File::open(path).and_then(|file| file.take(HIDDEN_FILE_PEEK_BYTES).read_to_end(&mut start)).is_ok()
        && UTF_8.decode(&start).0.contains("apiVersion")
}

pub(crate) fn place_of(path: &Path) -> Place {
    Place::whole(&path.to_string_lossy())
}
