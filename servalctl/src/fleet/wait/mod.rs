//! `servalctl wait`. It waits until each replica has the [`WaitGoal`], and then has that replica probe its hosts.

mod goal;
mod tally;
mod watch;

use std::{collections::BTreeSet, time::Duration};

use anyhow::{Result, anyhow, ensure};
use serde_json::json;
use serval_cli::printable;
use serval_k8s::api::Api;
use tokio::time::{Instant, sleep, timeout_at};

pub(super) use self::tally::Confirmations;
use self::{goal::WaitGoal, tally::named, watch::WaitState};
use super::{inspector::Inspector, selector::LabelSelector, stored_hosts};
use crate::{cluster::Location, output::OutputFormat};

/// Between two looks at the replicas: at first, and once no replica has reached the goal for [`PATIENT_AFTER`].
const PAUSES: [Duration; 2] = [Duration::from_millis(150), Duration::from_millis(750)];
const PATIENT_AFTER: Duration = Duration::from_secs(5);
/// For the look that is taken before the goal is known. A slower replica gets an ordinary one.
const LOOK_AHEAD: Duration = Duration::from_secs(2);
const PROGRESS_EVERY: Duration = Duration::from_secs(2);

#[derive(Debug, clap::Args)]
pub struct Wait {
    /// Only the hosts whose HostEndpoint has these labels, as in `kubectl -l`.
    #[arg(long, short = 'l', env = "SERVAL_SELECTOR", value_parser = LabelSelector::parse)]
    selector: Option<LabelSelector>,

    /// How long to wait before failing.
    #[arg(long, env = "SERVAL_WAIT_TIMEOUT", value_name = "DURATION", default_value = "2m")]
    #[arg(value_parser = serval_cli::duration)]
    timeout: Duration,

    /// Also wait for the hosts that are not connected.
    #[arg(long, env = "SERVAL_INCLUDE_GONE")]
    include_gone: bool,

    #[command(flatten)]
    format: OutputFormat,

    #[command(flatten)]
    location: Location,
}

impl Wait {
    pub async fn run(&self, api: &Api) -> Result<()> {
        let started = Instant::now();
        let late = || anyhow!("timed out after {}", humantime::format_duration(self.timeout));
        let begun = timeout_at(started + self.timeout, self.begin(api)).await;
        let mut watch = begun.map_err(|_| late().context("cannot read what the API server holds"))??;
        let finished = timeout_at(started + self.timeout, self.follow(&mut watch, started)).await;

        let WaitState { tally, failures, discarded, .. } = &watch;
        let (behind, gone) = (tally.behind(), tally.gone());
        let mut lines = vec![format!("{} after {:.1} s.", summary(tally), started.elapsed().as_secs_f64())];
        lines.extend(tally.lines());
        lines.iter().try_for_each(|line| self.format.say(line))?;

        let missed = Vec::from_iter(behind.keys().chain(gone.iter().filter(|_| self.include_gone)).copied());
        let causes = failures
            .iter()
            .cloned()
            .chain((!missed.is_empty()).then(|| format!("still waiting for {}", named(&missed))));
        let timed_out = finished.err().map(|_| format!("{}: {}", late(), Vec::from_iter(causes).join("; ")));
        let discarded = Vec::from_iter(discarded.iter().map(String::as_str));
        let invalid = (!discarded.is_empty())
            .then(|| format!("Typha discards what is invalid, so mend or delete {}", named(&discarded)));
        let reasons = Vec::from_iter(timed_out.into_iter().chain(invalid));
        let outcome = if reasons.is_empty() { Ok(()) } else { Err(anyhow!(printable(&reasons.join("; ")))) };
        self.format.conclude(
            json!({"delivered": tally.delivered(), "behind": behind, "gone": gone, "unchecked": tally.unchecked()}),
            outcome,
        )
    }

    async fn begin<'a>(&self, api: &'a Api) -> Result<WaitState<'a>> {
        let ahead = async {
            let inspector = Inspector::new(api, &self.location).await?;
            let until = Instant::now() + LOOK_AHEAD.min(self.timeout / 8);
            let states = watch::look_ahead(&inspector, PAUSES[0], until).await;
            Ok((inspector, states))
        };
        let ((inspector, states), mut goal) = tokio::try_join!(ahead, WaitGoal::now(api))?;
        let mut hosts = stored_hosts::of(std::mem::take(&mut goal.endpoints), Default::default());
        let selected =
            hosts.extract_if(.., |_, entry| self.selector.as_ref().is_none_or(|selector| entry.matches(selector)));
        let (expected, others): (Vec<_>, Vec<_>) = selected.partition(|(_, entry)| entry.is_a_host());
        ensure!(self.selector.is_none() || expected.len() + others.len() > 0, "the selector matches no HostEndpoint");
        let names = |hosts: Vec<(String, _)>| hosts.into_iter().map(|(host, _)| host).collect();
        let tally = Confirmations::new(names(expected), self.selector.as_ref().map(|_| names(others)));
        let replicas = Vec::from_iter(inspector.replicas.iter().map(|replica| replica.name.as_str()));
        let failures = vec![format!("not every replica has answered ({})", named(&replicas))];
        Ok(WaitState {
            api,
            inspector,
            goal,
            states,
            tally,
            failures,
            discarded: BTreeSet::new(),
            advanced: Instant::now(),
        })
    }

    /// Returns when nothing is left to wait for. Any failure is tried again.
    async fn follow(&self, watch: &mut WaitState<'_>, started: Instant) {
        let mut shown = started;
        loop {
            if let Err(error) = watch.look().await {
                watch.failures = vec![format!("{error:#}")];
            }
            let tally = &watch.tally;
            if watch.failures.is_empty() && tally.behind().is_empty() && (!self.include_gone || tally.gone().is_empty())
            {
                return;
            }
            if shown.elapsed() >= PROGRESS_EVERY {
                let behind = Vec::from_iter(tally.behind().into_keys().take(3));
                let waiting =
                    watch.failures.first().cloned().unwrap_or_else(|| format!("waiting for {}", behind.join(", ")));
                eprintln!("{}", printable(&format!("{}; {waiting}", summary(tally))));
                shown = Instant::now();
            }
            sleep(PAUSES[usize::from(watch.advanced.elapsed() >= PATIENT_AFTER)]).await;
        }
    }
}

fn summary(tally: &Confirmations) -> String {
    format!("{} of {} connected hosts have everything", tally.delivered(), tally.delivered() + tally.behind().len())
}
