//! Measures the index alone, with 250,000 pods, 10,000 policies and 10,000 hosts.
//!
//! `cargo run --release -p serval-scope --example scale -- SHAPE`, where the shape is one of:
//!
//! - `roles`: each 160 hosts have a policy that selects 160 other hosts and 500 pods.
//! - `each`: each host has a policy of its own, which selects a host and 25 pods.
//! - `all`: one policy applies to all hosts, and selects everything.
//! - `both`: `each` and `all` together.
//!
//! One more small policy applies to all hosts, and policies for pods make up the rest. Two more shapes are small clusters
//! with odd loads:
//!
//! - `tenant`: the user of one namespace writes huge policies, pods and ServiceAccounts.
//! - `selectors`: 20,000 and then 100,000 selectors are in use, and all of them select 60 pods.
//!
//! Times are the CPU time of the
//! thread, so that other processes distort them less. It runs on Linux only.

use std::{fs, process::ExitCode, sync::Arc};

use serde_json::{Value, json};
use serval_scope::{FelixNeeds, HostId, Index, SharedChanges};

const PODS: usize = 250_000;
const POLICIES: usize = 10_000;
const HOSTS: usize = 10_000;
const APPS: usize = 10_000;
const NAMESPACES: usize = 500;
const HOSTS_PER_ROLE: usize = 160;
const CHANGES: usize = 20_000;
const TENANT_PODS: usize = 60;

type Entry = (Arc<[u8]>, Arc<[u8]>);

fn entry(key: &str, value: &str) -> Entry {
    (key.as_bytes().into(), value.as_bytes().into())
}

fn pod(n: usize) -> Entry {
    let app = n % APPS;
    let namespace = app % NAMESPACES;
    let key = format!("/calico/v1/host/node-{}/workload/k8s/ns-{namespace}%2fpod-{n}/endpoint/eth0", n % 2500);
    let value = format!(
        r#"{{"state":"active","name":"cali{n:011x}","active_instance_id":"","mac":null,
"profile_ids":["kns.ns-{namespace}","ksa.ns-{namespace}.app-{app}"],"ipv4_nets":["10.{}.{}.{}/32"],"ipv6_nets":null,
"labels":{{"app":"app-{app}","pod-template-hash":"{app:010x}","statefulset.kubernetes.io/pod-name":"pod-{n}",
"projectcalico.org/namespace":"ns-{namespace}","projectcalico.org/orchestrator":"k8s",
"projectcalico.org/serviceaccount":"app-{app}"}},"ports":[{{"name":"http","protocol":"tcp","port":8080}}]}}"#,
        n >> 16,
        (n >> 8) % 256,
        n % 256,
    );
    entry(&key, &value)
}

fn host(n: usize, version: usize) -> Entry {
    let role = format!("role-{}", n / HOSTS_PER_ROLE);
    let labels = json!({"name": format!("host-{n}"), "role": role, "version": version.to_string()});
    let value = json!({"name": "eth0", "labels": labels, "profile_ids": ["projectcalico-default-allow"]});
    entry(&format!("/calico/v1/host/host-{n}/endpoint/host-{n}"), &value.to_string())
}

fn profile(name: &str, labels: Value) -> Entry {
    let key = format!("/calico/resources/v3/projectcalico.org/profiles/{name}");
    entry(&key, &json!({"kind": "Profile", "spec": {"labelsToApply": labels}}).to_string())
}

fn policy(name: &str, selector: &str, sources: &[String]) -> Entry {
    let rule = |source| json!({"action": "allow", "protocol": "tcp", "dst_ports": [443], "src_selector": source});
    let value = json!({"selector": selector, "inbound_rules": sources.iter().map(rule).collect::<Vec<_>>()});
    entry(&format!("/calico/v1/policy/GlobalNetworkPolicy//{name}"), &value.to_string())
}

fn fleet_policy(source: &str) -> Entry {
    policy("fleet", "has(role)", &[source.into()])
}

fn app_selector(app: usize) -> String {
    format!("(app == 'app-{app}') && projectcalico.org/namespace == 'ns-{}'", app % NAMESPACES)
}

fn host_policies(shape: &str) -> Option<Vec<Entry>> {
    let of_role = |n| {
        let sources = [format!("role == 'role-{}'", n + 1), format!("pcns.projectcalico.org/name == 'ns-{n}'")];
        policy(&format!("role-{n}"), &format!("role == 'role-{n}'"), &sources)
    };
    let of_host = |n| {
        let sources = [format!("name == 'host-{}'", n + 1), app_selector(n)];
        policy(&format!("host-{n}"), &format!("name == 'host-{n}'"), &sources)
    };
    let everything = policy("everything", "all()", &["all()".into()]);
    Some(match shape {
        "roles" => (0..HOSTS.div_ceil(HOSTS_PER_ROLE)).map(of_role).collect(),
        "each" => (0..HOSTS).map(of_host).collect(),
        "all" => vec![everything],
        "both" => (0..HOSTS).map(of_host).chain([everything]).collect(),
        _ => return None,
    })
}

