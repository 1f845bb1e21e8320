//! Reads documents of the kind `PolicyTest`.

use std::collections::HashMap;

use serval_objects::{FileError, FileErrors, Place, TestDocument};

use super::{field::AssertionField, peers::AssertedPeer, ports::AssertedPorts};

const API_VERSION: &str = "serval/v1";
/// Each takes a pass over all hosts and pods.
const MAX_ASSERTIONS: usize = 10_000;
/// The most faults that one run names.
const MAX_FAULTS: usize = 100;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Expectation {
    Allowed,
    Denied,
    /// Allowed from these sources, and denied from all others.
    Only,
}

/// A field, and its twin that starts with `not`.
#[derive(Debug)]
pub(super) struct WithExceptions<T> {
    /// It has at least one.
    pub wanted: Vec<T>,
    pub except: Vec<T>,
}

#[derive(Debug)]
pub struct Assertion {
    pub(super) name: String,
    pub(super) place: Place,
    pub(super) from: WithExceptions<AssertedPeer>,
    pub(super) to: WithExceptions<AssertedPeer>,
    pub(super) ports: WithExceptions<AssertedPorts>,
    pub(super) expectation: Expectation,
}

/// All of the values, or else the faults.
pub(super) fn all_or_faults<T>(results: impl IntoIterator<Item = Result<T, FileError>>) -> Result<Vec<T>, FileErrors> {
    let mut values = Vec::new();
    let faults = results.into_iter().filter_map(|result| result.map(|value| values.push(value)).err());
    let faults = Vec::from_iter(faults.take(MAX_FAULTS));
    if faults.is_empty() { Ok(values) } else { Err(FileErrors(faults)) }
}

impl Assertion {
    pub fn read_all(documents: &[TestDocument]) -> Result<Vec<Self>, FileErrors> {
        let items = all_or_faults(documents.iter().map(Self::items_of))?;
        if let Some(extra) = items.iter().flatten().nth(MAX_ASSERTIONS) {
            return Err(FileErrors(vec![extra.error(format_args!("there are more than {MAX_ASSERTIONS}"))]));
        }
        // Readers of JUnit reports show only one of the cases that have the same file and name.
        let mut places = HashMap::new();
        all_or_faults(items.iter().flatten().map(|item| {
            let assertion = Self::read(item)?;
            match places.insert((assertion.place.file.clone(), assertion.name.clone()), assertion.place.clone()) {
                Some(first) => Err(item.error(format_args!("the one at {first} has the same name"))),
                None => Ok(assertion),
            }
        }))
    }

    fn items_of(document: &TestDocument) -> Result<Vec<AssertionField<'_>>, FileError> {
        let root = AssertionField::root(document);
        let version = root.required("apiVersion")?;
        if version.text()? != API_VERSION {
            return Err(version.error(format_args!("this servalctl reads only {API_VERSION}")));
        }
        root.has_only(&["apiVersion", "kind", "assertions"])?;
        root.required("assertions")?.items()
    }

    fn read(item: &AssertionField<'_>) -> Result<Self, FileError> {
        item.has_only(&["name", "from", "notFrom", "to", "notTo", "ports", "notPorts", "expect"])?;
        let expect = item.required("expect")?;
        Ok(Self {
            name: item.required("name")?.text()?,
            place: item.place(),
            from: WithExceptions::read(item, ["from", "notFrom"], AssertedPeer::read)?,
            to: WithExceptions::read(item, ["to", "notTo"], AssertedPeer::read)?,
            ports: WithExceptions::read(item, ["ports", "notPorts"], AssertedPorts::read)?,
            expectation: match &*expect.text()?.to_lowercase() {
                "allowed" => Expectation::Allowed,
                "denied" => Expectation::Denied,
                "only" => Expectation::Only,
                other => return Err(expect.error(format_args!("{other:?} is none of allowed, denied and only"))),
            },
        })
    }
}

impl<T> WithExceptions<T> {
    fn read(
        item: &AssertionField<'_>,
        [wanted, except]: [&'static str; 2],
        read: fn(&AssertionField<'_>) -> Result<T, FileError>,
    ) -> Result<Self, FileError> {
        let list = |field: AssertionField<'_>| field.items()?.iter().map(read).collect::<Result<Vec<_>, _>>();
        Ok(Self {
            wanted: list(item.required(wanted)?)?,
            except: item.get(except).map(list).transpose()?.unwrap_or_default(),
        })
    }
}
