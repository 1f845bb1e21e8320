//! Reads the text files that people edit, and follows their changes.

#![forbid(unsafe_code)]

mod live;

use std::{
    fs::{self, File},
    io::Read,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
pub use live::Live;
use tracing::warn;

/// The largest file that is read. A token file for 100,000 hosts fits.
pub const MAX_FILE_BYTES: u64 = 32 * 1024 * 1024;

/// Reads files and remembers which, so that [`Live`] can tell when one changes.
#[derive(Debug, Default)]
pub struct Files {
    seen: Vec<(PathBuf, Option<Stamp>)>,
}

/// Device, inode, size and change time. It follows symbolic links, so the swap of a mounted Secret shows.
type Stamp = (u64, u64, u64, i64, i64);

fn stamp(path: &Path) -> Option<Stamp> {
    fs::metadata(path).ok().map(|file| (file.dev(), file.ino(), file.size(), file.ctime(), file.ctime_nsec()))
}

impl Files {
    /// A file's text, by way of [`decode`].
    pub fn text(&mut self, path: &Path) -> Result<String> {
        self.seen.push((path.to_owned(), stamp(path)));
        let mut bytes = Vec::new();
        File::open(path)
            .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes))
            .with_context(|| format!("cannot read {}", path.display()))?;
        ensure!(bytes.len() as u64 <= MAX_FILE_BYTES, "{} is over {MAX_FILE_BYTES} bytes", path.display());
        Ok(decode(&bytes))
    }

    /// Reads a file and parses it. An error names the file, and the first line that [`decode`] could not read.
    pub fn parse<T>(&mut self, path: &Path, parse: impl FnOnce(&str) -> Result<T>) -> Result<T> {
        let text = self.text(path)?;
        let Some(index) = text.lines().position(|line| line.contains(char::REPLACEMENT_CHARACTER)) else {
            return parse(&text).with_context(|| path.display().to_string());
        };
        let advice = format!("{} (line {} is not UTF-8; save the file as UTF-8)", path.display(), index + 1);
        parse(&text).inspect(|_| warn!("some characters were not understood in {advice}")).context(advice)
    }

    fn changed(&self) -> bool {
        self.seen.iter().any(|(path, seen)| stamp(path) != *seen)
    }
}

/// UTF-8, or UTF-16 with its mark, with any line ending. Bytes that are neither become U+FFFD.
pub fn decode(bytes: &[u8]) -> String {
    let (text, ..) = encoding_rs::UTF_8.decode(bytes);
    // Files that were joined keep their marks in the middle.
    text.replace("\r\n", "\n").replace('\r', "\n").replace('\u{feff}', "")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_encoding_gives_the_same_text() {
        let utf16: Vec<u8> = "\u{feff}é\r\nb".encode_utf16().flat_map(u16::to_le_bytes).collect();
        for bytes in [&utf16[..], "\u{feff}é\r\nb".as_bytes(), "é\r\u{feff}b".as_bytes()] {
            assert_eq!(decode(bytes), "é\nb");
        }
    }

    #[test]
    fn a_file_in_another_encoding_is_read_and_an_error_names_the_line() {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, b"7\n# caf\xe9\n").unwrap();
        let text = Files::default().parse(file.path(), |text| Ok(text.to_owned())).unwrap();
        assert_eq!(text, "7\n# caf\u{fffd}\n");
        let error = Files::default().parse(file.path(), |text| Ok(text.parse::<u8>()?)).unwrap_err();
        assert!(error.to_string().ends_with("(line 2 is not UTF-8; save the file as UTF-8)"), "{error}");
    }

    #[test]
    fn an_endless_file_is_refused() {
        let error = Files::default().text(Path::new("/dev/zero")).unwrap_err();
        assert_eq!(error.to_string(), "/dev/zero is over 33554432 bytes");
    }
}
