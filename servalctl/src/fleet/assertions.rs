//! `servalctl test`. It reads and prints, and `serval_audit` checks.

use std::{fs, path::PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use serval_audit::assertions::{Assertion, AssertionReport};
use serval_cli::{Exit, printable};
use serval_explain::exact::ConnectionSpace;

use super::{
    file_args::refused,
    policy_input::{InputArgs, OverlaidPolicy},
};
use crate::output::OutputFormat;

#[derive(Debug, clap::Args)]
#[command(mut_arg("files", |arg| arg.required(true)), mut_arg("prune", |arg| arg.requires("live")))]
pub struct TestCommand {
    /// Lay the files over the cluster's policy and hosts. Without this flag the files are all that counts, and no cluster
    /// is asked.
    #[arg(long, env = "SERVAL_LIVE")]
    live: bool,

    /// Also write the results to this file, as JUnit's XML.
    #[arg(long, env = "SERVAL_JUNIT", value_name = "FILE")]
    junit: Option<PathBuf>,

    #[command(flatten)]
    input: InputArgs,

    #[command(flatten)]
    format: OutputFormat,
}

impl TestCommand {
    pub async fn run(&self) -> Result<()> {
        let report = self.report().await;
        let written = self.junit.as_ref().map_or(Ok(()), |path| {
            let of_error = |error| AssertionReport::junit_of_error(&format!("{error:#}"));
            fs::write(path, report.as_ref().map_or_else(of_error, AssertionReport::junit))
                .with_context(|| format!("cannot write {}", printable(&path.to_string_lossy())))
        });
        let report = report?;
        self.format.show(&report, || report.text())?;
        written.and_then(|()| Exit::with(report.exit_code()))
    }

    async fn report(&self) -> Result<AssertionReport> {
        let files = self.input.files.read()?;
        let assertions = Assertion::read_all(files.tests()).map_err(refused)?;
        let paths = Vec::from_iter(self.input.files.files.iter().map(|path| printable(&path.to_string_lossy())));
        ensure!(
            !assertions.is_empty(),
            "{}: there is no assertion, which belongs in a document of the kind PolicyTest in a file named *.assert",
            paths.join(", ")
        );
        let input = self.input.with_files(files, self.live).await?;
        let OverlaidPolicy { overlay, facts, staged_deletions } = input.laid_over()?;
        let space = ConnectionSpace::default();
        let mut report = AssertionReport::of(&space, &assertions, &overlay, &facts, staged_deletions.as_deref())
            .map_err(|errors| {
                eprintln!("{errors}");
                let basis =
                    if self.live { "the cluster and the files" } else { "the files alone; --live adds the cluster" };
                anyhow!("some assertions do not fit the hosts, pods and network sets of {basis}")
            })?;
        report.live = self.live;
        report.warnings.extend(input.warnings(&overlay, report.hosts.iter().map(String::as_str)));
        Ok(report)
    }
}
