//! What `serval-netfilter` makes of real Felix's rules, in each of Felix's three modes.

use std::collections::BTreeSet;

use serval_netfilter::{FelixRules, FirewallBackend, FirewallReader, STAMP_KEY, Sockets};
use serval_tests::{
    network::sh,
    process::{run, wait_for},
    tools,
};

use crate::world::{Host, Way, World};

/// Each with its setting, and a command that takes the hook out of filter INPUT.
const MODES: [(FirewallBackend, (&str, &str), &str); 3] = [
    (FirewallBackend::Legacy, ("FELIX_IPTABLESBACKEND", "legacy"), "iptables-legacy -F INPUT"),
    (FirewallBackend::Nft, ("FELIX_IPTABLESBACKEND", "nft"), "iptables-nft -F INPUT"),
    (FirewallBackend::Native, ("FELIX_NFTABLESMODE", "Enabled"), "nft flush chain ip calico filter-INPUT"),
];
const STAMP: &str = "0123456789abcdef0123456789abcdef01234567";

/// Policies of every kind that gets chains of its own: a group, a staged group, one with no rule, and those for
/// forwarded, untracked and not yet translated packets.
fn write_policies(world: &World) {
    let allow = "{action: Allow, protocol: TCP, source: {selector: has(metal)}, destination: {ports: [80, 443]}}";
    let stamped = format!("{{action: Deny, protocol: UDP, metadata: {{annotations: {{{STAMP_KEY}: \"{STAMP}\"}}}}}}");
    let policies = [
        ("", "stamped", format!("order: 1, ingress: [{stamped}]")),
        ("", "grouped", format!("order: 2, ingress: [{allow}, {{action: Log}}]")),
        ("", "empty", "order: 3, types: [Ingress, Egress]".to_owned()),
        ("", "forward", format!("order: 4, applyOnForward: true, ingress: [{allow}], egress: [{{action: Allow}}]")),
        ("", "untracked", format!("applyOnForward: true, doNotTrack: true, ingress: [{allow}], egress: [{allow}]")),
        ("", "early", format!("applyOnForward: true, preDNAT: true, ingress: [{allow}]")),
        ("Staged", "staged-1", format!("order: 5, ingress: [{allow}]")),
        ("Staged", "staged-2", format!("order: 6, ingress: [{allow}]")),
    ];
    let object = |(kind, name, spec): (&str, &str, String)| {
        let selector = if kind.is_empty() { "has(metal)" } else { "metal == 'x'" };
        format!(
            "{{apiVersion: crd.projectcalico.org/v1, kind: {kind}GlobalNetworkPolicy, metadata: {{name: default.{name}}},
              spec: {{tier: default, selector: \"{selector}\", {spec}}}}}"
        )
    };
    world.site.cluster.apply(&format!("---\n{}", policies.map(object).join("\n---\n"))).unwrap();
}

fn read(host: &Host) -> Vec<FelixRules> {
    host.machine.inside(|| FirewallReader::default().read(&Sockets::open().unwrap()).unwrap().felix)
}

#[track_caller]
fn wait_until_whole(host: &mut Host, backend: FirewallBackend, interfaces: &[&str], stamps: &[&str]) {
    let set = |names: &[&str]| names.iter().map(|name| name.to_string()).collect::<BTreeSet<_>>();
    let expected = [false, true].map(|ipv6| FelixRules {
        backend,
        ipv6,
        is_hooked: true,
        defects: Vec::new(),
        interfaces: set(interfaces),
        stamps: set(stamps),
    });
    let mut last = Vec::new();
    wait_for(&format!("the kernel has {expected:?}"), || {
        host.supervise();
        let found = read(host);
        if found != last {
            println!("{found:?}");
        }
        last = found;
        (last == expected).then_some(())
    });
}

fn felixs_rules_are_read(version: &str) {
    let mut world = World::new(version, "epoll");
    world.run_typha(version);
    let mut hosts = MODES.map(|(backend, setting, _)| {
        let machine = world.machine();
        machine.inside(|| sh("ip link add eth10 up type veth peer name eth11; ip link set eth11 up"));
        let settings = [setting, ("FELIX_IPV6SUPPORT", "true"), ("FELIX_IPTABLESFILTERALLOWACTION", "RETURN")];
        (world.start_felix(version, Way::Direct, machine, backend.name().to_owned(), &settings), backend)
    });
    for (host, backend) in &mut hosts {
        wait_until_whole(host, *backend, &[], &[]);
    }

    write_policies(&world);
    let interfaces = ["*", "eth0", "eth10", "eth11"];
    let mut endpoints = String::new();
    for (backend, ..) in MODES {
        for (index, interface) in interfaces.iter().enumerate() {
            endpoints += &format!(
                "---\n{{apiVersion: crd.projectcalico.org/v1, kind: HostEndpoint,
                  metadata: {{name: {node}-{index}, labels: {{metal: x}}}},
                  spec: {{node: {node}, interfaceName: \"{interface}\", profiles: [projectcalico-default-allow]}}}}\n",
                node = backend.name()
            );
        }
    }
    world.site.cluster.apply(&endpoints).unwrap();
    for ((host, backend), (.., unhook)) in hosts.iter_mut().zip(MODES) {
        wait_until_whole(host, *backend, &interfaces, &[STAMP]);
        // Felix would mend the damage.
        host.felix.signal(rustix::process::Signal::KILL).unwrap();
        host.felix.wait().unwrap();

        // As at a boot that has restored these rules. The next Felix must take the mark off them.
        let mut before = tools::serval("serval-agent");
        before.arg("keep-dataplane").arg("--dataplane-file").arg(world.site.cluster.dir().join(backend.name()));
        host.machine.inside(|| run(&mut before)).unwrap();
        assert!(read(host)[0].stamps.contains("0"));

        host.machine.inside(|| sh(unhook));
        let damaged = read(host).remove(0);
        assert_eq!(damaged.defects, ["filter INPUT does not lead to cali-INPUT"]);
        assert!(damaged.is_hooked && damaged.interfaces.is_empty(), "{damaged:?}");
        wait_until_whole(host, *backend, &interfaces, &[STAMP]);
    }
}

#[needs::test(calico, "nft")]
fn calico_3_30() {
    felixs_rules_are_read("3.30");
}

#[needs::test(calico, "nft")]
fn calico_3_32() {
    felixs_rules_are_read("3.32");
}

#[needs::test(calico, "nft")]
fn calico_3_33() {
    felixs_rules_are_read("3.33");
}