fn cluster(mut entries: Vec<Entry>) -> Vec<Entry> {
    entries.push(fleet_policy("name == 'host-0'"));
    let of_app = |app| policy(&format!("app-{app}"), &app_selector(app), &[app_selector(app + 1)]);
    entries.extend((entries.len()..POLICIES).map(of_app));
    entries.extend((0..PODS).map(pod));
    entries.extend((0..HOSTS).map(|n| host(n, 0)));
    for n in 0..NAMESPACES {
        entries.push(profile(&format!("kns.ns-{n}"), json!({"pcns.projectcalico.org/name": format!("ns-{n}")})));
    }
    for app in 0..APPS {
        let labels = json!({"pcsa.projectcalico.org/name": format!("app-{app}")});
        entries.push(profile(&format!("ksa.ns-{}.app-{app}", app % NAMESPACES), labels));
    }
    entries
}

fn memory_mib(field: &str) -> u64 {
    let status = fs::read_to_string("/proc/self/status").expect("this runs on Linux");
    let kib = status.lines().find_map(|line| line.strip_prefix(field)?.split_whitespace().next()?.parse::<u64>().ok());
    kib.expect("the status has the field") / 1024
}

/// Also returns the milliseconds that it took.
fn timed<T>(work: impl FnOnce() -> T) -> (T, f64) {
    let nanos = || {
        // The kernel brings the figure up to date when the thread yields.
        std::thread::yield_now();
        let figures = fs::read_to_string("/proc/thread-self/schedstat").expect("the kernel keeps scheduler statistics");
        figures.split(' ').next().and_then(|nanos| nanos.parse::<f64>().ok()).expect("the first figure is a number")
    };
    let start = nanos();
    let result = work();
    (result, (nanos() - start) / 1e6)
}

fn measure_rate(index: &mut Index<Entry>, what: &str, changes: Vec<Entry>) {
    let count = changes.len();
    let deliveries = |change| index.apply([change]).iter().map(|run| run.hosts.len() * run.steps.len()).sum::<usize>();
    let (deliveries, millis) = timed(|| changes.into_iter().map(deliveries).sum::<usize>());
    println!("{what}: {:.0} a second, each to {} hosts", count as f64 * 1000.0 / millis, deliveries / count);
}

fn measure_edit(index: &mut Index<Entry>, what: &str, change: Entry) {
    let steps = |runs: &[SharedChanges<Entry>]| runs.iter().map(|run| run.steps.len()).sum::<usize>();
    let (runs, millis) = timed(|| index.apply([change]));
    print!("{what}: {millis:.1} ms for {} steps in {} runs", steps(&runs), runs.len());
    drop(runs);
    let mut longest = 0_f64;
    while index.is_lingering() {
        longest = longest.max(timed(|| index.release()).1);
    }
    println!(", and then at most {longest:.1} ms for a release");
}

fn measure_batch(index: &mut Index<Entry>, what: &str, changes: Vec<Entry>) {
    let megabytes = changes.iter().map(|(_, value)| value.len()).sum::<usize>() as f64 / 1e6;
    let (runs, millis) = timed(|| index.apply(changes));
    let steps: usize = runs.iter().map(|run| run.steps.len()).sum();
    let index_mib = index.counts().bytes >> 20;
    println!("{what}: {millis:.1} ms for {megabytes:.1} MB and {steps} steps, and the index has {index_mib} MiB");
}

/// With these labels, and `more` that no selector tests.
fn tenant_pods(mut labels: Value, more: usize) -> Vec<Entry> {
    labels["projectcalico.org/namespace"] = "team".into();
    (0..more).for_each(|n| labels[format!("label-{n}")] = "value".into());
    let value = json!({"labels": labels, "profile_ids": ["kns.team", "ksa.team.default"]}).to_string();
    let key = |n| format!("/calico/v1/host/node/workload/k8s/team%2fpod-{n}/endpoint/eth0");
    (0..TENANT_PODS).map(|n| entry(&key(n), &value)).collect()
}

fn attach_hosts(index: &mut Index<Entry>, count: usize) -> Vec<HostId> {
    let attach = |n| index.attach(&format!("host-{n}"), FelixNeeds::TunnelsOff).0;
    let (hosts, millis) = timed(|| (0..count).map(attach).collect());
    println!("attach {count} hosts: {millis:.0} ms");
    hosts
}

fn detach_hosts(index: &mut Index<Entry>, hosts: &[HostId]) {
    let ((), millis) = timed(|| hosts.iter().for_each(|&host| index.detach(host, FelixNeeds::TunnelsOff)));
    println!("detach all hosts: {millis:.0} ms");
}

