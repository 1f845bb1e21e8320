//! Every setting, declared once. The doc comments are the help text.

use std::{
    net::{IpAddr, SocketAddr},
    path::PathBuf,
    time::Duration,
};

use clap::{ArgAction, Args, Parser, Subcommand, builder::BoolishValueParser};
use ipnet::IpNet;
use serval_enrollment::DeniedConnections;
use serval_report::PortProtocol;

/// The host's end of Serval's tunnel.
#[derive(Debug, Parser)]
#[command(name = "serval-agent", version, propagate_version = true)]
pub struct AgentCli {
    #[command(subcommand)]
    pub command: AgentCommand,
}

#[derive(Debug, Subcommand)]
pub enum AgentCommand {
    /// Trade a join string for this host's credential, and write the kubeconfig and Felix's settings. It can be repeated.
    Join(JoinSettings),

    /// Hold the tunnel to the gateway, and serve Felix on loopback.
    Run(RunSettings),

    /// Say how the running agent is doing. The exit code is 1 unless it is in sync and the host is enforcing.
    Status {
        /// Print JSON.
        #[arg(long, env = "SERVAL_JSON")]
        json: bool,

        #[command(flatten)]
        host: HostSettings,
    },

    /// Check each step between this host and its policy, and say what to do about the first that fails.
    Doctor(ReportSettings),

    /// Say whether this host's firewall allows a connection, and why. It needs no gateway.
    ///
    /// The exit code is 0 if the connection is allowed, 3 if it is denied, and 4 if that cannot be known.
    Explain {
        #[command(flatten)]
        connection: serval_explain::ConnectionArgs,

        #[command(flatten)]
        on: ReportSettings,
    },

    /// List the connections that this host has allowed and denied. It needs no gateway.
    Flows {
        #[command(flatten)]
        args: serval_traffic::FlowArgs,

        #[command(flatten)]
        on: ReportSettings,
    },

    /// Open a port or everything for a set time, whatever policy says. It needs no gateway.
    ///
    /// It returns once the kernel has the change. With no flag, it lists what is open.
    BreakGlass(BreakGlassSettings),

    /// Work out Felix's failsafe ports again. A running agent does this itself, except in legacy mode.
    Failsafes(ReportSettings),

    /// Fetch the credential that `servalctl rotate` made, without waiting for the running agent to.
    Rotate(ReportSettings),

    /// Stop the agent and Felix, and remove the credential, the stored policy, and Felix's rules and sets.
    Leave(ReportSettings),

    /// Start Felix from whichever of Calico's binaries is installed. serval-felix.service runs this.
    Felix {
        /// Calico's binary [default: the first of calico-felix, calico-node and calico in PATH]
        #[arg(long, env = "SERVAL_FELIX_PROGRAM", value_name = "FILE")]
        program: Option<PathBuf>,
    },

    /// Read the kernel's firewall, and count and end connections, for the agent, which has no right to. serval-netfilter.service runs this.
    Netfilter {
        #[command(flatten)]
        host: HostSettings,

        #[command(flatten)]
        logging: serval_cli::Logging,
    },

    /// Write the variables that keep Felix's rules in iptables or nftables, and name Calico's API group. The units run this.
    KeepDataplane {
        /// The file of variables to write, for Felix's unit to read after felix.env.
        #[arg(long, env = "SERVAL_DATAPLANE_FILE", value_name = "FILE", default_value = "/run/serval-dataplane.env")]
        dataplane_file: PathBuf,
    },

    /// Wait until Felix's rules are in the kernel. The unit serval-felix runs this.
    AwaitRules {
        /// How long to wait.
        #[arg(long, env = "SERVAL_RULES_TIMEOUT", value_name = "DURATION", default_value = "15s")]
        #[arg(value_parser = serval_cli::duration)]
        rules_timeout: Duration,
    },

    /// Take the rules of every break-glass out of the kernel, while no Felix runs to end them. The units run this.
    ShutOpenings,

    /// Print completions for a shell.
    Completions { shell: clap_complete::Shell },
}

