//! `servalctl manifests`, `render` and `seccomp`.

use std::fs;

use serde_json::{Value, json};
use serval_tests::{
    installed::{
        calico::{self, V1},
        keys::Pair,
        world::{World, container, list, repository, resource},
    },
    process::run,
    tools,
};
use tempfile::{NamedTempFile, TempDir};

pub fn servalctl(args: &[&str]) -> Result<String, String> {
    run(tools::serval("servalctl").args(args))
}

fn file(content: &str) -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    fs::write(&file, content).unwrap();
    file
}

pub fn render_offline(objects: Vec<Value>, flags: &[&str]) -> Result<String, String> {
    servalctl(&[&["render", "--offline", file(&list(objects)).path().to_str().unwrap()], flags].concat())
}

#[test]
fn the_committed_manifests_are_what_servalctl_prints() {
    for (path, args) in [
        ("install.yaml", &["manifests"][..]),
        ("install-kube-system.yaml", &["manifests", "--typha-namespace", "kube-system"]),
        ("seccomp/serval.json", &["seccomp", "profile"]),
    ] {
        let committed = fs::read_to_string(repository().join("manifests").join(path)).unwrap();
        assert!(committed == servalctl(args).unwrap(), "manifests/{path} has drifted: run scripts/manifests");
    }
}

#[test]
fn the_profile_is_installed_into_a_folder() {
    let dir = TempDir::new().unwrap();
    let folder = dir.path().join("seccomp/serval");
    servalctl(&["seccomp", "install", folder.to_str().unwrap()]).unwrap();
    assert_eq!(fs::read_to_string(folder.join("serval.json")).unwrap(), servalctl(&["seccomp", "profile"]).unwrap());
    let error = servalctl(&["seccomp", "install", folder.join("serval.json").to_str().unwrap()]).unwrap_err();
    assert!(error.contains("cannot write"), "{error}");
}

#[test]
fn render_names_what_is_wrong_with_its_input() {
    let one = list(vec![resource(json!({}))]);
    for (content, cause) in [
        ("", "expected one NonClusterHost in the files, found 0"),
        ("a: [", "cannot read"),
        (&format!("{one}\n---\n{one}"), "found 2"),
        (&one, "calico-typha does not exist"),
    ] {
        let error = servalctl(&["render", "--offline", file(content).path().to_str().unwrap()]).unwrap_err();
        assert!(error.contains(cause) && error.lines().count() == 1, "{error}");
    }
    let error = servalctl(&["render", file(&one).path().to_str().unwrap()]).unwrap_err();
    assert!(error.contains("--offline") && error.contains("KUBECONFIG"), "{error}");
    assert!(
        servalctl(&["manifests", "--typha-namespace", "Not A Name"]).unwrap_err().contains("SERVAL_TYPHA_NAMESPACE")
    );
}

#[needs::test("openssl")]
fn an_offline_render_counts_hosts_and_is_stable_given_its_last_output() {
    let mut objects = calico::operator_install(&Pair::ca("tigera-operator-signer"));
    objects.push(resource(json!({})));
    let first = render_offline(objects.clone(), &[]).unwrap();
    let last = file(&first);
    let last = last.path().to_str().unwrap();
    assert_eq!(render_offline(objects.clone(), &[last]).unwrap(), first);
    assert!(first.contains("apiVersion: projectcalico.org/v3"));

    assert!(render_offline(objects.clone(), &["--no-secrets"]).unwrap_err().contains("must be made or renewed"));
    objects.extend((0..10_000).map(|host| calico::host_endpoint(V1, &format!("host-{host}"), true)));
    let public = render_offline(objects, &["--no-secrets", last]).unwrap();
    assert!(public.contains("replicas: 4") && !public.contains("kind: Secret"), "{public}");
}

#[needs::test(install)]
fn rendered_objects_apply_and_equal_the_controllers() {
    let world = World::operator();
    let image = "registry.example.com/serval:1";
    world.cluster.apply(&servalctl(&["manifests", "--image", image]).unwrap()).unwrap();
    world.cluster.apply(&servalctl(&["seccomp", "manifests", "--image", image]).unwrap()).unwrap();
    let controller = world.get("/apis/apps/v1/namespaces/serval-system/deployments/serval-controller");
    assert_eq!(container(&controller)["image"], image);

    let input = file(&resource(json!({})).to_string());
    let render = || {
        let mut command = tools::serval("servalctl");
        run(command.args(["render", "--image", image]).arg(input.path()).env("KUBECONFIG", &world.cluster.kubeconfig))
            .unwrap()
    };
    let rendered = render();
    world.cluster.apply(&rendered).unwrap();
    assert_eq!(render(), rendered, "the keys in the cluster are kept");
    let deployment = world.child("deployments", "serval");
    assert_eq!(container(&deployment)["image"], image);

    // Handed over, the same objects stay, and the pods do not roll.
    let _controller = world.controller();
    world.declare(json!({}));
    world.degraded("ResourceOwnedElsewhere", "Deployment calico-system/serval is managed by something else");
    let kinds = "deployments,services,pdb,secrets,configmaps,networkpolicies.crd.projectcalico.org";
    let [from, to] = ["servalctl", "serval-controller"].map(|name| format!("app.kubernetes.io/managed-by={name}"));
    world.cluster.kubectl(&["label", "--overwrite", "-A", kinds, "-l", &from, &to]).unwrap();
    let path = world.path("deployments", "serval");
    let adopted = world.until(&path, "it is adopted", |now| now["metadata"]["ownerReferences"].is_array());
    world.healthy();
    assert_eq!(adopted["spec"], deployment["spec"]);
}
