//! What `servalctl exposure` and `servalctl diff` take for a large fleet, and what they cost its policy updates.

use std::{
    collections::BTreeMap,
    env, fs,
    net::SocketAddr,
    num::{NonZeroU32, NonZeroUsize},
    path::PathBuf,
    process::{self, Command},
    sync::Arc,
    thread,
    time::{Instant, SystemTime},
};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use serval_explain::HostFacts;
use serval_export::{Export, FACTS_PATH, STORE_PATH};
use serval_protocol::Entry;
use serval_survey::SurveyRequest;
use serval_tls::Bundle;

use super::trial::TrialArgs;
use crate::{
    figures::{Figures, median},
    fleet::{FleetPlan, KeyCatalog, Latencies, SimulatedFleet},
    flow_reader::{FlowReader, READER_NICENESS},
    gateway::StreamScope,
    machine::make_room_for,
    pace::{interval, paced},
    sample::{
        commands::FetchedFleet,
        fleet::{SampleEdit, SampleFleet},
    },
    synthetic_cluster::timed_entry,
    typha::SyntheticTypha,
    usage::Usage,
};

/// Each with its key in the JSON and its title.
const COMMANDS: [(&str, &str, Option<SampleEdit>); 3] = [
    ("exposure", "exposure, for the fleet", None),
    ("narrow", "diff, of one role's policy", Some(SampleEdit::Narrow)),
    ("wide", "diff, of a policy for every host", Some(SampleEdit::Wide)),
];
const TOKEN_VARIABLE: &str = "SERVAL_LOADTEST_AUDITOR_TOKEN";

#[derive(Debug, clap::Args)]
pub struct AuditArgs {
    /// Hosts, each with a tunnel, a HostEndpoint and a report of its own, in 300 roles.
    #[arg(long, env = "SERVAL_LOADTEST_HOSTS", default_value_t = 10_000, value_parser = clap::value_parser!(u32).range(12..))]
    hosts: u32,

    /// Pods, in 2,000 apps and 200 namespaces.
    #[arg(long, env = "SERVAL_LOADTEST_PODS", default_value = "100000")]
    pods: NonZeroUsize,

    /// Policies, of which about half are for hosts.
    #[arg(long, env = "SERVAL_LOADTEST_POLICIES", default_value_t = 1000, value_parser = clap::value_parser!(u16).range(10..=2000))]
    policies: u16,

    /// Changes a second, each of which goes to every host.
    #[arg(long, env = "SERVAL_LOADTEST_RATE", default_value = "2")]
    rate: NonZeroU32,

    /// Runs of each command. Each is followed by a rest that is as long.
    #[arg(long, env = "SERVAL_LOADTEST_ROUNDS", default_value = "3")]
    rounds: NonZeroUsize,

    /// Leave what the commands print in this folder.
    #[arg(long, env = "SERVAL_LOADTEST_ANSWERS", value_name = "DIR")]
    answers: Option<PathBuf>,

    #[command(flatten)]
    trial: TrialArgs,
}

#[derive(Debug, clap::Args)]
pub struct AuditorArgs {
    /// The gateway, on loopback.
    replica: SocketAddr,

    /// Its CA.
    ca: PathBuf,

    /// Where the answer is printed.
    answer: PathBuf,

    /// The objects of a diff. Without them, it works out the exposure.
    files: Option<PathBuf>,

    /// An administrator's.
    #[arg(long, env = TOKEN_VARIABLE, hide_env_values = true)]
    token: String,
}

/// What one process tells of its run.
#[derive(Serialize, Deserialize)]
struct AuditorRun {
    seconds: f64,
    cpu_seconds: f64,
    peak_mib: f64,
    reports: usize,
    is_complete: bool,
    hosts: usize,
    flows_cut: u64,
    steps: u64,
}

#[derive(Default)]
struct CommandSamples {
    runs: Vec<AuditorRun>,
    meanwhile: Latencies,
    at_rest: Latencies,
}

/// Edits a policy that selects every host, and only logs.
struct Broadcaster<'a> {
    typha: &'a SyntheticTypha,
    fleet: &'a SimulatedFleet,
    rate: NonZeroU32,
    revision: u64,
}

