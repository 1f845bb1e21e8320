//! `servalctl enroll`.

use std::{
    cell::Cell,
    io::Write,
    net::IpAddr,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use futures_util::{StreamExt, TryStreamExt, stream};
use k8s_openapi::jiff::Timestamp;
use serval_enrollment::{Contents, Envelope, JoinString};
use serval_files::Files;
use serval_k8s::{
    api::{Api, Verb},
    calico::HostEndpoint,
    kinds::{self, Kind},
    object::{MetadataOnly, text_map},
};
use serval_plan::names;

use super::{
    account::{self, Account, Role},
    calico,
    join_target::{self, JoinTarget},
    list::{self, Host},
    table,
};

/// Hosts at a time. kube-controller-manager's rate limit is the bound on a long list, not this.
pub const PARALLEL: usize = 8;

#[derive(Debug, clap::Args)]
pub struct Enroll {
    /// The host's name. Enrolling it again keeps its identity and replaces its join string.
    #[arg(value_parser = account::host_name, required_unless_present = "file", conflicts_with = "file")]
    host: Option<String>,

    /// A list of hosts, or - for standard input: one name a line, or CSV with the columns host, interface, addresses,
    /// labels and deny. The output is CSV of host and join string.
    #[arg(long, short, env = "SERVAL_FILE")]
    file: Option<PathBuf>,

    /// Make a HostEndpoint for this interface; '*' is all of them. In a list, for the rows that name none.
    #[arg(long, env = "SERVAL_INTERFACE", value_name = "NAME", value_parser = list::interface)]
    interface: Option<String>,

    /// Make a HostEndpoint with these addresses, by which policy on other endpoints matches the host.
    #[arg(long, env = "SERVAL_ADDRESS", value_name = "IP", value_delimiter = ',', value_parser = list::address)]
    #[arg(conflicts_with = "file")]
    address: Vec<IpAddr>,

    /// Labels for the HostEndpoint.
    #[arg(long, env = "SERVAL_LABEL", value_name = "KEY=VALUE", value_delimiter = ',', value_parser = list::label)]
    label: Vec<(String, String)>,

    /// Leave out the profile projectcalico-default-allow, so that the host drops whatever no policy allows.
    #[arg(long, env = "SERVAL_DENY")]
    deny: bool,

    /// How long the join string lasts. The cluster's limit on tokens may shorten it.
    #[arg(long, env = "SERVAL_TTL", value_name = "DURATION", default_value = "1h", value_parser = serval_cli::duration)]
    ttl: Duration,

    /// Print the hosts as they were read, and ask no cluster.
    #[arg(long, env = "SERVAL_DRY_RUN")]
    dry_run: bool,

    #[command(flatten)]
    target: join_target::Settings,
}

struct Enrolled {
    join: JoinString,
    /// What became of the HostEndpoint.
    endpoint: &'static str,
}

impl Enroll {
    pub async fn run(&self) -> Result<()> {
        let hosts = self.hosts()?;
        if self.dry_run {
            return super::print(&table::of(list::COLUMNS, hosts.iter().map(Host::cells)));
        }
        let api = &super::connect().await?;
        let target = &self.target.find(api).await?;
        let kind = if hosts.iter().any(Host::has_endpoint) { Some(calico::writable(api).await?) } else { None };
        let checks = stream::iter(&hosts).map(async |host| check(api, kind, host).await.with_context(|| host.place()));
        checks.buffered(PARALLEL).try_collect::<()>().await.context("nothing was made")?;

        // After a failure no host is begun, and those under way are finished or undone.
        let (stopped, mut failure, mut done) = (Cell::new(false), None, 0);
        let begun = stream::iter(&hosts).take_while(|_| std::future::ready(!stopped.get()));
        let results = begun.map(async |host| (host, self.enroll(api, target, kind, host).await));
        let mut results = results.buffered(PARALLEL);
        while let Some((host, result)) = results.next().await {
            match result.and_then(|enrolled| self.report(&enrolled, done + 1, hosts.len())) {
                Ok(()) => done += 1,
                Err(error) => {
                    stopped.set(true);
                    failure.get_or_insert(error.context(host.place()));
                }
            }
        }
        match failure {
            Some(error) if done > 0 => bail!("{error:#}; {done} hosts are enrolled, and the list can be given again"),
            failure => failure.map_or(Ok(()), Err),
        }
    }

    fn hosts(&self) -> Result<Vec<Host>> {
        let defaults = Host {
            name: self.host.clone().unwrap_or_default(),
            interface: self.interface.clone(),
            addresses: self.address.clone(),
            labels: self.label.iter().cloned().collect(),
            deny: self.deny,
            row: None,
        };
        let Some(path) = &self.file else { return Ok(vec![defaults.checked().map_err(|error| anyhow!(error))?]) };
        let path = if path == Path::new("-") { Path::new("/dev/stdin") } else { path };
        Files::default().parse(path, |text| list::parse(text, &defaults)).context("nothing was made")
    }

    async fn enroll(&self, api: &Api, target: &JoinTarget, kind: Option<Kind>, host: &Host) -> Result<Enrolled> {
        let (account, is_new) = match Account::find(api, &host.name).await? {
            Some(account) => (account, false),
            None => (Account::create(api, &host.name).await?, true),
        };
        let made = async {
            let mut credential = None;
            if !is_new {
                account.cancel_joins().await?;
                credential = account.credentials().await?.current;
            }
            let credential = match credential {
                Some(credential) => credential,
                None => account.add_credential().await?,
            };
            let contents = Contents { token: account.token_of(&credential).await?, legacy: target.legacy.clone() };
            let join = self.invite(&account, target, &contents).await?;
            // Last, because it is the one object that the account does not take with it.
            Ok(Enrolled { join, endpoint: make_endpoint(api, kind, host).await? })
        };
        let made: Result<_> = made.await;
        if made.is_err() && is_new && account.delete().await.is_err() {
            return made.with_context(|| format!("left unfinished; enroll or revoke {} to mend that", host.name));
        }
        made
    }

    /// The string's token is that of a passing account, so it can never ask for anything as the host.
    async fn invite(&self, account: &Account<'_>, target: &JoinTarget, contents: &Contents) -> Result<JoinString> {
        let name = format!("join-{:016x}", rand::random::<u64>());
        let visitor = account.add(kinds::SERVICE_ACCOUNT, &name, Role::Join, &MetadataOnly::default()).await?;
        let visitor = account::key_of(kinds::SERVICE_ACCOUNT, &visitor.metadata);
        let (token, expires) = account::request_token(account.api, &visitor, self.ttl).await?;
        // By the API server's clock, where it was asked for more than the string is to last.
        let expires = expires - 600i64.saturating_sub_unsigned(self.ttl.as_secs()).max(0);

        let envelope = Envelope::to(&token);
        let mut body = account::sealed(&envelope, contents)?;
        body.metadata.annotations = text_map([(names::EXPIRES, &Timestamp::from_second(expires)?.to_string())]);
        let stored = account.add(kinds::CONFIG_MAP, envelope.name(), Role::Join, &body).await?;
        account::tie_to_envelope(account.api, &visitor, &stored.metadata).await?;
        let (server, authorities) = (target.server.clone(), target.authorities.clone());
        Ok(JoinString { server, host: account.host.to_owned(), expires, authorities, token })
    }

    fn report(&self, Enrolled { join, endpoint }: &Enrolled, number: usize, total: usize) -> Result<()> {
        let (host, until) = (&join.host, Timestamp::from_second(join.expires)?);
        let line = if self.file.is_some() {
            eprintln!("[{number}/{total}] {host}: {endpoint}; join before {until}");
            format!("{host},{join}")
        } else {
            eprintln!("Enrolled {host}: {endpoint}.\nOn that host, before {until}, give this to `serval-agent join`:");
            join.to_string()
        };
        writeln!(std::io::stdout(), "{line}").context("cannot write the join string to standard output")
    }
}

/// Finds what would go wrong before anything is made.
async fn check(api: &Api, kind: Option<Kind>, host: &Host) -> Result<()> {
    let name = &host.name;
    let is_node = api.get::<MetadataOnly>(&kinds::NODE.named(name)).await?.is_some();
    ensure!(!is_node, "the cluster has a Node of that name, whose policy the host would take for its own");
    if let Some(account) = Account::find(api, name).await? {
        ensure!(account.is_a_hosts(), "its ServiceAccount exists and was not made by enroll: revoke it first");
    }
    let Some(kind) = kind.filter(|_| host.has_endpoint()) else {
        return Ok(());
    };
    match api.get::<HostEndpoint>(&kind.named(name)).await? {
        Some(stored) if stored.spec.node != *name => {
            bail!("the HostEndpoint {name} exists and is for the node {:?}", stored.spec.node)
        }
        _ => Ok(()),
    }
}

/// One that exists is never changed: its profiles and labels are the host's firewall.
async fn make_endpoint(api: &Api, kind: Option<Kind>, host: &Host) -> Result<&'static str> {
    let Some(kind) = kind.filter(|_| host.has_endpoint()) else {
        return Ok("made no HostEndpoint, since there is no interface or address");
    };
    let key = kind.named(&host.name);
    match api.write(Verb::Create, &key, &key.object(&calico::endpoint(host))).await {
        Ok(_) if host.deny => Ok("its HostEndpoint drops whatever no policy allows"),
        Ok(_) => Ok("its HostEndpoint allows whatever no policy selects"),
        Err(failure) if failure.code == Some(409) => Ok("its HostEndpoint exists and is left as it is"),
        Err(failure) => Err(failure).context("cannot make its HostEndpoint"),
    }
}
