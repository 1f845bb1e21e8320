//! The command line.

use std::{path::PathBuf, process::ExitCode};

use anyhow::Result;
use clap::CommandFactory;
use serde_json::{Value, json};
use serval_k8s::api::{self, ClusterChoice};
use serval_plan::site::Site;

use crate::{
    fleet,
    install::{Install, chart::Chart, seccomp},
    output::{OutputFormat, print},
    render::Render,
    table, yaml,
};

/// Installs and operates Serval.
#[derive(clap::Parser)]
#[command(name = "servalctl", version, propagate_version = true)]
struct Cli {
    /// The cluster's kubeconfig [default: KUBECONFIG, else ~/.kube/config]
    // SERVAL_KUBECONFIG is the agent's, and names a host's.
    #[arg(long, global = true, env = "SERVAL_CLUSTER_KUBECONFIG", value_name = "FILE", help_heading = "The cluster")]
    kubeconfig: Option<PathBuf>,

    /// The kubeconfig's context [default: its current one]
    #[arg(long, global = true, env = "SERVAL_CONTEXT", value_name = "NAME", help_heading = "The cluster")]
    context: Option<String>,

    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    #[command(flatten)]
    Fleet(fleet::FleetCommand),

    /// Print the install: namespaces, the CRD, identities with their rights, and the controller.
    Manifests {
        #[command(flatten)]
        install: Install,

        #[command(flatten)]
        format: OutputFormat,
    },

    /// Write the install as a Helm chart.
    Chart(Chart),

    /// Print the objects that the controller would write for a NonClusterHost, private keys included.
    ///
    /// It reads Typha, the hosts and existing keys from the cluster, and writes nothing there.
    #[command(name = "render")]
    Objects {
        #[command(flatten)]
        render: Render,

        #[command(flatten)]
        format: OutputFormat,
    },

    /// Handle the seccomp profile that lets the gateway use io_uring.
    #[command(subcommand)]
    Seccomp(Seccomp),

    /// Print completions for a shell.
    Completions { shell: clap_complete::Shell },
}

#[derive(clap::Subcommand)]
enum Seccomp {
    /// Print the profile, which is always JSON.
    Profile(OutputFormat),

    /// Print a DaemonSet that puts the profile on every node, as serval/serval.json.
    Manifests {
        /// The kubelet's --root-dir.
        #[arg(long, env = "SERVAL_KUBELET_ROOT", default_value = "/var/lib/kubelet")]
        kubelet_root: PathBuf,

        #[command(flatten)]
        site: Site,

        #[command(flatten)]
        format: OutputFormat,
    },

    /// Write the profile into a folder, as serval.json.
    Install {
        folder: PathBuf,

        /// Keep running until told to stop, as a DaemonSet's container must.
        #[arg(long, env = "SERVAL_STAY")]
        stay: bool,
    },
}

pub fn main() -> ExitCode {
    serval_cli::run(|Cli { kubeconfig, context, command }| {
        api::choose(ClusterChoice { kubeconfig, context });
        match command {
            Command::Fleet(command) => command.run(),
            Command::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Cli::command(), "servalctl", &mut script);
                print(&String::from_utf8_lossy(&script))
            }
            Command::Manifests { install, format } => {
                install.check().and_then(|()| print_objects(install.objects(), format))
            }
            Command::Chart(chart) => chart.write(),
            Command::Objects { render, format } => print_objects(render.objects()?, format),
            Command::Seccomp(Seccomp::Profile(_)) => print(&seccomp::profile()),
            Command::Seccomp(Seccomp::Manifests { kubelet_root, site, format }) => {
                print_objects(vec![seccomp::daemon_set(&site, &kubelet_root)], format)
            }
            Command::Seccomp(Seccomp::Install { folder, stay }) => seccomp::install(&folder, stay),
        }
    })
}

fn print_objects(objects: Vec<Value>, format: OutputFormat) -> Result<()> {
    print(&match format.json {
        true => table::json(&json!({"apiVersion": "v1", "kind": "List", "items": objects})),
        false => yaml::print(&objects)?,
    })
}
