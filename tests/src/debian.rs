//! A bare Debian with systemd, under runc, in the network of the thread that boots it.

use std::{
    fs::{self, File},
    path::PathBuf,
    process::Command,
};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{
    installed::world::repository,
    network::sh,
    process::{Process, eventually, free_port, run},
};

/// Builds the packages, and returns the path of the one with this extension.
pub fn package(extension: &str) -> String {
    let built = sh(&format!("cd {}; scripts/packages", repository().display()));
    built.lines().find(|path| path.ends_with(extension)).unwrap().to_owned()
}

/// A root file system. It is made once, and kept in the target folder.
fn root_archive(release: &str, packages: &str) -> PathBuf {
    let kept = repository().join("target/tmp");
    fs::create_dir_all(&kept).unwrap();
    let archive = kept.join(format!("debian-{release}-{packages}.tar"));
    let turn = File::create(archive.with_extension("lock")).unwrap();
    turn.lock().unwrap();
    if !archive.exists() {
        let unfinished = archive.with_extension("unfinished.tar");
        sh(&format!("mmdebstrap --quiet --variant=essential --include={packages} {release} {}", unfinished.display()));
        fs::rename(unfinished, &archive).unwrap();
    }
    archive
}

pub struct Debian {
    /// The container's.
    pub name: String,
    runc: Option<Process>,
    dir: TempDir,
}

impl Debian {
    /// Only with `owns_network` may it change its network, so that must then be a namespace of the test's.
    pub fn install(owns_network: bool) -> Self {
        Self::with_packages(if owns_network { "systemd,iptables,ipset,iproute2" } else { "systemd" }, owns_network)
    }

    pub fn with_packages(packages: &str, owns_network: bool) -> Self {
        Self::release("bookworm", packages, owns_network)
    }

    /// `release` is a code name, such as `trixie`.
    pub fn release(release: &str, packages: &str, owns_network: bool) -> Self {
        let dir = TempDir::new().unwrap();
        let archive = root_archive(release, packages);
        sh(&format!("cd {}; mkdir root; tar -C root --numeric-owner -xf {}", dir.path().display(), archive.display()));
        let usual = "CHOWN DAC_OVERRIDE FOWNER KILL MKNOD SETGID SETPCAP SETUID SYS_ADMIN SYS_CHROOT SYS_PTRACE";
        let network = ["NET_ADMIN", "NET_RAW"].into_iter().filter(|_| owns_network);
        let capabilities: Vec<_> = usual.split(' ').chain(network).map(|name| format!("CAP_{name}")).collect();
        let sysctls = fs::read_dir("/proc/sys").unwrap().map(|entry| entry.unwrap().path());
        let read_only: Vec<_> = sysctls.filter(|path| !(owns_network && path.ends_with("net"))).collect();
        let mounts = [
            ("proc", "/proc", "rw"),
            ("sysfs", "/sys", "ro"),
            ("cgroup", "/sys/fs/cgroup", "rw"),
            ("tmpfs", "/dev", "mode=755"),
            ("tmpfs", "/run", "mode=755"),
        ];
        let config = json!({
            "ociVersion": "1.0.2",
            "root": {"path": "root"},
            "process": {
                "args": ["/lib/systemd/systemd", "--unit=multi-user.target"],
                "env": ["container=runc", "PATH=/usr/sbin:/usr/bin"],
                "cwd": "/",
                "capabilities": {"bounding": capabilities, "effective": capabilities, "permitted": capabilities},
            },
            "mounts": mounts.map(|(kind, to, option)| json!({"source": kind, "type": kind, "destination": to, "options": [option]})),
            "linux": {
                "namespaces": (["mount", "pid", "ipc", "uts", "cgroup"].map(|kind| json!({"type": kind}))),
                "readonlyPaths": read_only,
            },
        });
        fs::write(dir.path().join("config.json"), config.to_string()).unwrap();
        Self { name: format!("serval-test-{}", free_port()), runc: None, dir }
    }

    /// Fills apt's cache with what installing these packages takes, as this machine's apt would get it.
    pub fn download(&self, packages: &str) {
        let root = self.path("").display().to_string();
        let apt = format!(
            "apt-get -qq -o Dir={root} -o Dir::State::status={root}var/lib/dpkg/status -o APT::Sandbox::User=root"
        );
        sh(&format!("{apt} update; {apt} install --download-only --no-install-recommends {packages}"));
    }

    pub fn boot(&mut self) {
        let mut runc = Command::new("runc");
        self.runc = Some(Process::spawn("systemd", runc.args(["run", &self.name]).current_dir(&self.dir)).unwrap());
        eventually("systemd is up", || self.try_sh("systemctl is-active multi-user.target").is_ok());
    }

    pub fn cut_power(&mut self) {
        let _ = run(Command::new("runc").args(["delete", "--force", &self.name]));
        self.runc = None;
    }

    /// Where one of its files is on this machine.
    pub fn path(&self, path: &str) -> PathBuf {
        self.dir.path().join("root").join(path)
    }

    /// As [`Self::path`], also for a file that lasts only while it runs.
    pub fn running_path(&self, path: &str) -> PathBuf {
        let state: Value = serde_json::from_str(&sh(&format!("runc state {}", self.name))).unwrap();
        format!("/proc/{}/root/{path}", state["pid"]).into()
    }

    /// It runs in the network of the calling thread.
    pub fn try_sh(&self, script: &str) -> Result<String, String> {
        run(Command::new("runc").args(["exec", &self.name, "sh", "-ec", script]))
    }

    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        self.try_sh(script).unwrap_or_else(|error| panic!("{script}: {error}"))
    }
}

impl Drop for Debian {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{}", self.try_sh("journalctl -n 40").unwrap_or_default());
        }
        self.cut_power();
    }
}
