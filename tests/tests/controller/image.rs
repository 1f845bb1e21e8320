//! The built image under runc: the controller, the profile's installer, and the gateway with each seccomp profile.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use serde_json::{Value, json};
use serval_tests::{
    installed::{
        sandbox::Sandbox,
        world::{container, items, repository, text},
    },
    process::{Process, eventually, free_port, run},
};
use tempfile::TempDir;

use crate::{pod::Stage, printing::servalctl};

/// What CRI-O and podman mean by RuntimeDefault. It comes with buildah.
const RUNTIME_DEFAULT: &str = "/usr/share/containers/seccomp.json";

/// The image, unpacked in a store of its own.
struct Image {
    root: PathBuf,
    dir: TempDir,
}

impl Image {
    fn build() -> Self {
        let dir = TempDir::new().unwrap();
        let config = dir.path().join("storage.conf");
        let store = dir.path().display();
        fs::write(
            &config,
            format!("[storage]\ndriver = 'vfs'\ngraphroot = '{store}/graph'\nrunroot = '{store}/run'\n"),
        )
        .unwrap();
        let with_store = |program: &Path, args: &[&str]| {
            let mut command = Command::new(program);
            command.args(args).env("CONTAINERS_STORAGE_CONF", &config).env("BUILDER", "buildah").env("PROFILE", "dev");
            run(&mut command).unwrap().trim().to_owned()
        };
        with_store(&repository().join("scripts/image"), &[]);
        let buildah = |args: &[&str]| with_store(Path::new("buildah"), args);
        let name = concat!("localhost/serval:", env!("CARGO_PKG_VERSION"));
        assert_eq!(buildah(&["inspect", "--type=image", "--format={{.OCIv1.Config.User}}", name]), "10001:10001");
        let root = buildah(&["mount", &buildah(&["from", "--pull=false", name])]).into();
        Self { root, dir }
    }

    /// Runs a workload's container as its security context says. `mounts` pairs a source with a destination.
    fn run(
        &self,
        workload: &Value,
        env: &[(String, String)],
        mounts: Vec<(PathBuf, &str)>,
        profile: &Path,
    ) -> Container {
        let (container, name) = (container(workload), format!("serval-test-{}", free_port()));
        let security = &container["securityContext"];
        assert_eq!(security["capabilities"]["drop"], json!(["ALL"]));
        let bind = |(source, to): (PathBuf, &str)| json!({"source": source, "destination": to, "type": "bind", "options": ["bind"]});
        let system = [("proc", "/proc"), ("tmpfs", "/dev")]
            .map(|(kind, to)| json!({"source": kind, "destination": to, "type": kind}));
        let config = json!({
            "ociVersion": "1.0.2",
            "root": {"path": self.root, "readonly": security["readOnlyRootFilesystem"]},
            "process": {
                "args": container["command"],
                "env": env.iter().map(|(name, value)| format!("{name}={value}")).collect::<Vec<_>>(),
                "cwd": "/",
                "user": {"uid": security["runAsUser"], "gid": security["runAsGroup"]},
                "noNewPrivileges": security["allowPrivilegeEscalation"] == false,
                "capabilities": {},
            },
            "mounts": system.into_iter().chain(mounts.into_iter().map(bind)).collect::<Vec<_>>(),
            "linux": {"namespaces": [{"type": "mount"}, {"type": "pid"}, {"type": "ipc"}], "seccomp": for_runc(profile)},
        });
        let bundle = self.dir.path().join(&name);
        fs::create_dir(&bundle).unwrap();
        fs::write(bundle.join("config.json"), config.to_string()).unwrap();
        Container {
            process: Process::spawn(
                text(&container["name"]),
                Command::new("runc").args(["run", &name]).current_dir(bundle),
            )
            .unwrap(),
            name,
        }
    }

    fn run_pod(&self, deployment: &Value, sandbox: &Sandbox, profile: &Path) -> Container {
        self.run(
            deployment,
            &sandbox.env,
            sandbox.mounts.iter().map(|path| (sandbox.outside(path), path.as_str())).collect(),
            profile,
        )
    }
}

/// Drops the rules that a runtime would drop for a container with no capabilities.
fn for_runc(profile: &Path) -> Value {
    let mut profile: Value = serde_json::from_slice(&fs::read(profile).unwrap()).unwrap();
    let rules = items(&profile["syscalls"]).iter().filter(|rule| rule["includes"]["caps"].is_null());
    profile["syscalls"] = rules.cloned().collect();
    profile
}

struct Container {
    name: String,
    process: Process,
}

impl Drop for Container {
    fn drop(&mut self) {
        let _ = run(Command::new("runc").args(["delete", "--force", &self.name]));
    }
}

#[test]
#[ignore = "slow, and needs root, buildah and runc"]
fn the_image_runs_under_each_seccomp_profile() {
    let image = Image::build();
    let stage = Stage::new();
    let (world, runtime_default) = (&stage.world, Path::new(RUNTIME_DEFAULT));

    let controller = world.get("/apis/apps/v1/namespaces/serval-system/deployments/serval-controller");
    let mut sandbox = Sandbox::new(world, &controller, stage.subnet.address(53), &[]);
    sandbox.set("SERVAL_HOST", stage.subnet.address(4));
    let _controller = image.run_pod(&controller, &sandbox, runtime_default);

    world.cluster.apply(&servalctl(&["seccomp", "manifests"]).unwrap()).unwrap();
    let installer = world.cluster.get(&["-n", "calico-system", "daemonset/serval-seccomp"]).unwrap();
    let node = TempDir::new().unwrap();
    let on_node = |path: &str| node.path().join(path.trim_start_matches('/'));
    let folder = on_node(text(&installer["spec"]["template"]["spec"]["volumes"][0]["hostPath"]["path"]));
    fs::create_dir_all(&folder).unwrap();
    let mount = text(&container(&installer)["volumeMounts"][0]["mountPath"]);
    let mut installing = image.run(&installer, &[], vec![(folder, mount)], runtime_default);
    let shipped = on_node("/var/lib/kubelet/seccomp/serval/serval.json");
    eventually("the profile is on the node", || shipped.exists());
    assert!(installing.process.is_running());

    let localhost = json!({"seccompProfile": {"type": "Localhost", "localhostProfile": "serval/serval.json"}});
    for (spec, profile, driver) in [(json!({}), runtime_default, "epoll"), (localhost, &shipped, "uring")] {
        let (deployment, sandbox) = stage.declare(spec);
        let mut gateway = image.run_pod(&deployment, &sandbox, profile);
        assert_eq!(stage.carry_a_host(&deployment), driver);
        run(Command::new("runc").args(["kill", &gateway.name, "TERM"])).unwrap();
        assert!(gateway.process.wait().unwrap().success());
    }
}
