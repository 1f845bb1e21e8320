//! A cluster with the shipped install, an audit log of the controller's requests, and a stand-in for the kubelet.

use std::{
    collections::BTreeSet,
    fs,
    io::Write,
    net::{Ipv4Addr, SocketAddr},
    path::{Path, PathBuf},
    process::Command,
    thread,
    time::{Duration, Instant},
};

use serde_json::{Value, json};
use tempfile::TempDir;

use super::{
    calico::{self, Crds, object},
    http,
    keys::Pair,
};
use crate::{
    cluster::{self, LocalCluster, write_kubeconfig},
    process::{PATIENCE, Process, eventually, free_port, wait_for},
    tools,
};

pub const RESOURCE: &str = "/apis/operator.tigera.io/v1/nonclusterhosts/tigera-secure";
pub const ENDPOINT: &str = "https://hosts.example.com";
pub const LEGACY: &str = "calico-typha-noncluster-host";
const CONTROLLER_USER: &str = "system:serviceaccount:serval-system:serval-controller";
/// That of the beacon, of the search for discarded objects, and of a write that keeps failing. The one longer period is
/// the hour after which the controller plans again for no reason, as it does at every start.
const LONGEST_PERIOD: Duration = Duration::from_secs(30);
/// Without a request for so long, a burst is over.
const LULL: Duration = Duration::from_secs(4);
/// For a busy machine.
const MARGIN: Duration = Duration::from_secs(5);

pub fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

pub struct World {
    _helpers: Vec<Process>,
    pub cluster: LocalCluster,
    proxy: SocketAddr,
    /// Typha's.
    pub namespace: &'static str,
    /// The operator's CA. It is also in `kube-root-ca.crt`, and so serves as kubespray's.
    pub ca: Pair,
    /// The API group of the policies that the controller should have written.
    pub calico: &'static str,
    audit: TempDir,
    /// How many requests have been checked for denials.
    checked: usize,
}

pub struct Controller {
    pub process: Process,
    pub health: SocketAddr,
}

impl Controller {
    /// Its highest RSS so far.
    pub fn peak_kib(&self) -> u64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.process.id())).unwrap();
        status.split_once("VmHWM:").and_then(|(_, rest)| rest.split_whitespace().next()).unwrap().parse().unwrap()
    }
}

pub fn loopback() -> SocketAddr {
    ([127, 0, 0, 1], free_port()).into()
}

impl World {
    /// Calico 3.32 as the operator installs it, without its API server.
    pub fn operator() -> Self {
        let world = Self::start("calico-system", &[calico::CALICO_3_32], &[]);
        world.apply(calico::operator_install(&world.ca));
        world
    }

    /// No Typha yet. `flags` go to the API server.
    pub fn start(namespace: &'static str, crds: &[Crds], flags: &[&str]) -> Self {
        let file = if namespace == "kube-system" { "install-kube-system.yaml" } else { "install.yaml" };
        let install = |cluster: &LocalCluster| cluster.apply_file(&repository().join("manifests").join(file)).unwrap();
        Self::installed_by(namespace, crds, flags, install)
    }

