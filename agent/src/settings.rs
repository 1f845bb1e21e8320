//! Every setting, declared once. The doc comments are the help text.

use std::{net::SocketAddr, path::PathBuf};

use clap::{ArgAction, Args, Parser, Subcommand, builder::BoolishValueParser};

/// The host's end of Serval's tunnel.
#[derive(Debug, Parser)]
#[command(name = "serval-agent", version, propagate_version = true)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Hold the tunnel to the gateway, and serve Felix on loopback.
    Run(Run),
}

#[derive(Debug, Args)]
pub struct Run {
    /// A kubeconfig with the gateway's address and CA, and this host's token. Felix uses the same file.
    #[arg(long, env = "SERVAL_KUBECONFIG", value_name = "FILE", default_value = "/etc/serval/kubeconfig")]
    pub kubeconfig: PathBuf,

    /// Where Felix connects. Port 5473 is in Felix's failsafe lists, so no policy can close it.
    #[arg(long, env = "SERVAL_LISTEN", value_name = "IP:PORT", default_value = "127.0.0.1:5473", value_parser = loopback)]
    pub listen: SocketAddr,

    /// Serve Felix without TLS. Every user of this host can then read the whole cluster's policy.
    #[arg(long, env = "SERVAL_PLAINTEXT", value_name = "BOOL", action = ArgAction::Set, num_args = 0..=1)]
    #[arg(default_value = "false", default_missing_value = "true", value_parser = BoolishValueParser::new())]
    pub plaintext: bool,

    /// Where the keys and felix.env are kept. /var/lib/serval for root, else ~/.local/state/serval.
    #[arg(long, env = "SERVAL_STATE_DIR", value_name = "DIR")]
    pub state_dir: Option<PathBuf>,

    /// This host's name: the `spec.node` of its HostEndpoint. By default Felix finds its own.
    #[arg(long, env = "SERVAL_HOSTNAME", value_name = "NAME")]
    pub hostname: Option<String>,

    /// Serve /liveness, /readiness and /metrics here. Off unless set.
    #[arg(long, env = "SERVAL_HEALTH_LISTEN", value_name = "IP:PORT")]
    pub health_listen: Option<SocketAddr>,

    #[command(flatten)]
    pub logging: serval_cli::Logging,
}

fn loopback(text: &str) -> Result<SocketAddr, &'static str> {
    let address: SocketAddr = text.parse().map_err(|_| "it must be IP:port, because Felix takes no name")?;
    if address.ip().is_loopback() { Ok(address) } else { Err("it must be a loopback address") }
}
