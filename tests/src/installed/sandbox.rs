//! What a kubelet would give a Deployment's container: its volumes, its account's token and its variables.

use std::{
    fs,
    net::Ipv4Addr,
    path::{Path, PathBuf},
    process::Command,
};

use serde_json::Value;
use tempfile::TempDir;

use super::{
    keys::decode,
    world::{World, container, items, text, variables},
};
use crate::{process::free_port, tools};

/// Loopback addresses that no other test has, so that pods and Services can use their real ports.
#[derive(Clone, Copy)]
pub struct Subnet(u16);

impl Subnet {
    pub fn claim() -> Self {
        Self(free_port())
    }

    pub fn address(self, host: u8) -> Ipv4Addr {
        let [high, low] = self.0.to_be_bytes();
        Ipv4Addr::new(127, high, low, host)
    }
}

pub struct Sandbox {
    /// Each file is at the path that the container sees.
    root: TempDir,
    /// The paths that a container runtime would mount.
    pub mounts: Vec<String>,
    pub env: Vec<(String, String)>,
    pub command: Vec<String>,
}

/// Builds a root from the sandbox, this machine's libraries and one program, and enters it.
const ENTER: &str = r#"set -eu
root=$1 program=$2; shift 2
for dir in /dev /lib /lib64 /proc /sys /usr/lib; do
  [ ! -d $dir ] || { mkdir -p "$root$dir"; mount --rbind $dir "$root$dir"; }
done
mkdir -p "$root${1%/*}"; : >"$root$1"; mount --bind "$program" "$root$1"
exec chroot "$root" "$@""#;

impl Sandbox {
    /// `hosts` is the cluster's DNS. The name server is asked first, and refuses, so that the attempt can be seen.
    pub fn new(world: &World, deployment: &Value, name_server: Ipv4Addr, hosts: &[(Ipv4Addr, &str)]) -> Self {
        let (pod, namespace) = (&deployment["spec"]["template"]["spec"], text(&deployment["metadata"]["namespace"]));
        let port = world.cluster.url.rsplit(':').next().unwrap();
        let injected = [("KUBERNETES_SERVICE_HOST", "127.0.0.1"), ("KUBERNETES_SERVICE_PORT", port)];
        let env = injected.into_iter().chain(variables(deployment)).map(|(name, value)| (name.into(), value.into()));
        let command = items(&container(deployment)["command"]).iter().map(|word| text(word).to_owned()).collect();
        let mut sandbox = Self { root: TempDir::new().unwrap(), mounts: vec![], env: env.collect(), command };

        for mount in items(&container(deployment)["volumeMounts"]) {
            let volume = items(&pod["volumes"]).iter().find(|volume| volume["name"] == mount["name"]).unwrap();
            let secret = volume["secret"]["secretName"].as_str();
            let source = match secret {
                Some(name) => world.child("secrets", name),
                None => world.child("configmaps", text(&volume["configMap"]["name"])),
            };
            for (key, value) in source["data"].as_object().unwrap() {
                let content = if secret.is_some() { decode(value) } else { text(value).to_owned() };
                sandbox.write(&format!("{}/{key}", text(&mount["mountPath"])), &content);
            }
        }
        let account = "/var/run/secrets/kubernetes.io/serviceaccount";
        sandbox.write(
            &format!("{account}/token"),
            &world.cluster.token(namespace, text(&pod["serviceAccountName"])).unwrap(),
        );
        sandbox.write(&format!("{account}/ca.crt"), &fs::read_to_string(world.cluster.ca()).unwrap());
        sandbox.write(&format!("{account}/namespace"), namespace);
        sandbox.write("/etc/hosts", &hosts.iter().map(|(ip, name)| format!("{ip} {name}\n")).collect::<String>());
        sandbox.write("/etc/resolv.conf", &format!("nameserver {name_server}\n"));
        sandbox.write("/etc/nsswitch.conf", "hosts: dns files\n");
        sandbox
    }

    /// Where a path of the container is on this machine.
    pub fn outside(&self, path: &str) -> PathBuf {
        self.root.path().join(path.trim_start_matches('/'))
    }

    fn write(&mut self, path: &str, content: &str) {
        let file = self.outside(path);
        fs::create_dir_all(file.parent().unwrap()).unwrap();
        fs::write(file, content).unwrap();
        self.mounts.push(path.to_owned());
    }

    pub fn set(&mut self, name: &str, value: impl ToString) {
        self.env.push((name.to_owned(), value.to_string()));
    }

    /// Runs real Typha in the place of the image's own command.
    pub fn enter_typha(&mut self, version: &str) -> Command {
        let typha = tools::calico(version, "typha");
        let program = Path::new(typha.get_program());
        self.command = vec![format!("/usr/bin/{}", program.file_name().unwrap().display())];
        self.command.extend(typha.get_args().map(|argument| argument.display().to_string()));
        self.enter(program, &[])
    }

    /// Runs the container's command in a mount namespace of its own, with `program` as its first word.
    /// `wrapper` goes before all of it, and must leave the process its id.
    pub fn enter(&self, program: &Path, wrapper: &[&str]) -> Command {
        let unshare = tools::program("unshare");
        let words = [wrapper, &[unshare.to_str().unwrap(), "--map-root-user", "--mount"]].concat();
        let mut command = Command::new(words[0]);
        command
            .args(&words[1..])
            .args(["sh", "-c", ENTER, "sh"])
            .arg(self.root.path())
            .arg(program)
            .args(&self.command);
        command.env_clear().env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin").envs(self.env.iter().cloned());
        command
    }
}
