//! The format of the stored copy.
//!
//! The file is [`MAGIC`], the version, one zstd frame, and the BLAKE3 hash of all that came before. The frame holds the
//! host's name, the time of writing, the view's digest and its evidence, and for each entry its key, value, two
//! revisions and TTL. Numbers are little-endian, and each string follows its length as 32 bits. Version 1 lacks
//! the digest and the evidence.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, BufWriter, ErrorKind, Read, Write},
    path::Path,
};

use anyhow::{Context, Result, ensure};
use serval_enrollment::printable;
use serval_protocol::{
    Entry,
    content::Digest,
    freshness::Evidence,
    limits::MAX_STORE_BYTES,
    message::{Update, UpdateType},
};

use super::View;

const MAGIC: &[u8] = b"serval policy\n";
const VERSION: u32 = 2;
const COMPRESSION_LEVEL: i32 = 3;

pub struct Stored {
    /// In seconds since 1970.
    pub written: i64,
    /// The view's digest and evidence. Version 1 has none, so its entries must speak for themselves.
    pub dating: Option<(Digest, Evidence)>,
    pub entries: Vec<Entry>,
}

pub fn encode(host: &str, written: i64, view: &View) -> io::Result<Vec<u8>> {
    let head = [MAGIC, &VERSION.to_le_bytes()].concat();
    let mut body = BufWriter::new(zstd::Encoder::new(head, COMPRESSION_LEVEL)?);
    write_string(&mut body, host.as_bytes())?;
    body.write_all(&written.to_le_bytes())?;
    body.write_all(&view.digest.0)?;
    body.write_all(&view.evidence.to_bytes())?;
    for update in view.entries().map(|entry| entry.as_update(UpdateType::Unknown)) {
        for part in [update.key, update.value, update.revision, update.v3_resource_version] {
            write_string(&mut body, part)?;
        }
        body.write_all(&update.ttl_nanos.to_le_bytes())?;
    }
    let mut bytes = body.into_inner().map_err(|error| error.into_error())?.finish()?;
    bytes.extend(blake3::hash(&bytes).as_bytes());
    Ok(bytes)
}

/// `None` if there is no file.
pub fn read(path: &Path, host: &str) -> Result<Option<Stored>> {
    let mut bytes = Vec::new();
    match File::open(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        file => file?.take(MAX_STORE_BYTES as u64).read_to_end(&mut bytes)?,
    };
    decode(&bytes, host).map(Some)
}

fn decode(bytes: &[u8], host: &str) -> Result<Stored> {
    const DAMAGED: &str = "it is cut short or damaged";
    let (version, rest) = bytes.strip_prefix(MAGIC).and_then(<[u8]>::split_first_chunk).context(DAMAGED)?;
    let version = u32::from_le_bytes(*version);
    ensure!((1..=VERSION).contains(&version), "it has format version {version}, and this agent reads 1 to {VERSION}");
    let (frame, checksum) = rest.split_last_chunk::<{ blake3::OUT_LEN }>().context(DAMAGED)?;
    ensure!(blake3::hash(&bytes[..bytes.len() - checksum.len()]) == *checksum, DAMAGED);

    let mut body = BufReader::new(zstd::Decoder::new(frame)?.take(MAX_STORE_BYTES as u64));
    let owner = read_string(&mut body)?;
    // It may lack this name's HostEndpoint, and Felix would then remove every rule.
    ensure!(owner == host.as_bytes(), "it was written for the host {}", printable(&String::from_utf8_lossy(&owner)));
    let mut stored = Stored { written: i64::from_le_bytes(read_array(&mut body)?), dating: None, entries: Vec::new() };
    if version > 1 {
        stored.dating = Some((Digest(read_array(&mut body)?), Evidence::from_bytes(read_array(&mut body)?)));
    }
    while !body.fill_buf()?.is_empty() {
        stored.entries.push(Entry::new(&Update {
            key: &read_string(&mut body)?,
            value: &read_string(&mut body)?,
            revision: &read_string(&mut body)?,
            v3_resource_version: &read_string(&mut body)?,
            ttl_nanos: i64::from_le_bytes(read_array(&mut body)?),
            kind: UpdateType::New,
        }));
    }
    Ok(stored)
}

fn write_string(body: &mut impl Write, string: &[u8]) -> io::Result<()> {
    body.write_all(&u32::try_from(string.len()).map_err(io::Error::other)?.to_le_bytes())?;
    body.write_all(string)
}

fn read_array<const N: usize>(body: &mut impl Read) -> io::Result<[u8; N]> {
    let mut array = [0; N];
    body.read_exact(&mut array).map(|()| array)
}

fn read_string(body: &mut impl Read) -> io::Result<Vec<u8>> {
    let length = u32::from_le_bytes(read_array(body)?) as usize;
    let mut string = Vec::new();
    let read = body.take(length as u64).read_to_end(&mut string)?;
    if read == length { Ok(string) } else { Err(ErrorKind::UnexpectedEof.into()) }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sample() -> (View, Vec<u8>) {
        let view = View::holding(&[("/a", "1"), ("/b", "{\"long\": \"value\"}")]);
        let bytes = encode("db-1", 1_800_000_000, &view).unwrap();
        (view, bytes)
    }

    fn updates<'a>(entries: impl Iterator<Item = &'a Entry>) -> Vec<Update<'a>> {
        entries.map(|entry| entry.as_update(UpdateType::New)).collect()
    }

    #[test]
    fn what_was_written_is_read() {
        let (view, bytes) = sample();
        let stored = decode(&bytes, "db-1").unwrap();
        assert_eq!(stored.written, 1_800_000_000);
        assert_eq!(stored.dating, Some((view.digest, view.evidence)));
        assert_eq!(updates(stored.entries.iter()), updates(view.entries()));
    }

    #[test]
    fn a_file_of_version_1_stays_readable() {
        let stored = decode(include_bytes!("../../tests/data/policy-v1"), "db-1").unwrap();
        assert_eq!(updates(stored.entries.iter()), updates(sample().0.entries()));
    }

    #[test]
    fn every_truncation_and_every_flipped_bit_is_refused() {
        let (_, bytes) = sample();
        for length in 0..bytes.len() {
            assert!(decode(&bytes[..length], "db-1").is_err(), "{length} bytes were taken");
        }
        for bit in 0..bytes.len() * 8 {
            let mut flipped = bytes.clone();
            flipped[bit / 8] ^= 1 << (bit % 8);
            assert!(decode(&flipped, "db-1").is_err(), "bit {bit} went unseen");
        }
    }

    #[test]
    fn a_newer_format_and_another_hosts_copy_are_refused_by_name() {
        let (_, mut bytes) = sample();
        assert_eq!(decode(&bytes, "db-2").err().unwrap().to_string(), "it was written for the host db-1");
        bytes[MAGIC.len()] = 3;
        assert!(decode(&bytes, "db-1").err().unwrap().to_string().contains("format version 3"));
    }
}
