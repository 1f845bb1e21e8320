//! One object for each check that some version of Calico makes, and for each default. None says what should come of it.

use serde_json::{Value, json};

use super::{
    case::{Case, KUBERNETES_POLICY},
    lab::MISSING_TIER,
};

pub fn cases(group: &str) -> Vec<Case> {
    let each = |list: Value| list.as_array().unwrap().clone().into_iter();
    let of = |kind: &'static str, specs| each(specs).map(move |spec| (kind, json!({"spec": spec})));
    let allowing = |mut rule: Value| {
        rule.as_object_mut().unwrap().entry("action").or_insert("Allow".into());
        ("GlobalNetworkPolicy", json!({"spec": {"ingress": [rule]}}))
    };
    let mut objects = Vec::from_iter(each(rules()).map(allowing));
    objects.extend(each(sources()).map(|source| allowing(json!({"protocol": "TCP", "source": source}))));
    objects.extend(of("GlobalNetworkPolicy", policies()));
    objects.extend(of(KUBERNETES_POLICY, kubernetes_policies()));
    objects.extend(of("HostEndpoint", endpoints()));
    objects.extend(of("IPPool", pools()));
    objects.extend(others());
    objects.into_iter().enumerate().map(|(number, (kind, body))| Case::new("odd", number, group, kind, body)).collect()
}

fn rules() -> Value {
    let service = json!({"name": "db", "namespace": "team"});
    json!([
        {"action": "allow"}, {"action": "pass"}, {"protocl": "TCP"}, {"ipVersion": 5},
        {"protocol": "tcp"}, {"protocol": "GRE"}, {"protocol": 0}, {"notProtocol": "Udp"},
        {"destination": {"ports": [80]}}, {"destination": {"ports": ["http"]}}, {"source": {"notPorts": [80]}},
        {"protocol": "ICMP", "destination": {"ports": ["http"]}}, {"protocol": "UDPLite", "destination": {"ports": [1]}},
        {"icmp": {"type": 8}}, {"notICMP": {"type": 8}}, {"protocol": 1, "icmp": {"type": 8}},
        {"protocol": "1", "icmp": {"type": 8}}, {"protocol": "icmp", "icmp": {"type": 8}},
        {"protocol": "ICMP", "icmp": {"code": 1}}, {"protocol": "ICMP", "icmp": {"type": 255}}, {"protocol": "ICMP", "icmp": {}},
        {"protocol": "ICMP", "ipVersion": 6}, {"protocol": 58, "ipVersion": 4}, {"notProtocol": "ICMPv6", "ipVersion": 4},
        {"ipVersion": 6, "source": {"nets": ["10.0.0.0/8"]}},
        {"source": {"nets": ["10.0.0.0/8"]}, "destination": {"notNets": ["fd00::/8"]}},
        {"http": {"methods": ["GET"], "paths": [{"prefix": "/a"}]}}, {"http": {}}, {"action": "Deny", "http": {}},
        {"protocol": "UDP", "http": {}}, {"protocol": 6, "http": {}}, {"http": {"methods": ["GET", "GET"]}},
        {"http": {"paths": [{"exact": "a"}]}}, {"http": {"paths": [{"exact": "/a", "prefix": "/a"}]}},
        {"destination": {"services": service}}, {"metadata": {"annotations": {"a b": "c"}}},
    ])
}

fn sources() -> Value {
    let service = json!({"name": "db", "namespace": "team"});
    json!([
        {"nets": ["10.0.0.1"]}, {"nets": ["10.0.0.1/8"]}, {"nets": ["10.0.0.0/33"]}, {"nets": ["010.0.0.0/8"]}, {"nets": []},
        {"nets": ["10.0.0.0/8", "10.0.0.0/8"]}, {"notNets": ["10.0.0.0/8", "10.0.0.0/8"]}, {"notNets": ["0.0.0.0/0"]},
        {"nets": Vec::from_iter((0..257).map(|at| format!("fd00:{at}::/32")))}, {"ports": Vec::from_iter(1..=51)},
        {"ports": [0]}, {"ports": ["0:80"]}, {"ports": ["80-90"]}, {"ports": ["90:80"]}, {"ports": [70000]}, {"ports": ["HTTP"]},
        {"selector": "a = 'b'"}, {"selector": "has(a)\n"}, {"selector": " "}, {"notSelector": "a =="}, {"namespaceSelector": "a"},
        {"selector": "global()"}, {"selector": "global( )"}, {"notSelector": "global()"}, {"namespaceSelector": " "},
        {"namespaceSelector": "global() || all()"}, {"namespaceSelector": " global( )"},
        {"selector": format!("a == '{}'", "b".repeat(1024))},
        {"serviceAccounts": {"names": ["a", "a"]}}, {"serviceAccounts": {"selector": "a"}},
        {"services": service}, {"services": {"name": "db"}}, {"services": {"namespace": "team"}},
        {"services": service, "selector": "all()"}, {"services": service, "nets": ["10.0.0.0/8"]},
        {"services": service, "serviceAccounts": {}}, {"services": {"name": "DB", "namespace": "team"}},
    ])
}

