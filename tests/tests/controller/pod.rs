//! The rendered gateway really runs, and the rendered policy allows whatever it does on the network.

use std::{
    collections::BTreeSet,
    fs,
    io::{BufRead, BufReader, Write},
    net::{Ipv4Addr, SocketAddr, TcpListener},
    path::Path,
    thread,
};

use serde_json::{Value, json};
use serval_loadtest::{pki::Pki, typha::SyntheticTypha, workload::Workload};
use serval_tests::{
    installed::{
        calico::{self, config_map},
        http,
        keys::Pair,
        pod::{TYPHA_HOST, gateway_binary, host_kubeconfig, synced_agent},
        sandbox::{Sandbox, Subnet},
        world::{RESOURCE, World, container, items, text},
    },
    process::{Process, eventually, run},
    tools,
};

const KEYS: usize = 100;

/// A cluster with a Typha and a log receiver that answer, and a NonClusterHost whose endpoint is the pod's address.
pub struct Stage {
    pub world: World,
    pub subnet: Subnet,
    typha: SyntheticTypha,
    receiver: SocketAddr,
}

impl Stage {
    pub fn new() -> Self {
        let world = World::start("calico-system", &[calico::CALICO_3_32], &[]);
        let pki = Pki::new(world.cluster.dir()).unwrap();
        let typha = SyntheticTypha::start(&pki, Workload::new(KEYS, 1).initial()).unwrap();
        let read = |path: &Path| fs::read_to_string(path).unwrap();
        let client = pki.issue("typha-client", &[]).unwrap();
        world.apply(calico::operator_typha(&world.ca, ("TYPHA_CLIENTCN", "typha-client")));
        world.apply(vec![
            config_map("calico-system", "tigera-ca-bundle", json!({"tigera-ca-bundle.crt": read(&pki.ca_path())})),
            Pair { cert: read(&client.cert), key: read(&client.key) }.secret("calico-system", "node-certs"),
            calico::service("calico-system", "calico-typha", typha.address.port()),
            calico::object("v1", "Node", None, "a-node", json!({})),
        ]);
        let subnet = Subnet::claim();
        Self { world, subnet, typha, receiver: log_receiver(subnet.address(3)) }
    }

    fn endpoint(&self) -> String {
        format!("https://{}:8449", self.subnet.address(1))
    }

    /// Declares the resource, and returns the Deployment that results with its container's surroundings.
    pub fn declare(&self, mut spec: Value) -> (Value, Sandbox) {
        spec["endpoint"] = json!(self.endpoint());
        spec["logReceiver"] = json!({"url": format!("http://{}", self.receiver)});
        self.world.declare(spec);
        self.world.healthy();
        let deployment = self.world.child("deployments", "serval");
        let mut sandbox =
            Sandbox::new(&self.world, &deployment, self.subnet.address(53), &[(Ipv4Addr::LOCALHOST, TYPHA_HOST)]);
        // The one addition: in place of a network namespace, the pod has an address.
        sandbox.set("SERVAL_HOST", self.subnet.address(1));
        (deployment, sandbox)
    }

    /// Probes the running pod, takes a host through every route, and returns the driver that status reports.
    pub fn carry_a_host(&self, deployment: &Value) -> String {
        let (world, ip) = (&self.world, self.subnet.address(1));
        for probe in ["livenessProbe", "readinessProbe"].map(|probe| &container(deployment)[probe]["httpGet"]) {
            let address = (ip, probe["port"].as_u64().unwrap() as u16).into();
            eventually("a probe passes", || {
                http::get(address, text(&probe["path"])).is_some_and(|(code, _)| code == 200)
            });
        }
        let kubeconfig = host_kubeconfig(world, &self.endpoint());
        let (_agent, _) = synced_agent(world, &kubeconfig);
        let metric = |name, labels| http::metric((ip, 8080).into(), name, labels);
        eventually("the replica has every key, and follows the host's scope", || {
            metric("serval_store_keys", "felix") == KEYS as f64 && metric("serval_scope_hosts", "") == 1.0
        });

        let kubectl = |args: &[&str]| run(world.cluster.kubectl_command(&kubeconfig).unwrap().args(args));
        assert_eq!(kubectl(&["get", "node", "a-node", "-o", "name"]).unwrap(), "node/a-node\n");
        let refusal = kubectl(&["get", "secrets", "-n", "calico-system"]).unwrap_err();
        assert!(refusal.contains("system:serviceaccount:serval-hosts:tigera-noncluster-host"), "{refusal}");
        let batch = world.cluster.dir().join("batch");
        fs::write(&batch, "{}\n").unwrap();
        kubectl(&["create", "--raw", "/ingestion/api/v1/flows/logs/bulk", "-f", batch.to_str().unwrap()]).unwrap();

        world.run_pods("serval", ip);
        world.condition("Available", "True", "");
        let driver = ["uring", "epoll"].into_iter().find(|driver| {
            http::metric((ip, 8080).into(), "serval_io_driver_info", &format!("driver=\"{driver}\"")) == 1.0
        });
        let is_reported = |resource: &Value| matches!(items(&resource["status"]["ioDrivers"]), [only] if only["driver"].as_str() == driver && only["replicas"] == 1);
        world.until(RESOURCE, "status names the driver", is_reported);
        driver.unwrap().to_owned()
    }

