//! The format of the stored copy. Numbers are little-endian, and each string follows its length as 32 bits.
//!
//! The file is [`MAGIC`], the version, and records. The first record has every entry, and each later one has those that
//! have changed since, where an empty value is a deletion. A record is a zstd frame as a string, and then the BLAKE3 hash
//! of the previous record's hash and that frame. The first one's hash starts from that of the magic and the version.
//!
//! A frame holds the host's name, the time of writing, the view's digest and its evidence, one byte that is 1 if the
//! cluster has no HostEndpoint for the host any more, the number of [kept](StoreView::kept) entries, all of those, and then the
//! record's own entries. An entry is its key, value, two revisions and TTL.
//!
//! In version 2, the version is followed by one bare frame and the hash of all that came before. That frame lacks the byte
//! and the kept entries.

use std::{
    collections::BTreeMap,
    fs::{File, OpenOptions},
    io::{self, BufRead, BufReader, BufWriter, ErrorKind, Read, Write},
    path::Path,
};

use anyhow::{Context, Result, ensure};
use serval_cli::printable;
use serval_protocol::{
    Entry,
    content::Digest,
    freshness::Evidence,
    limits::MAX_STORE_BYTES,
    message::{Update, UpdateType},
};
use tracing::warn;

use super::view::StoreView;
use crate::files::{self, StateDir, StateFile};

const MAGIC: &[u8] = b"serval policy\n";
const VERSION: u32 = 3;
const COMPRESSION_LEVEL: i32 = 3;
/// The file is written anew once the later records are longer than both this and the first.
const MIN_APPENDED: u64 = 1024 * 1024;
const DAMAGED: &str = "it is cut short or damaged";

pub struct StoredCopy {
    /// The name that it was written under.
    pub host: String,
    /// In seconds since 1970.
    pub written: i64,
    pub digest: Digest,
    pub evidence: Evidence,
    pub is_orphan: bool,
    pub kept: Vec<Entry>,
    pub entries: BTreeMap<Box<[u8]>, Entry>,
}

/// What a record says besides its entries.
pub struct RecordHeader<'r> {
    pub host: &'r str,
    pub written: i64,
    pub view: &'r StoreView,
    pub is_orphan: bool,
}

/// Where a file that this process has written ends.
pub struct CopyFile {
    hash: blake3::Hash,
    first: u64,
    pub length: u64,
}

impl CopyFile {
    /// Replaces the file in one step.
    pub fn create(path: &Path, record: &RecordHeader<'_>) -> Result<Self> {
        let head = [MAGIC, &VERSION.to_le_bytes()].concat();
        let (bytes, hash) = record.encode(blake3::hash(&head), record.view.streamed.under("").map(as_update))?;
        let length = (head.len() + bytes.len()) as u64;
        files::replace_bytes(path, &[head, bytes].concat()).map(|()| Self { hash, first: length, length })
    }

    /// On return the record would survive a power cut. Returns its length.
    pub fn append<'k>(
        &mut self,
        path: &Path,
        record: &RecordHeader<'_>,
        keys: impl Iterator<Item = &'k [u8]>,
    ) -> Result<u64> {
        let keys = Vec::from_iter(keys);
        let latest = |key| record.view.streamed.get(key).map_or(Update { key, ..Update::default() }, as_update);
        let (bytes, hash) = record.encode(self.hash, keys.iter().copied().map(latest))?;
        let mut file = OpenOptions::new().append(true).open(path)?;
        ensure!(file.metadata()?.len() == self.length, "another program has changed it");
        file.write_all(&bytes).and_then(|()| file.sync_data())?;
        (self.hash, self.length) = (hash, self.length + bytes.len() as u64);
        Ok(bytes.len() as u64)
    }

    pub fn is_long(&self) -> bool {
        self.length - self.first > self.first.max(MIN_APPENDED)
    }
}

fn as_update(entry: &Entry) -> Update<'_> {
    entry.as_update(UpdateType::Unknown)
}

fn chained(previous: blake3::Hash, frame: &[u8]) -> blake3::Hash {
    blake3::Hasher::new().update(previous.as_bytes()).update(frame).finalize()
}