fn policies() -> Value {
    let (allow, service) = (json!({"action": "Allow"}), json!({"name": "db", "namespace": "team"}));
    json!([
        {}, {"ingres": []}, {"order": "1"}, {"tier": MISSING_TIER}, {"tier": "security"}, {"ingress": [{}]},
        {"types": []}, {"types": ["ingress"]}, {"types": ["Ingress", "Ingress"]}, {"egress": [allow]},
        {"selector": "role = 'db'"}, {"selector": "global()"}, {"namespaceSelector": "global()"},
        {"selector": "all()", "namespaceSelector": "all()", "serviceAccountSelector": "all()"},
        {"selector": " ", "namespaceSelector": "all()"},
        {"preDNAT": true}, {"doNotTrack": true}, {"preDNAT": true, "doNotTrack": true, "applyOnForward": true},
        {"preDNAT": true, "applyOnForward": true, "egress": [allow]}, {"preDNAT": true, "applyOnForward": true, "types": ["Egress"]},
        {"performanceHints": ["Fast"]}, {"performanceHints": ["AssumeNeededOnEveryNode", "AssumeNeededOnEveryNode"]},
        {"ingress": vec![&allow; 1025]}, {"egress": [{"action": "Allow", "http": {}}]},
        {"egress": [{"action": "Allow", "source": {"services": service}}]},
        {"egress": [{"action": "Allow", "destination": {"services": service}}]},
        {"egress": [{"action": "Allow", "protocol": "TCP", "destination": {"services": service, "ports": [1]}}]},
    ])
}

fn kubernetes_policies() -> Value {
    let port = |port: Value| json!({"ingress": [{"ports": [port]}]});
    let peer = |peer: Value| json!({"egress": [{"to": [peer]}]});
    json!([
        {"policyTypes": []}, {"policyTypes": ["Egress", "Egress"]}, {"policyTypes": ["ingress"]}, {"egress": []},
        {"podSelector": {"matchExpressions": [{"key": "a", "operator": "In"}]}}, {"podSelector": {"role": "db"}},
        port(json!({})), port(json!({"port": "80"})), port(json!({"port": 80, "endPort": 79})), port(json!({"endPort": 79})),
        port(json!({"port": "http", "endPort": 80})), port(json!({"protocol": "ICMP"})),
        peer(json!({})), peer(json!({"ipBlock": {"cidr": "10.0.0.1"}})), peer(json!({"ipBlock": {"cidr": "10.0.0.1/8"}})),
        peer(json!({"ipBlock": {"cidr": "10.0.0.0/8", "except": ["10.0.0.0/8"]}})),
        peer(json!({"ipBlock": {"cidr": "10.0.0.0/8"}, "podSelector": {}})),
    ])
}

fn endpoints() -> Value {
    let port = |name, protocol: Value, port| json!({"node": "a", "interfaceName": "*", "ports": [{"name": name, "protocol": protocol, "port": port}]});
    json!([
        {"node": "a"}, {"interfaceName": "eth0"}, {"node": "DB_1", "interfaceName": "eth0"},
        {"node": "a", "interfaceName": "eth+"}, {"node": "a", "interfaceName": "sixteen-letters-"},
        {"node": "a", "expectedIPs": ["10.0.0.0/8"]}, {"node": "a", "expectedIPs": ["10.0.0.1", "10.0.0.1"]},
        {"node": "a", "interfaceName": "*", "profiles": ["A"]}, {"node": "a", "interfaceName": "*", "profiles": ["a b"]},
        port("a", json!("tcp"), 1), port("a", json!(6), 1), port("a", json!("ICMP"), 1), port("A", json!("TCP"), 1),
        port("a b", json!("TCP"), 1),
        port("a", json!("TCP"), 0),
    ])
}

