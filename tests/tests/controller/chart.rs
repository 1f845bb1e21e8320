//! The Helm chart, with real Helm.

use std::process::Command;

use serde_json::{Value, json};
use serval_tests::{
    installed::{
        calico,
        world::{World, container, items, repository},
    },
    process::run,
    tools,
};
use tempfile::TempDir;

use crate::printing::servalctl;

fn helm(args: &[&str]) -> Command {
    let mut command = Command::new(tools::program("helm"));
    command.current_dir(repository()).args(args);
    command
}

#[test]
fn the_committed_chart_is_what_servalctl_writes() {
    let dir = TempDir::new().unwrap();
    servalctl(&["chart", dir.path().to_str().unwrap()]).unwrap();
    let compared = Command::new("diff").arg("-r").arg(dir.path()).arg(repository().join("charts/serval")).status();
    assert!(compared.unwrap().success(), "charts/serval has drifted: run scripts/manifests");
}

#[needs::test("helm")]
fn with_any_values_the_chart_renders_what_manifests_prints() {
    let options = [
        ("hostGroups=true", "--host-groups"),
        ("controller=false", "--no-controller"),
        ("impersonateAnyone=true", "--impersonate-anyone"),
        ("typhaNamespace=kube-system", "--typha-namespace=kube-system"),
        ("imagePullSecrets={a,b}", "--image-pull-secrets=a,b"),
        (
            "clusterDomain=k8s.example,image=r/s:1,operatorNamespace=o",
            "--cluster-domain=k8s.example --image=r/s:1 --operator-namespace=o",
        ),
    ];
    // `manifests` refuses the first two together.
    for chosen in (0..1 << options.len()).filter(|chosen| chosen & 3 != 3) {
        let chosen =
            Vec::from_iter(options.iter().enumerate().filter(|(bit, _)| chosen >> bit & 1 == 1).map(|(_, it)| *it));
        let values = chosen.iter().flat_map(|(value, _)| ["--set", value]);
        let rendered = run(helm(&["template", "charts/serval"]).args(values)).unwrap();
        let mut rendered = servalctl::yaml::parse(&rendered.replace("helm.sh/resource-policy: \"keep\"", "")).unwrap();
        for object in &mut rendered {
            object["metadata"].as_object_mut().unwrap().retain(|_, field| !field.is_null());
        }
        let flags =
            Vec::from_iter(["manifests", "--json"].into_iter().chain(chosen.iter().flat_map(|(_, it)| it.split(' '))));
        let printed: Value = serde_json::from_str(&servalctl(&flags).unwrap()).unwrap();
        assert_eq!(rendered.len(), items(&printed["items"]).len(), "{chosen:?}");
        for object in items(&printed["items"]) {
            assert!(rendered.contains(object), "{chosen:?}: the chart lacks {object}");
        }
    }
    run(&mut helm(&["lint", "--strict", "charts/serval"])).unwrap();
    assert_has(&run(&mut helm(&["template", "charts/serval", "--set=hostGroup=true"])).unwrap_err(), "hostGroup");
}

#[track_caller]
fn assert_has(text: &str, wanted: &str) {
    assert!(text.contains(wanted), "{wanted:?} is not in:\n{text}");
}

#[needs::test(install, "helm")]
fn helm_installs_upgrades_and_uninstalls_without_losing_the_ca_or_an_identity() {
    let release = |kubeconfig: &std::path::Path, args: &[&str]| {
        run(helm(args).args(["--namespace=kube-system", "--kubeconfig"]).arg(kubeconfig)).unwrap()
    };
    let install = ["install", "serval", "charts/serval"];
    let world = World::installed_by("calico-system", &[calico::CALICO_3_32], &[], |cluster| {
        assert_has(&release(&cluster.kubeconfig, &install), "kind: NonClusterHost");
    });
    let admin = &world.cluster.kubeconfig;
    world.apply(calico::operator_install(&world.ca));
    let controller = world.controller();
    world.declare(json!({}));
    world.child("deployments", "serval");
    let ctl = |args: &[&str]| run(tools::serval("servalctl").args(args).env("KUBECONFIG", admin));
    ctl(&["enroll", "db-1"]).unwrap();
    let precious = || {
        let kubectl =
            |namespace, kinds| world.cluster.kubectl(&["get", "-n", namespace, kinds, "-o=jsonpath={..uid} {..data}"]);
        [kubectl("serval-system", "secret/serval-ca").unwrap(), kubectl("serval-hosts", "sa,secrets").unwrap()]
    };
    let shared = "/api/v1/namespaces/serval-hosts/secrets/tigera-noncluster-host";
    world.until(shared, "it holds a token", |secret| secret["data"]["token"].is_string());
    let before = precious();
    drop(controller);

    let group = ["group", "create", "web", "--cidr=10.0.0.0/8"];
    assert_has(&ctl(&group).unwrap_err(), "--host-groups");
    release(admin, &["upgrade", "serval", "charts/serval", "--set=hostGroups=true,image=example.com/serval:2"]);
    world.install_crds(vec![]);
    let string = ctl(&group).unwrap();
    let deployment = "/apis/apps/v1/namespaces/serval-system/deployments/serval-controller";
    assert_eq!(container(&world.get(deployment))["image"], "example.com/serval:2");
    assert_eq!(precious(), before);

    release(admin, &["uninstall", "serval"]);
    assert!(
        world.get(deployment).is_null()
            && world.get("/apis/rbac.authorization.k8s.io/v1/clusterroles/serval").is_null()
    );
    assert_eq!(precious(), before);
    release(admin, &[&install[..], &["--set=hostGroups=true"]].concat());
    assert_eq!((precious(), ctl(&group).unwrap()), (before, string));
}