    pub fn installed_by(
        namespace: &'static str,
        crds: &[Crds],
        flags: &[&str],
        install: impl FnOnce(&LocalCluster),
    ) -> Self {
        let audit = TempDir::new().unwrap();
        let rules = json!([{"level": "Metadata", "users": [CONTROLLER_USER]}]);
        let policy = json!({"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "omitStages": ["RequestReceived"], "rules": rules});
        fs::write(audit.path().join("policy"), policy.to_string()).unwrap();
        let [policy, log] = [("policy-file", "policy"), ("log-path", "log")]
            .map(|(flag, file)| format!("--audit-{flag}={}", audit.path().join(file).display()));
        let cluster = cluster::start(&[&[&*policy, &log], flags].concat());

        let proxy = loopback();
        let mut kubectl = cluster.kubectl_command(&cluster.kubeconfig).unwrap();
        let helpers = vec![
            Process::spawn("kubectl proxy", kubectl.args(["proxy", &format!("--port={}", proxy.port())])).unwrap(),
        ];
        eventually("the proxy answers", || http::get(proxy, "/version").is_some());
        let ca = Pair::ca("tigera-operator-signer");
        let mut world =
            Self { _helpers: helpers, cluster, proxy, namespace, ca, calico: calico::V1, audit, checked: 0 };

        if namespace != "kube-system" {
            world.apply(
                [namespace, "tigera-operator"].map(|name| object("v1", "Namespace", None, name, json!({}))).into(),
            );
        }
        install(&world.cluster);
        world.install_crds(vec![]);
        crds.iter().for_each(|crds| crds.install(&world));

        // Started last, because its garbage collector looks for new kinds only twice a minute.
        let roots = world.cluster.dir().join("roots.crt");
        fs::write(&roots, fs::read_to_string(world.cluster.ca()).unwrap() + &world.ca.cert).unwrap();
        world.start_manager();
        world
    }

    fn start_manager(&mut self) {
        let mut command = Command::new(tools::program("kube-controller-manager"));
        command
            .current_dir(self.cluster.dir())
            .args(["--kubeconfig=admin.kubeconfig", "--leader-elect=false", "--secure-port=0"])
            .args(["--service-account-private-key-file=sa.key", "--root-ca-file=roots.crt"])
            .arg("--controllers=garbagecollector,deployment,replicaset,serviceaccount-token,root-ca-cert-publisher");
        self._helpers.push(Process::spawn("kube-controller-manager", &mut command).unwrap());
    }

    /// Restarts the control plane with a new key, and without the old one.
    pub fn change_signing_key(&mut self) {
        self._helpers.pop();
        let (key, dir) = (rcgen::KeyPair::generate().unwrap(), self.cluster.dir().to_owned());
        self.restart_api_server(|| {
            fs::write(dir.join("sa.key"), key.serialize_pem()).unwrap();
            fs::write(dir.join("sa.pub"), key.public_key_pem()).unwrap();
        });
        self.start_manager();
    }

    /// Also waits until every CRD is served.
    pub fn install_crds(&self, crds: Vec<Value>) {
        let file = self.cluster.dir().join("crds.json");
        // kubectl refuses an empty list.
        let filler = object("v1", "Namespace", None, "default", json!({}));
        fs::write(&file, list([crds, vec![filler]].concat())).unwrap();
        self.cluster.install_crds(&file).unwrap();
    }

    /// A kubeconfig with a fresh token of a service account.
    pub fn kubeconfig(&self, namespace: &str, account: &str) -> PathBuf {
        let path = self.cluster.dir().join(format!("{account}-{}.kubeconfig", free_port()));
        write_kubeconfig(
            &path,
            &self.cluster.url,
            &self.cluster.ca(),
            &self.cluster.token(namespace, account).unwrap(),
        )
        .unwrap();
        path
    }

    /// Runs the controller with the variables and the account of its shipped Deployment.
    pub fn controller(&self) -> Controller {
        self.controller_from(tools::serval("serval-controller"))
    }

    pub fn controller_from(&self, mut command: Command) -> Controller {
        let deployment = self.get("/apis/apps/v1/namespaces/serval-system/deployments/serval-controller");
        let pod = &deployment["spec"]["template"]["spec"];
        let health = loopback();
        command.envs(variables(&deployment)).env("SERVAL_HOST", "127.0.0.1");
        command.env("SERVAL_HEALTH_PORT", health.port().to_string()).env("SERVAL_CLUSTER_DOMAIN", "cluster.local");
        command.env("KUBECONFIG", self.kubeconfig("serval-system", text(&pod["serviceAccountName"])));
        Controller { process: Process::spawn("serval-controller", &mut command).unwrap(), health }
    }

    pub fn try_send(&self, method: &str, path: &str, body: &Value) -> (u16, Value) {
        let content_type = if method == "PATCH" { "application/merge-patch+json" } else { "application/json" };
        let body = if body.is_null() { String::new() } else { body.to_string() };
        let (code, answer) = http::request(self.proxy, method, path, content_type, &body).unwrap();
        (code, serde_json::from_str(&answer).unwrap_or_default())
    }

    #[track_caller]
    pub fn send(&self, method: &str, path: &str, body: Value) {
        let (code, answer) = self.try_send(method, path, &body);
        assert!(code < 300, "{method} {path}: {answer}");
    }

    #[track_caller]
    pub fn delete(&self, path: &str) {
        self.send("DELETE", path, Value::Null);
    }

    /// Null when there is no such object.
    pub fn get(&self, path: &str) -> Value {
        Some(self.try_send("GET", path, &Value::Null)).filter(|(code, _)| *code == 200).unwrap_or_default().1
    }

    /// The path of an object in Typha's namespace, or of a collection when `name` is empty.
    pub fn path(&self, plural: &str, name: &str) -> String {
        let api = match plural {
            "deployments" => "apis/apps/v1".to_owned(),
            "poddisruptionbudgets" => "apis/policy/v1".to_owned(),
            "networkpolicies" => format!("apis/{}", self.calico),
            "tlsroutes" | "gateways" => "apis/gateway.networking.k8s.io/v1".to_owned(),
            _ => "api/v1".to_owned(),
        };
        format!("/{api}/namespaces/{}/{plural}/{name}", self.namespace).trim_end_matches('/').to_owned()
    }

    /// Waits until `holds` is true of the object at `path`, and returns it.
    #[track_caller]
    pub fn until(&self, path: &str, what: &str, holds: impl Fn(&Value) -> bool) -> Value {
        let deadline = Instant::now() + PATIENCE;
        loop {
            let object = self.get(path);
            if holds(&object) {
                return object;
            }
            assert!(Instant::now() < deadline, "gave up waiting until {what}; {path} is {object}");
            thread::sleep(Duration::from_millis(50));
        }
    }

    #[track_caller]
    pub fn child(&self, plural: &str, name: &str) -> Value {
        self.until(&self.path(plural, name), "it exists", Value::is_object)
    }

    #[track_caller]
    pub fn apply(&self, objects: Vec<Value>) {
        self.cluster.apply(&list(objects)).unwrap();
    }

    /// Lets objects be written that Typha discards. The cluster must have Calico's GlobalNetworkPolicy and HostEndpoint.
    pub fn suspend_admission(&self) {
        for (binding, kind, plural, spec) in [
            ("policies", "GlobalNetworkPolicy", "globalnetworkpolicies", json!({"selector": "="})),
            ("endpoints", "HostEndpoint", "hostendpoints", json!({"node": "a", "interfaceName": "="})),
        ] {
            let bindings = "/apis/admissionregistration.k8s.io/v1/validatingadmissionpolicybindings";
            self.delete(&format!("{bindings}/serval-valid-{binding}"));
            let probe = object(self.calico, kind, None, "probe", json!({"spec": spec}));
            let path = format!("/apis/{}/{plural}?dryRun=All", self.calico);
            eventually("the admission policy is out of force", || self.try_send("POST", &path, &probe).0 == 201);
        }
    }

    /// Makes `spec` the NonClusterHost's, with the usual endpoint unless it has one.
    #[track_caller]
    pub fn declare(&self, spec: Value) {
        self.apply(vec![resource(spec)]);
    }

    /// Waits for a condition of the current generation, and returns it.
    #[track_caller]
    pub fn condition(&self, kind: &str, status: &str, in_message: &str) -> Value {
        let find = |resource: &Value| {
            let is_current = |c: &&Value| c["observedGeneration"] == resource["metadata"]["generation"];
            let mut current = items(&resource["status"]["conditions"]).iter().filter(is_current);
            current
                .find(|c| c["type"] == kind && c["status"] == status && text(&c["message"]).contains(in_message))
                .cloned()
        };
        find(&self.until(RESOURCE, &format!("{kind} is {status} with {in_message:?}"), |r| find(r).is_some())).unwrap()
    }

    #[track_caller]
    pub fn degraded(&self, reason: &str, in_message: &str) {
        let has_reason = |r: &Value| {
            items(&r["status"]["conditions"]).iter().any(|c| c["type"] == "Degraded" && c["reason"] == reason)
        };
        self.condition("Degraded", "True", in_message);
        self.until(RESOURCE, &format!("Degraded has the reason {reason}"), has_reason);
    }

    #[track_caller]
    pub fn healthy(&self) {
        self.condition("Degraded", "False", "");
    }

    /// The objects in Typha's namespace that the controller manages, as `plural/name`.
    pub fn inventory(&self) -> BTreeSet<String> {
        let plurals = [
            "configmaps",
            "deployments",
            "networkpolicies",
            "poddisruptionbudgets",
            "secrets",
            "services",
            "tlsroutes",
        ];
        let of = |plural: &str| {
            let path = self.path(plural, "") + "?labelSelector=app.kubernetes.io/managed-by%3Dserval-controller";
            let names = items(&self.get(&path)["items"]).to_vec().into_iter();
            names.map(|item| format!("{plural}/{}", text(&item["metadata"]["name"]))).collect::<Vec<_>>()
        };
        plurals.into_iter().flat_map(of).collect()
    }

    #[track_caller]
    pub fn has_exactly(&self, expected: &[&str]) {
        let (expected, deadline) = (expected.iter().map(|name| name.to_string()).collect(), Instant::now() + PATIENCE);
        while self.inventory() != expected && Instant::now() < deadline {
            thread::sleep(Duration::from_millis(100));
        }
        assert_eq!(self.inventory(), expected);
    }

    /// Reports the pods of a Deployment as running at `ip`, as a kubelet would, until it is rolled out.
    pub fn run_pods(&self, app: &str, ip: Ipv4Addr) {
        let running = json!({"name": app, "image": "", "imageID": "", "ready": true, "restartCount": 0, "state": {"running": {}}});
        let status = json!({"status": {
            "phase": "Running",
            "podIP": ip,
            "conditions": [{"type": "Ready", "status": "True"}],
            "containerStatuses": [running],
        }});
        eventually("the Deployment is rolled out", || {
            for pod in self.pods(app).iter().filter(|pod| pod["status"]["phase"] != "Running") {
                self.try_send("PATCH", &(self.path("pods", text(&pod["metadata"]["name"])) + "/status"), &status);
            }
            let deployment = self.child("deployments", app);
            let counts = ["replicas", "updatedReplicas", "availableReplicas"];
            counts.iter().all(|count| deployment["status"][count] == deployment["spec"]["replicas"])
                && deployment["status"]["observedGeneration"] == deployment["metadata"]["generation"]
        });
    }

    pub fn pods(&self, app: &str) -> Vec<Value> {
        items(&self.get(&format!("{}?labelSelector=k8s-app%3D{app}", self.path("pods", "")))["items"]).to_vec()
    }

    /// Every request that a controller has made, from the API server's audit log.
    pub fn requests(&self) -> Vec<Value> {
        let log = fs::read_to_string(self.audit.path().join("log")).unwrap_or_default();
        log.lines().filter_map(|line| serde_json::from_str(line).ok()).collect()
    }

    /// The requests for which `counts` holds, once they have died down, for longer than any period of the controller.
    pub fn requests_at_rest(&self, counts: impl Fn(&Value) -> bool) -> Vec<Value> {
        self.requests_after_a_lull(LONGEST_PERIOD + MARGIN - LULL, counts)
    }

    /// Waits until the controller has done all that it has been given reason to.
    #[track_caller]
    pub fn settle(&self) {
        assert_eq!(self.requests_after_a_lull(MARGIN, is_write), [] as [Value; 0]);
    }

    fn requests_after_a_lull(&self, watched: Duration, counts: impl Fn(&Value) -> bool) -> Vec<Value> {
        let counted = || self.requests().into_iter().filter(&counts).collect::<Vec<_>>();
        let quiet = wait_for("the controller rests", || {
            let before = counted().len();
            thread::sleep(LULL);
            (counted().len() == before).then_some(before)
        });
        thread::sleep(watched);
        counted().split_off(quiet)
    }

    fn check_nothing_was_denied(&self) {
        let is_denied = |request: &Value| request["annotations"]["authorization.k8s.io/decision"] == "forbid";
        let denied: Vec<_> =
            self.requests().into_iter().skip(self.checked).filter(is_denied).map(|r| r["requestURI"].clone()).collect();
        assert_eq!(denied, [] as [Value; 0], "the shipped RBAC falls short");
    }

    pub fn restart_api_server(&mut self, while_down: impl FnOnce()) {
        self.check_nothing_was_denied();
        self.cluster.stop_api_server();
        while_down();
        self.cluster.start_api_server().unwrap();
        // Until it has loaded its roles, an API server denies everything.
        self.checked = self.requests().len();
    }

    pub fn event(&self, reason: &str, in_note: &str) {
        let is_it = |event: &Value| event["reason"] == reason && text(&event["note"]).contains(in_note);
        let events = "/apis/events.k8s.io/v1/namespaces/default/events";
        self.until(events, &format!("there is an event {reason}"), |all| items(&all["items"]).iter().any(is_it));
    }
}

impl Crds {
    pub fn install(&self, world: &World) {
        if std::env::var_os("SERVAL_TEST_DATA").is_some() {
            return world.cluster.install_crds(&tools::data(self.file)).unwrap();
        }
        // The test runner captures `eprintln!`, and would hide this line when the test passes.
        let notice = format!("SERVAL_TEST_DATA is not set, so minimal CRDs stand in for {}\n", self.file);
        std::io::stderr().write_all(notice.as_bytes()).unwrap();
        world.install_crds(self.stand_ins());
    }
}

impl Drop for World {
    /// Whatever a test made the controller do, RBAC must have allowed all of it.
    fn drop(&mut self) {
        if thread::panicking() {
            return eprintln!("--- status ---\n{:#}", self.get(RESOURCE)["status"]);
        }
        self.check_nothing_was_denied();
    }
}

/// Anything but a read or the renewal of the Lease.
pub fn is_write(request: &Value) -> bool {
    !["get", "list", "watch"].contains(&text(&request["verb"])) && !is_routine(request)
}

/// The Lease and the beacon are kept up even at rest.
pub fn is_routine(request: &Value) -> bool {
    request["objectRef"]["resource"] == "leases" || request["objectRef"]["name"] == "serval-beacon"
}

pub fn resource(mut spec: Value) -> Value {
    spec.as_object_mut().unwrap().entry("endpoint").or_insert(json!(ENDPOINT));
    object("operator.tigera.io/v1", "NonClusterHost", None, "tigera-secure", json!({"spec": spec}))
}

pub fn list(objects: Vec<Value>) -> String {
    json!({"apiVersion": "v1", "kind": "List", "items": objects}).to_string()
}

pub fn container(deployment: &Value) -> &Value {
    &deployment["spec"]["template"]["spec"]["containers"][0]
}

pub fn variables(deployment: &Value) -> std::collections::BTreeMap<&str, &str> {
    items(&container(deployment)["env"]).iter().map(|entry| (text(&entry["name"]), text(&entry["value"]))).collect()
}

pub fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}