fn pools() -> Value {
    let cidr = "10.#.0.0/16";
    json!([
        {"cidr": cidr}, {"cidr": cidr, "ipipMode": "CrossSubnet", "natOutgoing": true}, {"cidr": "10.#.0.1/16"},
        {"cidr": "fd00:#::/64", "vxlanMode": "Always", "assignmentMode": "Manual"}, {"cidr": "fd00:#::/64", "ipipMode": "Always"},
        {"cidr": cidr, "ipipMode": "Always", "vxlanMode": "Always"}, {"cidr": cidr, "blockSize": 19}, {"cidr": "10.#.0.0/28"},
        {"cidr": "10.#.0.0/28", "disabled": true, "disableBGPExport": true}, {"cidr": "169.254.0.0/24"},
        {"cidr": cidr, "allowedUses": ["LoadBalancer"]}, {"cidr": cidr, "allowedUses": ["LoadBalancer", "Tunnel"]},
        {"cidr": cidr, "allowedUses": ["LoadBalancer"], "nodeSelector": "has(a)"},
        {"cidr": cidr, "allowedUses": ["Tunnel"], "namespaceSelector": "has(a)"},
    ])
}

fn others() -> Vec<(&'static str, Value)> {
    let named = |name: &str, spec: Value| json!({"metadata": {"name": name}, "spec": spec});
    let labelled = |labels: Value| json!({"metadata": {"labels": labels}, "spec": {}});
    let container = json!({"name": "a", "image": "a", "ports": [{"name": "dns", "containerPort": 53, "protocol": "UDP"}, {"containerPort": 80}]});
    let pod = |more: (&str, Value), addresses: &[&str]| {
        let status =
            json!({"podIP": addresses[0], "podIPs": Vec::from_iter(addresses.iter().map(|ip| json!({"ip": ip})))});
        let metadata = json!({"generateName": "a-", "labels": {"app": "a", "pcns.a": "b"}});
        (
            "Pod",
            json!({"metadata": metadata, "spec": {"nodeName": "n", "containers": [container], more.0: more.1}, "status": status}),
        )
    };
    let failsafes = json!([{"protocol": "TCP", "port": 22, "net": "10.0.0.0/8"}, {"protocol": "udp", "port": 68, "net": "fd00::1"}]);
    let settings = json!({
        "failsafeInboundHostPorts": failsafes,
        "failsafeOutboundHostPorts": [],
        "disableConntrackInvalidCheck": false,
        "natOutgoingAddress": "10.0.0.1",
    });
    let mut annotated = named("node.@", settings.clone());
    annotated["metadata"]["annotations"] = json!({"config.projectcalico.org/FailsafeInboundHostPorts": "tcp:1"});
    let to_service = json!({"egress": [{"action": "Allow", "destination": {"services": {"name": "db"}}}]});
    vec![
        ("GlobalNetworkPolicy", named("security.@", json!({}))),
        ("GlobalNetworkPolicy", named("default.a.@", json!({}))),
        ("GlobalNetworkPolicy", named("A@", json!({}))),
        ("NetworkPolicy", named("@", to_service)),
        ("NetworkPolicy", named("@", json!({"applyOnForward": true}))),
        ("StagedGlobalNetworkPolicy", named("@", json!({"stagedAction": "Delete", "types": ["Ingress"]}))),
        ("StagedNetworkPolicy", named("@", json!({"stagedAction": "Delete", "selector": "all()"}))),
        ("StagedKubernetesNetworkPolicy", named("@", json!({"stagedAction": "Delete"}))),
        ("Tier", named("a.@", json!({}))),
        ("Tier", named("@", json!({"defaultAction": "Allow"}))),
        ("Tier", json!({})),
        ("GlobalNetworkSet", named("@", json!({"nets": ["10.0.0.0/8", "10.0.0.0/8"]}))),
        ("GlobalNetworkSet", labelled(json!({"projectcalico.org/namespace": "a"}))),
        ("GlobalNetworkSet", labelled(json!({"a b": "c"}))),
        ("NetworkSet", labelled(json!({"a": "-b"}))),
        ("NetworkSet", labelled(json!({"a": 1}))),
        ("FelixConfiguration", named("node.@", settings)),
        ("FelixConfiguration", annotated),
        pod(("serviceAccountName", json!("web")), &["10.1.0.1", "fd00::1"]),
        pod(("hostNetwork", json!(false)), &["10.1.0.2"]),
        pod(("hostNetwork", json!(true)), &["10.1.0.3"]),
    ]
}