fn measure_tenant() {
    let mut index = Index::new([]);
    let _ = index.apply_difference((0..1000).map(|n| host(n, 0)).chain([fleet_policy("app == 'other'")]));
    attach_hosts(&mut index, 1000);
    let within = |selector| format!("({selector}) && projectcalico.org/namespace == 'team'");
    let of_tenant = |number| {
        let selector = within(Vec::from_iter((0..513).map(|n| format!("! has(no-{n})"))).join(" && "));
        let peers = Vec::from_iter((0..6000).map(|n| within(format!("has(app) && tier != '{number}-{n}'"))));
        (entry(&format!("/calico/v1/policy/NetworkPolicy/team/{number}"), "").0, policy("", &selector, &peers).1)
    };
    measure_batch(&mut index, "ten policies with 513 tests and 6,000 peers", (0..10).map(of_tenant).collect());
    for (what, more) in [("60 pods", 0), ("60 pods with 10,000 labels", 10_000)] {
        measure_batch(&mut index, what, tenant_pods(json!({"app": "a"}), more));
        measure_batch(&mut index, "they are relabelled", tenant_pods(json!({"app": "b"}), more));
    }
    let labels = (0..100_000).map(|n| (format!("pcsa.label-{n}"), "value")).collect();
    measure_batch(&mut index, "their account gets 100,000 labels", vec![profile("ksa.team.default", labels)]);
    measure_batch(&mut index, "a host's rule tests a new label", vec![fleet_policy("has(new)")]);
    println!("fallbacks: {}", index.fallbacks().len());
}

/// The policies apply to all of 1,000 hosts if they are few, and otherwise each to one.
fn measure_selectors(selectors: usize, policies: usize) {
    println!("{selectors} selectors in {policies} policies");
    let of_number = |number| {
        let target = if policies < 1000 { "all()".into() } else { format!("name == 'host-{}'", number % 1000) };
        let sources = (0..selectors / policies).map(|n| format!("has(app) && tier != '{number}-{n}'"));
        policy(&format!("wide-{number}"), &target, &Vec::from_iter(sources))
    };
    let mut index = Index::new([]);
    let entries = (0..1000).map(|n| host(n, 0)).chain((0..policies).map(of_number));
    let _ = index.apply_difference(entries.chain(tenant_pods(json!({"app": "a"}), 0)));
    let hosts = attach_hosts(&mut index, 1000);
    for (what, labels) in [
        ("60 pods get a label that no selector tests", json!({"app": "a", "other": "a"})),
        ("they get one that all test", json!({"app": "a", "tier": "a"})),
        ("they leave all selectors", json!({})),
        ("they enter all selectors", json!({"app": "a"})),
    ] {
        measure_batch(&mut index, what, tenant_pods(labels, 0));
    }
    println!("fallbacks: {}", index.fallbacks().len());
    detach_hosts(&mut index, &hosts);
}

fn main() -> ExitCode {
    let shape = std::env::args().nth(1).unwrap_or_default();
    match (&*shape, host_policies(&shape)) {
        (_, Some(policies)) => measure_cluster(policies),
        ("tenant", _) => measure_tenant(),
        ("selectors", _) => {
            for (selectors, policies) in [(20_000, 10), (100_000, 10), (20_000, 2000), (100_000, 10_000)] {
                measure_selectors(selectors, policies);
            }
        }
        _ => {
            eprintln!("the argument must be one of roles, each, all, both, tenant and selectors");
            return ExitCode::FAILURE;
        }
    }
    println!("peak memory, records included: {} MiB", memory_mib("VmHWM:"));
    ExitCode::SUCCESS
}

fn measure_cluster(policies: Vec<Entry>) {
    let entries = cluster(policies);
    let records_mib = memory_mib("VmRSS:");
    let mut index = Index::new([]);
    println!("load: {:.0} ms", timed(|| index.apply_difference(entries.iter().cloned())).1);
    let hosts = attach_hosts(&mut index, HOSTS);
    println!("memory: {} MiB for the index, besides {records_mib} MiB of records", memory_mib("VmRSS:") - records_mib);
    let (counts, millis) = timed(|| index.counts());
    println!("{counts:?}: {millis:.1} ms");
    let (keys, millis) = timed(|| index.scope(hosts[0]).map_or(0, |scope| scope.len()));
    println!("list a scope of {keys} keys: {millis:.2} ms");
    println!("the sizes of all scopes: {:.0} ms", timed(|| hosts.iter().filter_map(|&host| index.size(host)).max()).1);

    let churn = (0..CHANGES / 2).flat_map(|n| [pod(PODS + n), (pod(n).0, Arc::default())]);
    measure_rate(&mut index, "pod changes", churn.collect());
    measure_rate(&mut index, "host endpoint changes", (0..CHANGES).map(|n| host(n % HOSTS, n + 1)).collect());
    measure_edit(&mut index, "the fleet's policy selects 160 hosts", fleet_policy("role == 'role-7'"));
    measure_edit(&mut index, "it selects all hosts", fleet_policy("has(role)"));
    measure_edit(&mut index, "it selects all pods", fleet_policy("has(app)"));
    measure_edit(&mut index, "it selects one host", fleet_policy("name == 'host-0'"));
    let too_long = vec!["has(a)"; 513].join(" || ");
    measure_edit(&mut index, "one host's selector passes a limit", policy("long", "name == 'host-7'", &[too_long]));
    println!("fallbacks: {}", index.fallbacks().len());
    detach_hosts(&mut index, &hosts);
}