impl Broadcaster<'_> {
    fn next(&mut self, due: SystemTime) -> Entry {
        self.revision += 1;
        let rule = json!({"action": "log", "protocol": "udp", "dst_ports": [1024 + self.revision % 60_000]});
        let value = json!({"tier": "default", "selector": "has(role)", "types": ["ingress"], "inbound_rules": [rule]});
        let key = b"/calico/v1/policy/GlobalNetworkPolicy//broadcast";
        timed_entry(key, value.to_string().as_bytes(), self.revision, Some(due))
    }

    /// Makes at least one change, and returns when the last has arrived.
    fn until(&mut self, is_over: impl Fn() -> bool) -> Result<Latencies> {
        for due in paced(1.., interval(self.rate.get())) {
            self.typha.change(vec![self.next(due)]);
            if is_over() {
                self.fleet.wait_for_change(due, self.fleet.hosts())?;
                break;
            }
        }
        Ok(self.fleet.take_latencies())
    }
}

pub fn run(AuditArgs { hosts, pods, policies, rate, rounds, answers, trial }: &AuditArgs) -> Result<Figures> {
    let sample = SampleFleet { hosts: *hosts as usize, pods: pods.get(), policies: usize::from(*policies) };
    let launcher = trial.launcher()?;
    let folder = answers.as_deref().unwrap_or(launcher.dir.path());
    fs::create_dir_all(folder).with_context(|| format!("cannot make {}", folder.display()))?;
    make_room_for(sample.hosts)?;
    let numbered = sample.entries()?.into_iter().zip(1..);
    let content = Vec::from_iter(numbered.map(|((key, value), revision)| timed_entry(&key, &value, revision, None)));
    let revision = content.len() as u64;
    let typha = SyntheticTypha::start(&launcher.pki, content)?;
    let gateway = launcher.gateway(typha.address, StreamScope::Host, &[])?;
    let plan = FleetPlan {
        report: Some(SampleFleet::report),
        flow_pages: Some((0..sample.hosts).map(|host| SampleFleet::history(host).pages()).collect()),
        shares_decoding: true,
        ..FleetPlan::new(sample.hosts)
    };
    let fleet = SimulatedFleet::start(launcher.target(&[&gateway])?, Arc::new(KeyCatalog::learning()), plan)?;
    fleet.wait_until_synced().map_err(|error| gateway.explain(error))?;
    let mut broadcaster = Broadcaster { typha: &typha, fleet: &fleet, rate: *rate, revision };
    // The first one makes the policy, and the hosts' last reports arrive meanwhile.
    broadcaster.until(|| true)?;

    let before_mib = gateway.usage.rss_mib()?;
    let mut growth_mib = 0.0_f64;
    let mut samples = <[CommandSamples; 3]>::default();
    for round in 1..=rounds.get() {
        eprintln!("round {round} of {rounds}");
        for ((key, _, edit), samples) in COMMANDS.into_iter().zip(&mut samples) {
            let mut command = Command::new(env::current_exe()?);
            command.args(["auditor", "--json", &gateway.https.to_string()]).env(TOKEN_VARIABLE, &launcher.admin_token);
            command.args([launcher.pki.ca_path(), folder.join(format!("{key}.txt"))]);
            if let Some(edit) = edit {
                let files = folder.join(format!("{key}.yaml"));
                fs::write(&files, sample.files(edit))?;
                command.arg(files);
            }
            let started = Instant::now();
            let output = thread::scope(|scope| {
                let running = scope.spawn(|| command.output());
                samples.meanwhile.add(&broadcaster.until(|| running.is_finished())?);
                anyhow::Ok(running.join().ok().context("the thread that waits for the command crashed")??)
            })?;
            growth_mib = growth_mib.max(gateway.usage.rss_mib()? - before_mib);
            let end = Instant::now() + started.elapsed();
            samples.at_rest.add(&broadcaster.until(|| Instant::now() >= end)?);
            ensure!(output.status.success(), "{key}: {}", String::from_utf8_lossy(&output.stderr));
            samples.runs.push(serde_json::from_value(serde_json::from_slice::<Value>(&output.stdout)?["run"].take())?);
        }
    }

    let mut figures = Figures::new(format!("{hosts} hosts, {pods} pods and {policies} policies"));
    for ((key, title, edit), samples) in COMMANDS.into_iter().zip(samples) {
        figures.add_part(key, samples.figures(title, &sample, edit));
    }
    figures.add("rss_mib", "The replica's memory before", before_mib, "MiB");
    figures.add("growth_mib", "  Its largest growth", growth_mib, "MiB");
    Ok(figures)
}

