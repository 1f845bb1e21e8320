//! The command line.

use std::{path::PathBuf, process::ExitCode};

use clap::CommandFactory;
use serval_plan::site::Site;

use crate::{
    fleet::{self, print},
    install::{Install, seccomp},
    render::Render,
    yaml,
};

/// Installs and operates Serval.
#[derive(clap::Parser)]
#[command(name = "servalctl", version, propagate_version = true)]
enum Command {
    #[command(flatten)]
    Fleet(fleet::Command),

    /// Print the install: namespaces, the CRD, identities with their rights, and the controller.
    Manifests(Install),

    /// Print the objects that the controller would write for a NonClusterHost, private keys included.
    ///
    /// It reads Typha, the hosts and existing keys from the cluster in KUBECONFIG, and writes nothing there.
    Render(Render),

    /// Handle the seccomp profile that lets the gateway use io_uring.
    #[command(subcommand)]
    Seccomp(Seccomp),

    /// Print completions for a shell.
    Completions { shell: clap_complete::Shell },
}

#[derive(clap::Subcommand)]
enum Seccomp {
    /// Print the profile.
    Profile,

    /// Print a DaemonSet that puts the profile on every node, as serval/serval.json.
    Manifests {
        /// The kubelet's --root-dir.
        #[arg(long, env = "SERVAL_KUBELET_ROOT", default_value = "/var/lib/kubelet")]
        kubelet_root: PathBuf,

        #[command(flatten)]
        site: Site,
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
    serval_cli::run(|command| match command {
        Command::Fleet(command) => command.run(),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Command::command(), "servalctl", &mut script);
            print(&String::from_utf8_lossy(&script))
        }
        Command::Manifests(install) => print(&yaml::print(&install.objects())?),
        Command::Render(render) => print(&yaml::print(&render.objects()?)?),
        Command::Seccomp(Seccomp::Profile) => print(&seccomp::profile()),
        Command::Seccomp(Seccomp::Manifests { kubelet_root, site }) => {
            print(&yaml::print(&[seccomp::daemon_set(&site, &kubelet_root)])?)
        }
        Command::Seccomp(Seccomp::Install { folder, stay }) => seccomp::install(&folder, stay),
    })
}