impl RecordHeader<'_> {
    fn encode<'u>(
        &self,
        previous: blake3::Hash,
        updates: impl Iterator<Item = Update<'u>>,
    ) -> io::Result<(Vec<u8>, blake3::Hash)> {
        let mut body = BufWriter::new(zstd::Encoder::new(Vec::new(), COMPRESSION_LEVEL)?);
        write_string(&mut body, self.host.as_bytes())?;
        body.write_all(&self.written.to_le_bytes())?;
        body.write_all(&self.view.digest.0)?;
        body.write_all(&self.view.evidence.to_bytes())?;
        body.write_all(&[self.is_orphan.into()])?;
        body.write_all(&(self.view.kept.len() as u64).to_le_bytes())?;
        self.view.kept.iter().try_for_each(|entry| write_entry(&mut body, as_update(entry)))?;
        { updates }.try_for_each(|update| write_entry(&mut body, update))?;
        let frame = body.into_inner().map_err(|error| error.into_error())?.finish()?;
        let (mut bytes, hash) = (Vec::new(), chained(previous, &frame));
        write_string(&mut bytes, &frame)?;
        bytes.extend(hash.as_bytes());
        Ok((bytes, hash))
    }
}

/// `None` if there is no file.
pub fn read(state: &StateDir) -> Result<Option<StoredCopy>> {
    let mut bytes = Vec::new();
    match File::open(state.path(StateFile::StoredCopy)) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        file => file?.take(MAX_STORE_BYTES as u64).read_to_end(&mut bytes)?,
    };
    decode(&bytes).map(Some)
}

/// As [`read`], and fails for another host's copy.
pub fn read_for(state: &StateDir, host: &str) -> Result<Option<StoredCopy>> {
    read(state)?.map(|stored| stored.of_host(host)).transpose()
}

fn decode(bytes: &[u8]) -> Result<StoredCopy> {
    let (version, mut rest) = bytes.strip_prefix(MAGIC).and_then(<[u8]>::split_first_chunk).context(DAMAGED)?;
    let version = u32::from_le_bytes(*version);
    ensure!((2..=VERSION).contains(&version), "it has format version {version}, and this agent reads 2 to {VERSION}");
    if version == 2 {
        let (frame, checksum) = rest.split_last_chunk::<{ blake3::OUT_LEN }>().context(DAMAGED)?;
        ensure!(blake3::hash(&bytes[..bytes.len() - checksum.len()]) == *checksum, DAMAGED);
        return StoredCopy::decode_record(frame, version, BTreeMap::new());
    }
    let mut hash = blake3::hash(&bytes[..bytes.len() - rest.len()]);
    let first = next_record(&mut rest, &mut hash).context(DAMAGED)?;
    let mut stored = StoredCopy::decode_record(first, version, BTreeMap::new())?;
    while let Some(frame) = next_record(&mut rest, &mut hash) {
        stored = StoredCopy::decode_record(frame, version, stored.entries)?;
    }
    if !rest.is_empty() {
        warn!(bytes = rest.len(), "the stored copy's end is torn or damaged, so it has the state from before that");
    }
    Ok(stored)
}

/// Moves past one record, if that is whole.
fn next_record<'b>(rest: &mut &'b [u8], hash: &mut blake3::Hash) -> Option<&'b [u8]> {
    let (length, after) = rest.split_first_chunk()?;
    let (frame, after) = after.split_at_checked(u32::from_le_bytes(*length) as usize)?;
    let (checksum, after) = after.split_first_chunk::<{ blake3::OUT_LEN }>()?;
    *hash = Some(chained(*hash, frame)).filter(|hash| hash == checksum)?;
    *rest = after;
    Some(frame)
}

impl StoredCopy {
    /// The state that a record leads to from the `entries` before it.
    fn decode_record(frame: &[u8], version: u32, mut entries: BTreeMap<Box<[u8]>, Entry>) -> Result<Self> {
        let mut body = BufReader::new(zstd::Decoder::new(frame)?.take(MAX_STORE_BYTES as u64));
        let host = String::from_utf8_lossy(&read_string(&mut body)?).into_owned();
        let written = i64::from_le_bytes(read_array(&mut body)?);
        let digest = Digest(read_array(&mut body)?);
        let evidence = Evidence::from_bytes(read_array(&mut body)?);
        let is_orphan = version > 2 && read_array(&mut body)? == [1];
        let kept = if version > 2 { u64::from_le_bytes(read_array(&mut body)?) } else { 0 };
        let kept = (0..kept).map(|_| read_entry(&mut body)).collect::<io::Result<_>>()?;
        while !body.fill_buf()?.is_empty() {
            let entry = read_entry(&mut body)?;
            match entry.value() {
                [] => entries.remove(entry.key()),
                _ => entries.insert(entry.key().into(), entry),
            };
        }
        Ok(Self { host, written, digest, evidence, is_orphan, kept, entries })
    }

