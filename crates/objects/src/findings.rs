//! The faults and notes that reading has found, and which versions of Calico refuse what.

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet},
    fmt::Display,
};

use serval_calico::CalicoVersion;

use crate::place::{FileError, FileErrors, Place};

/// The most faults that are shown, and the most notes. More would scroll the first off the screen.
const MAX_FINDINGS: usize = 50;

/// A set of [`CalicoVersion`]s, with a bit for each.
type Versions = u8;

const V3_30: Versions = 1 << CalicoVersion::V3_30 as u8;
const V3_32: Versions = 1 << CalicoVersion::V3_32 as u8;
const V3_33: Versions = 1 << CalicoVersion::V3_33 as u8;
const EVERY_VERSION: Versions = V3_30 | V3_32 | V3_33;

/// The versions that make a check: for the group `projectcalico.org`, and for that of the CRDs, which bypasses Calico's
/// API server.
#[derive(Debug, Clone, Copy)]
pub(crate) struct CheckedBy {
    api: Versions,
    crds: Versions,
    is_limit: bool,
}

impl CheckedBy {
    /// For a check of a length, or of a repeated item. An object that is older than such a check stays in its cluster,
    /// and can be applied again as it is.
    pub(crate) fn as_limit(self) -> Self {
        Self { is_limit: true, ..self }
    }

    fn versions(self, is_api: bool) -> Versions {
        if is_api { self.api } else { self.crds }
    }

    pub(crate) fn has_every_version(self, is_api: bool) -> bool {
        self.versions(is_api) == EVERY_VERSION
    }
}

pub(crate) const ALL: CheckedBy = CheckedBy { api: EVERY_VERSION, crds: EVERY_VERSION, is_limit: false };
pub(crate) const ONLY_3_30: CheckedBy = CheckedBy { api: V3_30, crds: V3_30, ..ALL };
pub(crate) const FROM_3_32: CheckedBy = CheckedBy { api: V3_32 | V3_33, crds: V3_32 | V3_33, ..ALL };
pub(crate) const FROM_3_33: CheckedBy = CheckedBy { api: V3_33, crds: V3_33, ..ALL };
pub(crate) const API: CheckedBy = CheckedBy { crds: 0, ..ALL };
pub(crate) const API_OF_3_30: CheckedBy = CheckedBy { crds: 0, ..ONLY_3_30 };
pub(crate) const API_BEFORE_3_33: CheckedBy = CheckedBy { api: V3_30 | V3_32, ..API };
pub(crate) const API_AND_FROM_3_32: CheckedBy = CheckedBy { api: EVERY_VERSION, ..FROM_3_32 };
pub(crate) const API_AND_FROM_3_33: CheckedBy = CheckedBy { api: EVERY_VERSION, ..FROM_3_33 };
pub(crate) const CRDS_FROM_3_32: CheckedBy = CheckedBy { api: 0, ..FROM_3_32 };
pub(crate) const CRDS_FROM_3_33: CheckedBy = CheckedBy { api: 0, ..FROM_3_33 };

/// The faults of one object that only some versions refuse, by those versions and by whether the check is a limit.
#[derive(Debug, Default)]
pub(crate) struct VersionFaults(BTreeMap<(Versions, bool), BTreeSet<FileError>>);

impl VersionFaults {
    pub(crate) fn add(&mut self, by: CheckedBy, is_api: bool, place: Place, message: impl Display) {
        add(self.0.entry((by.versions(is_api), by.is_limit)).or_default(), place, message);
    }

    pub(crate) fn bytes(&self) -> usize {
        self.0.values().flatten().map(|fault| size_of::<FileError>() + fault.message.len()).sum()
    }

    /// Adds those that `version` refuses to `findings`. `is_in_cluster` says that the cluster has the very object.
    pub(crate) fn report(&self, version: CalicoVersion, is_in_cluster: bool, findings: &Findings) {
        for ((_, is_limit), faults) in self.0.iter().filter(|((versions, _), _)| versions & (1 << version as u8) != 0) {
            for FileError { place, message } in faults.iter().cloned() {
                if *is_limit && is_in_cluster {
                    findings.note(place, format_args!("{message}, so Calico {version} may refuse a change to it"));
                    break;
                }
                findings.refuse(place, format_args!("{message} (in Calico {version})"));
            }
        }
    }
}

/// Each set has room for one more than is shown.
#[derive(Debug, Default)]
pub(crate) struct Findings {
    faults: RefCell<BTreeSet<FileError>>,
    notes: RefCell<BTreeSet<FileError>>,
}

impl Findings {
    pub(crate) fn refuse(&self, place: Place, message: impl Display) {
        add(&mut self.faults.borrow_mut(), place, message);
    }

    pub(crate) fn note(&self, place: Place, message: impl Display) {
        add(&mut self.notes.borrow_mut(), place, message);
    }

    /// How many faults are kept.
    pub(crate) fn count(&self) -> usize {
        self.faults.borrow().len()
    }

    /// Whether there is no use in reading on.
    pub(crate) fn is_full(&self) -> bool {
        self.count() > MAX_FINDINGS
    }

    pub(crate) fn notes(&self) -> Vec<FileError> {
        shown(self.notes.borrow().clone(), "notes")
    }

    pub(crate) fn check(&self) -> Result<(), FileErrors> {
        if self.count() == 0 { Ok(()) } else { Err(FileErrors(shown(self.faults.borrow().clone(), "faults"))) }
    }
}

fn add(findings: &mut BTreeSet<FileError>, place: Place, message: impl Display) {
    if findings.len() <= MAX_FINDINGS {
        findings.insert(FileError::new(place, message));
    }
}

fn shown(findings: BTreeSet<FileError>, what: &str) -> Vec<FileError> {
    let mut findings = Vec::from_iter(findings);
    if let Some(last) = findings.get_mut(MAX_FINDINGS) {
        last.message = format!("only the first {MAX_FINDINGS} {what} are shown");
    }
    findings
}

/// A text from a file, in quotes and short enough for a message.
pub(crate) fn quoted(text: &str) -> String {
    text.char_indices().nth(100).map_or_else(|| format!("\"{text}\""), |(end, _)| format!("\"{}...\"", &text[..end]))
}

/// The end of a message, which names the one of `known` that `word` may be a slip for.
pub(crate) fn suggestion<'k>(word: &str, known: impl IntoIterator<Item = &'k str>) -> String {
    let word = String::from_iter(word.chars().take(64)).to_lowercase();
    let slips = known.into_iter().map(|name| (strsim::damerau_levenshtein(&word, &name.to_lowercase()), name));
    let nearest = slips.min().filter(|(slips, name)| *slips <= (name.len() / 4).clamp(1, 3));
    nearest.map(|(_, name)| format!("; did you mean {name}?")).unwrap_or_default()
}
