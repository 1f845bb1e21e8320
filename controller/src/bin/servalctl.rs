use std::{
    io::{ErrorKind, Write},
    path::PathBuf,
    process::ExitCode,
};

use anyhow::{Context, Result};
use serval_controller::{
    install::{Install, seccomp},
    render::Render,
    site::Site,
    yaml,
};

/// Installs and operates Serval.
#[derive(clap::Parser)]
#[command(name = "servalctl", version)]
enum Command {
    /// Print the install: namespaces, the CRD, identities with their rights, and the controller.
    Manifests(Install),

    /// Print the objects that the controller would write for a NonClusterHost, private keys included.
    ///
    /// It reads Typha, the hosts and existing keys from the cluster in KUBECONFIG, and writes nothing there.
    Render(Render),

    /// Handle the seccomp profile that lets the gateway use io_uring.
    #[command(subcommand)]
    Seccomp(Seccomp),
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

fn main() -> ExitCode {
    serval_cli::run(|command| match command {
        Command::Manifests(install) => print(&yaml::print(&install.objects())?),
        Command::Render(render) => print(&yaml::print(&render.objects()?)?),
        Command::Seccomp(Seccomp::Profile) => print(&seccomp::profile()),
        Command::Seccomp(Seccomp::Manifests { kubelet_root, site }) => {
            print(&yaml::print(&[seccomp::daemon_set(&site, &kubelet_root)])?)
        }
        Command::Seccomp(Seccomp::Install { folder, stay }) => seccomp::install(&folder, stay),
    })
}

fn print(text: &str) -> Result<()> {
    match std::io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        written => written.context("cannot write to standard output"),
    }
}