    /// Another host's copy may lack this one's HostEndpoint, and Felix would then remove every rule.
    fn of_host(self, host: &str) -> Result<Self> {
        ensure!(self.host == host, "it was written for the host {}", printable(&self.host));
        Ok(self)
    }
}

fn write_entry(body: &mut impl Write, update: Update<'_>) -> io::Result<()> {
    for part in [update.key, update.value, update.revision, update.v3_resource_version] {
        write_string(body, part)?;
    }
    body.write_all(&update.ttl_nanos.to_le_bytes())
}

fn read_entry(body: &mut impl Read) -> io::Result<Entry> {
    Ok(Entry::new(&Update {
        key: &read_string(body)?,
        value: &read_string(body)?,
        revision: &read_string(body)?,
        v3_resource_version: &read_string(body)?,
        ttl_nanos: i64::from_le_bytes(read_array(body)?),
        kind: UpdateType::New,
    }))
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

    const FIRST: [(&str, &str); 2] = [("/a", "1"), ("/b", "{\"long\": \"value\"}")];

    fn updates<'a>(entries: impl Iterator<Item = &'a Entry>) -> Vec<Update<'a>> {
        entries.map(as_update).collect()
    }

    /// A file of three states, and each with the length at which it ends.
    fn sample() -> (Vec<u8>, Vec<(StoreView, usize)>) {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("policy");
        let kept = StoreView::holding(&FIRST[..1]).entries().cloned().collect();
        let views = [
            StoreView::holding(&FIRST),
            StoreView::holding(&[("/a", "2")]),
            StoreView::holding(&[("/c", "3")]).keeping(kept),
        ];
        let record =
            |at: usize| RecordHeader { host: "db-1", written: at as i64, view: &views[at], is_orphan: at == 2 };
        let mut journal = CopyFile::create(&path, &record(0)).unwrap();
        let mut ends = vec![journal.length as usize];
        for (at, keys) in [(1, [b"/a", b"/b"]), (2, [b"/a", b"/c"])] {
            journal.append(&path, &record(at), keys.into_iter().map(|key| &key[..])).unwrap();
            ends.push(journal.length as usize);
        }
        (std::fs::read(path).unwrap(), views.into_iter().zip(ends).collect())
    }

    #[track_caller]
    fn assert_is_last_whole(bytes: &[u8], sound: usize, states: &[(StoreView, usize)]) {
        let Some(at) = states.iter().rposition(|(_, end)| *end <= sound) else {
            return assert!(decode(bytes).is_err(), "{sound} bytes were taken");
        };
        let (stored, view) = (decode(bytes).unwrap(), &states[at].0);
        assert_eq!((stored.written, stored.is_orphan), (at as i64, at == 2));
        assert_eq!((stored.digest, stored.evidence), (view.digest, view.evidence));
        assert_eq!(updates(stored.entries.values()), updates(view.streamed.under("")));
        assert_eq!(updates(stored.kept.iter()), updates(view.kept.iter()));
    }

    #[test]
    fn a_torn_or_damaged_file_gives_the_last_whole_state_or_none() {
        let (bytes, states) = sample();
        for length in 0..=bytes.len() {
            assert_is_last_whole(&bytes[..length], length, &states);
            assert_is_last_whole(
                &[&bytes[..length], &[0xee; 64]].concat(),
                length + usize::from(bytes.get(length) == Some(&0xee)),
                &states,
            );
        }
        for bit in 0..bytes.len() * 8 {
            let mut flipped = bytes.clone();
            flipped[bit / 8] ^= 1 << (bit % 8);
            assert_is_last_whole(&flipped, bit / 8, &states);
        }
    }

    #[test]
    fn a_file_of_version_2_opens() {
        let view = StoreView::holding(&FIRST);
        let stored = decode(include_bytes!("../../tests/data/6d77dc5/policy")).unwrap().of_host("db-1").unwrap();
        assert_eq!(updates(stored.entries.values()), updates(view.entries()));
        assert_eq!((stored.digest, stored.evidence), (view.digest, view.evidence));
    }

    #[test]
    fn a_newer_format_and_another_hosts_copy_are_refused_by_name() {
        let (mut bytes, _) = sample();
        let other = decode(&bytes).unwrap().of_host("db-2");
        assert_eq!(other.err().unwrap().to_string(), "it was written for the host db-1");
        bytes[MAGIC.len()] = 4;
        assert!(decode(&bytes).err().unwrap().to_string().contains("format version 4"));
    }
}
