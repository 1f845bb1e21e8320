//! The files of objects that `exposure`, `diff` and `test` take.

use std::{io, path::PathBuf};

use anyhow::{Context, Result, anyhow};
use serval_calico::CalicoVersion;
use serval_objects::{FileError, FileErrors, ObjectFiles, Overlay};

#[derive(Debug, clap::Args)]
pub struct FileArgs {
    /// A file of objects in YAML or JSON, a folder of such files, or - for standard input. Give it once for each.
    #[arg(short = 'f', long = "filename", env = "SERVAL_FILENAME", value_name = "PATH")]
    pub files: Vec<PathBuf>,

    /// Let the files replace the cluster's policies, tiers and network sets, and not only add to those.
    #[arg(long, env = "SERVAL_PRUNE", requires = "files")]
    pub prune: bool,

    /// The version of Calico that the files are meant for, where no cluster tells: 3.30, 3.31, 3.32 or 3.33.
    #[arg(long, env = "SERVAL_CALICO_VERSION", value_name = "VERSION", default_value_t = CalicoVersion::NEWEST, value_parser = version)]
    pub calico_version: CalicoVersion,
}

fn version(text: &str) -> Result<CalicoVersion, &'static str> {
    let minor = Vec::from_iter(text.trim_start_matches('v').split('.').take(2)).join(".");
    minor.parse().map_err(|_| "expected 3.30, 3.31, 3.32 or 3.33")
}

impl FileArgs {
    /// This and the next two print faults and notes to standard error.
    pub fn read(&self) -> Result<ObjectFiles> {
        read_files(&self.files)
    }

    pub fn lay_over<'a>(
        &self,
        files: &ObjectFiles,
        entries: impl IntoIterator<Item = (&'a [u8], &'a [u8])>,
    ) -> Result<Overlay<'a>> {
        told(files.over(entries, self.prune))
    }

    /// With no cluster.
    pub fn alone(&self, files: &ObjectFiles) -> Result<Overlay<'static>> {
        let version = self.calico_version;
        told(files.alone_in(version))
            .with_context(|| format!("for Calico {version}, which --calico-version can change"))
    }
}

pub fn read_files(paths: &[PathBuf]) -> Result<ObjectFiles> {
    ObjectFiles::read(paths, io::stdin()).map_err(refused).inspect(|files| tell(&files.notes()))
}

fn told(overlay: Result<Overlay<'_>, FileErrors>) -> Result<Overlay<'_>> {
    let overlay = overlay.map_err(refused)?;
    tell(overlay.notes());
    let spared = Vec::from_iter(overlay.spared().iter().map(|(kind, count)| format!("{count} {kind}")));
    if !spared.is_empty() {
        let spared = serval_cli::printable(&spared.join(", "));
        eprintln!(
            "note: --prune keeps HostEndpoints if the files have none, and the namespaces that they lack: {spared}"
        );
    }
    Ok(overlay)
}

fn tell(notes: &[FileError]) {
    notes.iter().for_each(|note| eprintln!("{}: note: {}", note.place, note.message));
}

/// A failure is one line, so the faults go before it.
pub fn refused(errors: FileErrors) -> anyhow::Error {
    eprintln!("{errors}");
    anyhow!("the files are not valid")
}

#[test]
fn pruning_knows_what_the_controller_makes() {
    assert_eq!(serval_objects::SERVALS_POLICIES, serval_plan::names::POLICIES);
    assert_eq!(serval_objects::GROUP_LABEL, serval_plan::names::GROUP_LABEL);
}
