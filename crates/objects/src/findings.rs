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
}

pub(crate) const ALL: CheckedBy = CheckedBy { api: EVERY_VERSION, crds: EVERY_VERSION };
pub(crate) const ONLY_3_30: CheckedBy = CheckedBy { api: V3_30, crds: V3_30 };
pub(crate) const FROM_3_32: CheckedBy = CheckedBy { api: V3_32 | V3_33, crds: V3_32 | V3_33 };
pub(crate) const FROM_3_33: CheckedBy = CheckedBy { api: V3_33, crds: V3_33 };
pub(crate) const API: CheckedBy = CheckedBy { crds: 0, ..ALL };
pub(crate) const API_OF_3_30: CheckedBy = CheckedBy { crds: 0, ..ONLY_3_30 };
pub(crate) const API_BEFORE_3_33: CheckedBy = CheckedBy { api: V3_30 | V3_32, crds: 0 };
pub(crate) const API_AND_FROM_3_32: CheckedBy = CheckedBy { api: EVERY_VERSION, ..FROM_3_32 };
pub(crate) const API_AND_FROM_3_33: CheckedBy = CheckedBy { api: EVERY_VERSION, ..FROM_3_33 };
pub(crate) const CRDS_FROM_3_32: CheckedBy = CheckedBy { api: 0, ..FROM_3_32 };
pub(crate) const CRDS_FROM_3_33: CheckedBy = CheckedBy { api: 0, ..FROM_3_33 };

#[derive(Debug, Default)]
pub(crate) struct Findings {
    /// Each set has room for one more than is shown.
    faults: RefCell<BTreeMap<Versions, BTreeSet<FileError>>>,
    notes: RefCell<BTreeSet<FileError>>,
}

impl Findings {
    pub(crate) fn refuse(&self, place: Place, message: impl Display) {
        self.refuse_by(ALL, true, place, message);
    }

    pub(crate) fn refuse_by(&self, by: CheckedBy, is_api: bool, place: Place, message: impl Display) {
        let versions = if is_api { by.api } else { by.crds };
        add(self.faults.borrow_mut().entry(versions).or_default(), place, message);
    }

    pub(crate) fn note(&self, place: Place, message: impl Display) {
        add(&mut self.notes.borrow_mut(), place, message);
    }

    /// How many faults are kept that every version refuses.
    pub(crate) fn count(&self) -> usize {
        self.faults.borrow().get(&EVERY_VERSION).map_or(0, BTreeSet::len)
    }

    /// Whether there is no use in reading on.
    pub(crate) fn is_full(&self) -> bool {
        self.count() > MAX_FINDINGS
    }

    pub(crate) fn notes(&self) -> Vec<FileError> {
        shown(self.notes.borrow().clone(), "notes")
    }

    pub(crate) fn check(&self) -> Result<(), FileErrors> {
        let faults = self.faults.borrow().get(&EVERY_VERSION).cloned();
        faults.map_or(Ok(()), |faults| Err(FileErrors(shown(faults, "faults"))))
    }

    /// Those that `version` refuses, which here count for every version.
    pub(crate) fn of(&self, version: CalicoVersion) -> Self {
        let own = Self::default();
        let faults = self.faults.borrow();
        for (_, faults) in faults.iter().filter(|(versions, _)| *versions & (1 << version as u8) != 0) {
            for FileError { place, message } in faults {
                own.refuse(place.clone(), format_args!("{message} (in Calico {version})"));
            }
        }
        own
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
