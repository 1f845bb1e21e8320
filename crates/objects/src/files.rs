//! All that some files hold.

use std::{
    io::Read,
    path::{Path, PathBuf},
};

use serval_calico::{CalicoVersion, spec};

use crate::{
    documents::{Documents, TestDocument},
    findings::Findings,
    kustomization::ListingCheck,
    overlay::Overlay,
    place::{FileError, FileErrors, Place},
    sources::{SourceWalk, place_of},
};

#[derive(Debug, Default)]
pub struct ObjectFiles {
    documents: Documents,
    findings: Findings,
}

impl ObjectFiles {
    /// Reads files and folders, and `stdin` for the path `-`.
    pub fn read(paths: &[PathBuf], mut stdin: impl Read) -> Result<Self, FileErrors> {
        let mut files = Self::default();
        let (documents, findings) = (&mut files.documents, &files.findings);
        let mut listing = ListingCheck::default();
        let mut take = |path: &Path, file: Place, text: &str| {
            let earlier = documents.objects.len();
            documents.read(&file, text, findings);
            listing.add(
                path,
                documents.resource_list.take(),
                documents.objects.get(earlier).map(|it| it.place.clone()),
            );
        };
        let mut walk = SourceWalk::new(findings, &mut take);
        paths.iter().for_each(|path| walk.read(path, &mut stdin));
        findings.check()?;
        listing.finish(findings);
        findings.check()?;
        // To judge nothing would pass for a change that is harmless.
        match paths.first() {
            Some(first) if documents.kinds.is_empty() && documents.tests.is_empty() => {
                Err(FileErrors(vec![FileError::new(place_of(first), "there is no object here that can be judged")]))
            }
            _ => Ok(files.with_skipped_noted()),
        }
    }

    /// Reads one text as the file `name`.
    pub fn parse(name: &str, text: &str) -> Result<Self, FileErrors> {
        let mut files = Self::default();
        files.documents.read(&Place::whole(name), text, &files.findings);
        files.findings.check().map(|()| files.with_skipped_noted())
    }

    fn with_skipped_noted(self) -> Self {
        for (kind, (first, count)) in &self.documents.skipped {
            let others = if *count > 1 { format!(", and so are {} more", count - 1) } else { String::new() };
            self.findings
                .note(first.clone(), format_args!("this {kind} is skipped{others}; what it leads to is not judged"));
        }
        self
    }

    pub fn object_count(&self) -> usize {
        self.documents.objects.len()
    }

    pub fn tests(&self) -> &[TestDocument] {
        &self.documents.tests
    }

    /// What was skipped or assumed.
    pub fn notes(&self) -> Vec<FileError> {
        self.findings.notes()
    }

    /// Lays the objects over a store's entries, as the version of Calico behind that store would stream them.
    pub fn over<'a>(
        &self,
        entries: impl IntoIterator<Item = (&'a [u8], &'a [u8])>,
        prunes: bool,
    ) -> Result<Overlay<'a>, FileErrors> {
        let entries = entries.into_iter().map(|(key, value)| (key.into(), value.into())).collect();
        Overlay::new(entries, &self.documents, prunes)
    }

    /// As [`Self::alone_in`] the newest version.
    pub fn alone(&self) -> Result<Overlay<'static>, FileErrors> {
        self.alone_in(CalicoVersion::NEWEST)
    }

    /// The objects in a cluster that has nothing else.
    pub fn alone_in(&self, version: CalicoVersion) -> Result<Overlay<'static>, FileErrors> {
        let entries = spec::empty_cluster(version).into_iter().filter(|(_, value)| !value.is_empty());
        let entries = entries.map(|(key, value)| (key.into_bytes().into(), value.into_bytes().into())).collect();
        Overlay::new(entries, &self.documents, false)
    }
}
