//! Real Typha and Felix on what the controller renders, with the shipped host identity, in both modes.

use std::{env, fs, path::Path, process::Command};

use serde_json::json;
use serval_tests::{
    installed::{
        calico::{self, Crds, V1, object},
        http,
        keys::Pair,
        pod,
        sandbox::{Sandbox, Subnet},
        world::{LEGACY, World, text},
    },
    network::set_felix_environment,
    process::{Process, eventually, run},
    tools,
};

#[needs::test(calico)]
fn calico_3_30() {
    in_own_network(|| enforce("3.30", calico::CALICO_3_30));
}

#[needs::test(calico)]
fn calico_3_32() {
    in_own_network(|| enforce("3.32", calico::CALICO_3_32));
}

#[needs::test(calico)]
fn calico_3_33() {
    in_own_network(|| enforce("3.33", calico::CALICO_3_33));
}

/// Felix rewrites the firewall, so the whole test starts again in namespaces of its own.
fn in_own_network(test: impl FnOnce()) {
    const MARK: &str = "SERVAL_TEST_OWN_NETWORK";
    if env::var_os(MARK).is_some() {
        return test();
    }
    let prepare = "ip link set lo up && ip link add eth0 up type veth peer name far0 && ip link set far0 up \
                   && ip address add 192.0.2.1/24 dev eth0 && mount -t tmpfs tmpfs /run && mkdir /run/calico && exec \"$@\"";
    let mut command = Command::new("unshare");
    command.args(["--net", "--mount", "sh", "-c", prepare, "sh"]).arg(env::current_exe().unwrap()).env(MARK, "1");
    let output = command.args(["--exact", std::thread::current().name().unwrap()]).output().unwrap();
    let printed = String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
    assert!(printed.contains("1 passed"), "{printed}");
}

fn enforce(version: &str, crds: Crds) {
    let world = World::start("calico-system", &[crds], &[]);
    let subnet = Subnet::claim();
    let (gateway_ip, typha_ip) = (subnet.address(1), subnet.address(2));
    world.apply(calico::operator_install(&world.ca));
    world
        .cluster
        .kubectl(&[
            "create",
            "clusterrolebinding",
            "typha",
            "--clusterrole=cluster-admin",
            "--serviceaccount=calico-system:calico-typha",
        ])
        .unwrap();
    world.apply(vec![calico::host_endpoint(V1, "host", true)]);
    let _controller = world.controller();

    let hosts = [(typha_ip, pod::TYPHA_HOST), ([127, 0, 0, 1].into(), "localhost")];
    let typha = |name: &str| {
        let mut sandbox = Sandbox::new(&world, &world.child("deployments", name), subnet.address(53), &hosts);
        let mut command = sandbox.enter_typha(version);
        (Process::spawn(name, &mut command).unwrap(), sandbox)
    };
    let felix = |kubeconfig: &Path, typha: &str, tls: &[(&str, &Path)]| {
        let mut command = tools::calico(version, "felix");
        set_felix_environment(&mut command, "NFT");
        command.env("KUBECONFIG", kubeconfig).envs(tls.to_vec()).env("FELIX_TYPHAADDR", typha);
        command.envs([("FELIX_DATASTORETYPE", "kubernetes"), ("FELIX_FELIXHOSTNAME", "host")]);
        Process::spawn("calico-felix", &mut command).unwrap()
    };
    let opens = |port: u16| {
        let rule = json!({"action": "Allow", "protocol": "TCP", "destination": {"ports": [port]}});
        let spec = json!({"selector": "all()", "types": ["Ingress"], "ingress": [rule]});
        world.apply(vec![object(V1, "GlobalNetworkPolicy", None, "default.open", json!({"spec": spec}))]);
        let has_rule = || run(&mut Command::new("iptables-nft-save")).unwrap().contains(&format!("--dports {port}"));
        eventually("Felix enforces the policy", has_rule);
    };

    {
        let _typha = typha("calico-typha");
        let endpoint = format!("https://{gateway_ip}:8449");
        world.declare(json!({"endpoint": endpoint}));
        let mut sandbox = Sandbox::new(&world, &world.child("deployments", "serval"), subnet.address(53), &hosts);
        sandbox.set("SERVAL_HOST", gateway_ip);
        let _gateway = Process::spawn("serval-gateway", &mut sandbox.enter(&pod::gateway_binary(), &[])).unwrap();
        let kubeconfig = pod::host_kubeconfig(&world, &endpoint);
        let (_agent, [address, _]) = pod::synced_agent(&world, &kubeconfig);
        let _felix = felix(&kubeconfig, &address.to_string(), &[]);
        opens(12345);
    }

    world.declare(json!({"typhaEndpoint": format!("{typha_ip}:5473")}));
    let _typha = typha(LEGACY);
    let ready = (typha_ip, 9098).into();
    eventually("its probe passes on the pod's address", || {
        http::get(ready, "/readiness").is_some_and(|(code, _)| code < 300)
    });
    let ca = Pair::of(&world.get("/api/v1/namespaces/serval-system/secrets/serval-ca"));
    let client = ca.issue("typha-client-noncluster-host", &[], 1);
    let bundle = text(&world.child("configmaps", "serval-ca-bundle")["data"]["typha-ca.crt"]).to_owned();
    let files =
        [("FELIX_TYPHACAFILE", &bundle), ("FELIX_TYPHACERTFILE", &client.cert), ("FELIX_TYPHAKEYFILE", &client.key)];
    let files = files.map(|(variable, content)| {
        let path = world.cluster.dir().join(variable);
        fs::write(&path, content).unwrap();
        (variable, path)
    });
    let mut tls: Vec<_> = files.iter().map(|(variable, path)| (*variable, path.as_path())).collect();
    tls.push(("FELIX_TYPHACN", Path::new("typha-server-noncluster-host")));
    let _felix = felix(&world.kubeconfig("serval-hosts", "tigera-noncluster-host"), &format!("{typha_ip}:5473"), &tls);
    opens(23456);
}