/// What all commands must agree on.
#[derive(Debug, Clone, Args)]
pub struct HostSettings {
    /// A kubeconfig with the gateway's address and CA, and this host's token.
    #[arg(long, env = "SERVAL_KUBECONFIG", value_name = "FILE", default_value = "/etc/serval/kubeconfig")]
    pub kubeconfig: PathBuf,

    /// Where Felix connects. No policy can close this port.
    #[arg(long, env = "SERVAL_LISTEN", value_name = "IP:PORT", default_value = "127.0.0.1:5473", value_parser = loopback)]
    pub listen: SocketAddr,

    /// Serve Felix without TLS. Every user of this host can then read the whole cluster's policy.
    #[arg(long, env = "SERVAL_PLAINTEXT", value_name = "BOOL", action = ArgAction::Set, num_args = 0..=1)]
    #[arg(default_value = "false", default_missing_value = "true", value_parser = BoolishValueParser::new())]
    pub plaintext: bool,

    /// Where the keys, felix.env and the stored policy are kept. /var/lib/serval for root, else ~/.local/state/serval.
    #[arg(long, env = "SERVAL_STATE_DIR", value_name = "DIR")]
    pub state_dir: Option<PathBuf>,

    /// Where notes that last for one boot are kept. /run/serval for root, else the state folder.
    #[arg(long, env = "SERVAL_RUNTIME_DIR", value_name = "DIR")]
    pub runtime_dir: Option<PathBuf>,

    /// This host's name: the `spec.node` of its HostEndpoint. By default the enrolled name, else Felix finds its own.
    #[arg(long, env = "SERVAL_HOSTNAME", value_name = "NAME")]
    pub hostname: Option<String>,

    /// Count this host's connections, and keep their history: on or off.
    #[arg(long, env = "SERVAL_FLOWS", value_name = "BOOL", action = ArgAction::Set, num_args = 0..=1)]
    #[arg(default_value = "on", default_missing_value = "on", value_parser = BoolishValueParser::new())]
    pub flows: bool,
}

#[derive(Debug, Args)]
pub struct JoinSettings {
    /// What `servalctl enroll` or `servalctl group create` printed, or - to read it from standard input, where other
    /// users cannot see it.
    #[arg(env = "SERVAL_JOIN_STRING", hide_env_values = true)]
    pub string: String,

    /// An http://, https:// or socks5:// proxy to the gateway. It is written into the kubeconfig [default: HTTPS_PROXY, unless NO_PROXY says no]
    #[arg(long, env = "SERVAL_PROXY", value_name = "URL", hide_env_values = true)]
    pub proxy: Option<String>,

    /// With a group's string: this host's addresses [default: those of this machine that are in the group's ranges]
    #[arg(long, env = "SERVAL_JOIN_ADDRESS", value_name = "IP", value_delimiter = ',')]
    pub address: Vec<IpAddr>,

    /// With a group's string: how long to wait for the controller's answer.
    #[arg(long, env = "SERVAL_JOIN_TIMEOUT", value_name = "DURATION", default_value = "5m")]
    #[arg(value_parser = serval_cli::duration)]
    pub timeout: Duration,

    #[command(flatten)]
    pub on: ReportSettings,
}

#[derive(Debug, Args)]
pub struct RunSettings {
    #[command(flatten)]
    pub host: HostSettings,

    /// Serve /liveness, /readiness, /enforcing and /metrics here. Off unless set.
    #[arg(long, env = "SERVAL_HEALTH_LISTEN", value_name = "IP:PORT")]
    pub health_listen: Option<SocketAddr>,

    /// How often, on average, an enrolled host asks whether it has a new credential.
    #[arg(long, env = "SERVAL_ROTATION_CHECK", value_name = "DURATION", default_value = "6h")]
    #[arg(value_parser = serval_cli::duration)]
    pub rotation_check: Duration,

    /// What to do with an open connection that policy has come to deny: end, or keep as Calico does. A quarantine ends it either
    /// way [default: spec.deniedConnections of the NonClusterHost, or else end]
    #[arg(long, env = "SERVAL_DENIED_CONNECTIONS", value_name = "ACTION", value_parser = end_or_keep)]
    pub denied_connections: Option<DeniedConnections>,