    /// Whether the policy has a rule for this traffic, with Services resolved to where they are in this test.
    fn allows(&self, policy: &Value, Traffic { direction, protocol, address }: &Traffic) -> bool {
        let api_server: SocketAddr = self.world.cluster.url.trim_start_matches("https://").parse().unwrap();
        let matches = |field: &str, value: &Value| match field {
            "ports" => items(value).contains(&json!(address.port())),
            "nets" => items(value).contains(&json!(format!("{}/32", address.ip()))),
            "selector" => value == "k8s-app == 'serval'" && address.ip() == self.subnet.address(1),
            // No pod of this test is in another namespace.
            "namespaceSelector" => false,
            "services" => match (text(&value["namespace"]), text(&value["name"])) {
                ("default", "kubernetes") => *address == api_server,
                ("calico-system", "calico-typha") => *address == self.typha.address,
                _ => false,
            },
            other => panic!("this test does not know the match {other}"),
        };
        items(&policy["spec"][direction]).iter().any(|rule| {
            let mut destination = rule["destination"].as_object().unwrap().iter();
            rule["action"] == "Allow"
                && rule["protocol"] == *protocol
                && rule["source"].is_null()
                && destination.all(|(field, value)| matches(field, value))
        })
    }
}

/// Accepts every batch.
fn log_receiver(ip: Ipv4Addr) -> SocketAddr {
    let listener = TcpListener::bind((ip, 0)).unwrap();
    let address = listener.local_addr().unwrap();
    thread::spawn(move || {
        for mut socket in listener.incoming().flatten() {
            let mut lines = BufReader::new(socket.try_clone().unwrap()).lines().map_while(Result::ok);
            if lines.any(|line| line == "{}") {
                let _ = socket.write_all(b"HTTP/1.1 201 Created\r\nContent-Length: 0\r\nConnection: close\r\n\r\n");
            }
            lines.for_each(drop);
        }
    });
    address
}

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Traffic {
    direction: &'static str,
    protocol: &'static str,
    /// Where it goes.
    address: SocketAddr,
}

/// Every address that the traced process bound, connected to or sent to. Whatever it accepts comes to one that it bound.
fn traffic(trace: &str) -> BTreeSet<Traffic> {
    let parse = |line: &str| {
        let between = |from: &str, to: char| Some(line.split_once(from)?.1.split_once(to)?.0);
        let address = format!("{}:{}", between("inet_addr(\"", '"')?, between("htons(", ')')?).parse().ok()?;
        let protocol = ["TCP", "UDP"].into_iter().find(|protocol| line.contains(&format!("<{protocol}:")))?;
        Some(Traffic { direction: if line.contains("bind(") { "ingress" } else { "egress" }, protocol, address })
    };
    let lines = trace.lines().filter(|line| line.contains("sa_family=AF_INET"));
    lines.map(|line| parse(line).unwrap_or_else(|| panic!("cannot read {line}"))).collect()
}

#[needs::test(install, sandbox, "strace")]
fn the_rendered_gateway_carries_a_host_within_its_policy() {
    let strace = tools::program("strace");
    let stage = Stage::new();
    let _controller = stage.world.controller();
    let (deployment, sandbox) = stage.declare(json!({}));
    let trace = stage.world.cluster.dir().join("trace");
    let calls = "trace=bind,connect,sendto,sendmsg,sendmmsg";
    let tracer = [strace.to_str().unwrap(), "-Dfyy", "-s0", "-e", calls, "-o", trace.to_str().unwrap()];
    let mut command = sandbox.enter(&gateway_binary(), &tracer);
    let _gateway = Process::spawn("serval-gateway", &mut command).unwrap();
    stage.carry_a_host(&deployment);

    let policy = stage.world.child("networkpolicies", "default.serval");
    assert_eq!(policy["spec"]["selector"], "k8s-app == 'serval'");
    assert_eq!(deployment["spec"]["template"]["metadata"]["labels"]["k8s-app"], "serval");
    let seen = traffic(&fs::read_to_string(trace).unwrap());
    for traffic in &seen {
        assert!(stage.allows(&policy, traffic), "the policy would drop {traffic:?}");
    }
    // Both listeners, DNS, the API server, Typha and the receiver.
    assert!(seen.len() >= 6, "the trace is incomplete: {seen:?}");
    for direction in ["egress", "ingress"] {
        let peer = Traffic { direction, protocol: "TCP", address: (stage.subnet.address(1), 8080).into() };
        assert!(stage.allows(&policy, &peer), "replicas cannot ask each other for their load");
    }
    let elsewhere = Traffic { direction: "egress", protocol: "TCP", address: (stage.subnet.address(9), 443).into() };
    assert!(!stage.allows(&policy, &elsewhere));
}