impl CommandSamples {
    fn figures(&self, title: &str, sample: &SampleFleet, edit: Option<SampleEdit>) -> Figures {
        let mut figures = Figures::new(title.to_owned());
        let each = |of: fn(&AuditorRun) -> f64| Vec::from_iter(self.runs.iter().map(of));
        for (key, label, values) in [
            ("seconds", "From the fetch to the text, s", each(|run| run.seconds)),
            ("cpu_seconds", "  Its CPU, s", each(|run| run.cpu_seconds)),
            ("peak_mib", "  Its peak memory, MiB", each(|run| run.peak_mib)),
            ("million_steps", "  Steps of the analysis, millions", each(|run| run.steps as f64 / 1e6)),
        ] {
            figures.rounds(label, &values, "");
            figures.data(key, median(values));
        }
        figures.latency("latency_at_rest", "Broadcasts at rest", &self.at_rest);
        figures.latency("latency_meanwhile", "  During the command", &self.meanwhile);
        let ratio = self.meanwhile.percentile_ms(99) / self.at_rest.percentile_ms(99);
        figures.add("p99_ratio", "  Ratio of p99", ratio, "");
        // Each host that an edit changes has one flow that it cuts.
        let flows_cut = edit.map_or(0, |edit| sample.flows_cut_by(edit));
        let hosts = if edit.is_some() { flows_cut as usize } else { sample.hosts };
        for run in &self.runs {
            figures.require(run.is_complete, "the budget did not cover the answer".to_owned());
            figures.require(run.reports == sample.hosts, format!("it got the reports of {} hosts", run.reports));
            figures.require(run.hosts == hosts, format!("it names {} hosts, and not {hosts}", run.hosts));
            figures
                .require(run.flows_cut == flows_cut, format!("it cuts {} flows, and not {flows_cut}", run.flows_cut));
        }
        figures.data("flows_cut", self.runs[0].flows_cut);
        figures
    }
}

/// Does what one command does, but reads from the replica with no API server in between.
pub fn audit(AuditorArgs { replica, ca, answer, files, token }: &AuditorArgs) -> Result<Figures> {
    rustix::process::nice(READER_NICENESS)?;
    let (started, usage) = (Instant::now(), Usage::of(process::id()));
    let reader =
        FlowReader { replica: *replica, ca: Bundle::from_pem(&fs::read_to_string(ca)?)?, token: token.clone() };
    let streams = Export::read(&reader.body(FACTS_PATH)?)?.streams()?.into_iter();
    let facts = BTreeMap::from_iter(streams.filter_map(|it| Some((it.hostname, HostFacts::from(it.report?)))));
    let store = Export::read(&reader.body(STORE_PATH)?)?;
    let fleet = FetchedFleet {
        entries: store.entries().collect(),
        facts: &facts,
        ask: &|hosts, query, on_event| {
            reader.survey(&SurveyRequest { hosts: hosts.into_iter().collect(), ..SurveyRequest::new(query) }, on_event)
        },
    };
    let printed = match files {
        Some(files) => fleet.diff(&fs::read_to_string(files)?)?,
        None => fleet.exposure()?,
    };
    fs::write(answer, &printed.text)?;
    let run = AuditorRun {
        seconds: started.elapsed().as_secs_f64(),
        cpu_seconds: usage.cpu()?.as_secs_f64(),
        peak_mib: usage.peak_rss_mib()?,
        reports: facts.len(),
        is_complete: printed.is_complete,
        hosts: printed.hosts,
        flows_cut: printed.flows_cut,
        steps: printed.steps,
    };
    let mut figures = Figures::default();
    figures.data("run", run);
    Ok(figures)
}