    #[command(flatten)]
    pub logging: serval_cli::Logging,
}

#[derive(Debug, Args)]
#[command(group = clap::ArgGroup::new("what"))]
pub struct BreakGlassSettings {
    /// The ports to open for inbound connections. For a container, give the published port.
    #[arg(long, env = "SERVAL_BREAK_GLASS_PORT", value_name = "N", value_delimiter = ',', group = "what")]
    #[arg(value_parser = clap::value_parser!(u16).range(1..))]
    pub port: Vec<u16>,

    /// TCP, UDP or SCTP.
    #[arg(long, env = "SERVAL_BREAK_GLASS_PROTOCOL", value_name = "NAME", default_value = "TCP")]
    #[arg(requires = "port", conflicts_with = "all")]
    #[arg(value_parser = |text: &str| text.parse::<PortProtocol>().map_err(|_| "expected TCP, UDP or SCTP"))]
    pub protocol: PortProtocol,

    /// Open everything: what comes in, goes out or is forwarded. With --from, open only what comes from there.
    #[arg(long, env = "SERVAL_BREAK_GLASS_ALL", group = "what")]
    pub all: bool,

    /// The addresses or networks that may connect [default: any]
    #[arg(long, env = "SERVAL_BREAK_GLASS_FROM", value_name = "CIDR", value_delimiter = ',', requires = "what")]
    #[arg(value_parser = network)]
    pub from: Vec<IpNet>,

    /// How long it lasts, up to 24h. Opening the same again sets its time anew.
    #[arg(long = "for", env = "SERVAL_BREAK_GLASS_FOR", value_name = "DURATION", default_value = "30m")]
    #[arg(value_parser = serval_cli::duration, requires = "what", conflicts_with = "end")]
    pub duration: Duration,

    /// End what --port or --all and --from name, or without them every break-glass.
    #[arg(long, env = "SERVAL_BREAK_GLASS_END")]
    pub end: bool,

    /// If the agent is waiting for policy as new as the firewall, give Felix the older policy that the agent has.
    #[arg(long, env = "SERVAL_ACCEPT_OLDER_POLICY", requires = "what", conflicts_with = "end")]
    pub accept_older_policy: bool,

    /// How long to wait for Felix to write the change.
    #[arg(long, env = "SERVAL_BREAK_GLASS_TIMEOUT", value_name = "DURATION", default_value = "20s")]
    #[arg(value_parser = serval_cli::duration)]
    pub timeout: Duration,

    #[command(flatten)]
    pub on: ReportSettings,
}

#[derive(Debug, Args)]
pub struct ReportSettings {
    /// Print JSON.
    #[arg(long, env = "SERVAL_REPORT_JSON")]
    pub json: bool,

    #[command(flatten)]
    pub host: HostSettings,
}

fn end_or_keep(text: &str) -> Result<DeniedConnections, &'static str> {
    text.parse().map_err(|_| "it must be end or keep")
}

fn network(text: &str) -> Result<IpNet, &'static str> {
    let network = text.parse().or_else(|_| text.parse::<IpAddr>().map(IpNet::from));
    network.map(|network| network.trunc()).map_err(|_| "it must be an IP address or a network, such as 192.0.2.0/24")
}

fn loopback(text: &str) -> Result<SocketAddr, &'static str> {
    let address: SocketAddr = text.parse().map_err(|_| "it must be IP:port, because Felix takes no name")?;
    if address.ip().is_loopback() { Ok(address) } else { Err("it must be a loopback address") }
}

#[cfg(test)]
impl HostSettings {
    /// With every file in `folder`.
    pub fn within(folder: &std::path::Path) -> Self {
        Self {
            kubeconfig: folder.join("kubeconfig"),
            listen: ([127, 0, 0, 1], 5473).into(),
            plaintext: false,
            state_dir: Some(folder.to_owned()),
            runtime_dir: Some(folder.to_owned()),
            hostname: None,
            flows: true,
        }
    }
}
