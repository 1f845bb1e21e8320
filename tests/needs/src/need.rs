//! What a test can need, and whether this machine has it.

use std::{env, fs, os::unix::fs::MetadataExt, path::PathBuf, process::Command};

use io_uring::IoUring;

pub enum Need {
    Variable(&'static str),
    Program(String),
    Root,
    MountNamespace,
    IoUring,
    MemoryCgroup,
}

impl Need {
    /// What one argument of the attribute stands for. A word in quotes is a program.
    pub fn named(word: &str) -> Vec<Self> {
        let programs = |names: &str| names.split(' ').map(|name| Self::Program(name.to_owned())).collect::<Vec<_>>();
        let parts = match word {
            "cluster" => vec![programs("etcd kube-apiserver kubectl")],
            "install" => vec![Self::named("cluster"), programs("kube-controller-manager openssl")],
            "crds" => vec![vec![Self::Variable("SERVAL_TEST_DATA")]],
            "examples" => vec![vec![Self::Variable("CALICO_EXAMPLES")]],
            "root" => vec![vec![Self::Root], programs("ip")],
            "sandbox" => vec![programs("unshare"), vec![Self::MountNamespace]],
            "io_uring" => vec![vec![Self::IoUring]],
            "memory_cgroup" => vec![vec![Self::MemoryCgroup]],
            "calico" => vec![
                vec![Self::Variable("CALICO_BIN")],
                Self::named("crds"),
                Self::named("root"),
                Self::named("install"),
                Self::named("sandbox"),
                programs("conntrack ipset iptables-legacy"),
            ],
            _ if word.starts_with('"') => vec![programs(word.trim_matches('"'))],
            _ => panic!("`{word}` is not a need: see docs/internals/testing.md"),
        };
        parts.into_iter().flatten().collect()
    }

    pub fn variable(&self) -> Option<&'static str> {
        if let Self::Variable(name) = self { Some(name) } else { None }
    }

    /// Why the need is not met, if it is not.
    pub fn lack(&self) -> Option<String> {
        let (is_met, reason) = match self {
            Self::Variable(name) => (env::var_os(name).is_some(), format!("{name} is not set")),
            Self::Program(name) => (is_installed(name), format!("{name} is not installed")),
            Self::Root => (is_root(), "network namespaces need root".to_owned()),
            Self::MountNamespace => (may_unshare(), "this user may not make a mount namespace".to_owned()),
            Self::IoUring => (has_io_uring(), "io_uring is refused or too old on this machine".to_owned()),
            Self::MemoryCgroup => {
                (crate::cgroup::parent().is_some(), "this user may not make a memory cgroup".to_owned())
            }
        };
        (!is_met).then_some(reason)
    }
}

fn is_installed(program: &str) -> bool {
    let path = env::var_os("PATH").unwrap_or_default();
    let assets = env::var_os("KUBEBUILDER_ASSETS").map(PathBuf::from);
    env::split_paths(&path).chain(assets).any(|dir| dir.join(program).is_file())
}

fn is_root() -> bool {
    fs::metadata("/proc/self").is_ok_and(|process| process.uid() == 0)
}

fn may_unshare() -> bool {
    let output = Command::new("unshare").args(["--map-root-user", "--mount", "true"]).output();
    output.is_ok_and(|output| output.status.success())
}

/// This does not ask the gateway's own probe, because a fault in that probe must fail tests instead of hiding them.
fn has_io_uring() -> bool {
    // Deferred task work is the newest feature that the gateway uses.
    let ring: std::io::Result<IoUring> = IoUring::builder().setup_single_issuer().setup_defer_taskrun().build(2);
    ring.is_ok()
}
