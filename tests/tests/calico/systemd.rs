//! The package, real systemd and real Felix, through the manual's steps and a boot with no gateway.

use std::fs;

use rustix::process::Signal;
use serde_json::Value;
use serval_tests::{
    debian::{Debian, package},
    installed::stage::assert_has,
    network::Machine,
    process::eventually,
    tools,
};

use crate::{
    metal::{self, Watch, has_open},
    site::{self, PORTS, allow_only},
};

/// Stands for whatever brings a real host's interfaces up.
pub const NETWORK: &str = "[Unit]\nDefaultDependencies=no\nAfter=network-pre.target\n\
    [Service]\nType=oneshot\nExecStart=/usr/sbin/ip link set eth0 up\n[Install]\nWantedBy=multi-user.target\n";

/// Stands for the unit of Calico's package, which its installation enables.
const CALICOS_UNIT: &str = "[Unit]\nAfter=network.target\n\
    [Service]\nExecStart=/usr/local/bin/calico component felix\n[Install]\nWantedBy=multi-user.target\n";

#[test]
#[ignore = "slow, and needs CALICO_BIN, root, rpm, micromamba, mmdebstrap and runc"]
fn the_firewall_is_up_before_the_network_at_a_boot_with_no_gateway() {
    let (deb, mut debian) = (package(".deb"), Debian::install(true));
    fs::copy(deb, debian.path("agent.deb")).unwrap();
    fs::copy(tools::calico("3.33", "felix").get_program(), debian.path("usr/local/bin/calico")).unwrap();
    fs::write(debian.path("etc/systemd/system/test-network.service"), NETWORK).unwrap();
    fs::write(debian.path("etc/systemd/system/calico-felix.service"), CALICOS_UNIT).unwrap();
    let (stage, _typha, mut gateway) = site::running("3.33");
    allow_only(&stage, PORTS[0]);
    let machine = metal::machine();
    let sh = |debian: &Debian, machine: &Machine, script: &str| machine.inside(|| debian.sh(script));
    let doctor = |debian: &Debian, machine: &Machine| sh(debian, machine, "serval-agent doctor 2>&1 || true");

    machine.inside(|| debian.boot());
    let sysctls = "grep -rs . /proc/sys/net | grep -v nf_conntrack_count";
    let before = sh(&debian, &machine, sysctls);
    let string = stage.enroll(&["db-1", "--interface=eth0", "--label=role=db", "--deny"]);
    let joined = sh(
        &debian,
        &machine,
        &format!("dpkg -i agent.deb; systemctl enable test-network calico-felix; serval-agent join {string}"),
    );
    sh(&debian, &machine, "systemctl start serval-agent serval-felix");
    assert!(has_open(&machine, &PORTS[..1]), "the unit had started before Felix had written its rules");
    assert_has(&doctor(&debian, &machine), "FAIL  units");
    sh(&debian, &machine, joined.lines().last().unwrap().strip_prefix("Next: ").unwrap());
    assert_has(&doctor(&debian, &machine), "ok    units");
    assert_eq!(sh(&debian, &machine, sysctls), before);

    // A break-glass stays in the kernel only while a Felix runs that can end it.
    sh(&debian, &machine, &format!("serval-agent break-glass --port {}", PORTS[1]));
    assert!(has_open(&machine, &PORTS[..2]));
    sh(&debian, &machine, "systemctl stop serval-felix");
    assert!(has_open(&machine, &PORTS[..1]));
    sh(&debian, &machine, "systemctl start serval-felix");
    eventually("the break-glass is back", || has_open(&machine, &PORTS[..2]));
    sh(&debian, &machine, "serval-agent break-glass --end");

    let flows = |debian: &Debian, machine: &Machine, flags: &str| -> Value {
        sh(debian, machine, &format!("serval-agent flows --json {flags}")).parse().unwrap()
    };
    let counted_since = flows(&debian, &machine, "")["hosts"][0]["since"].clone();
    assert!(counted_since.is_string());

    // An upgrade, and a change of the failsafes, which the confined agent has to carry out. The dataplane stays.
    let watch = Watch::start(&machine, PORTS[1]);
    sh(&debian, &machine, "echo FELIX_NFTABLESMODE=Enabled >/etc/serval/felix.override.env; dpkg -i agent.deb");
    let failsafes = serde_json::json!({"failsafeInboundHostPorts": [{"protocol": "TCP", "port": PORTS[2]}]});
    site::patch(&stage, "felixconfigurations", "default", failsafes);
    eventually("the new failsafe is open", || machine.is_open(PORTS[2]));
    watch.was_never_open();
    let environment = "tr '\\0' '\\n' </proc/$(systemctl show --value -p MainPID serval-felix)/environ";
    assert_has(&debian.sh(environment), "FELIX_NFTABLESMODE=Disabled");
    debian.sh("rm /etc/serval/felix.override.env");

    gateway.process.signal(Signal::KILL).unwrap();
    eventually("the agent has lost the gateway", || debian.sh("journalctl -u serval-agent").contains("no upstream"));
    debian.cut_power();
    machine.unplug();
    let machine = metal::machine();
    machine.inside(|| serval_tests::network::sh("ip link set eth0 down"));
    let watch = Watch::start(&machine, PORTS[1]);
    machine.inside(|| debian.boot());
    eventually("the allowed ports are open", || has_open(&machine, &[PORTS[0], PORTS[2]]));
    let time = |unit: &str, event: &str| -> f64 {
        debian.sh(&format!("systemctl show --value -p {event}TimestampMonotonic {unit}")).trim().parse::<f64>().unwrap()
            / 1e6
    };
    let [agent, felix] = ["serval-agent", "serval-felix"].map(|unit| time(unit, "InactiveExit"));
    let rules = time("serval-felix", "ActiveEnter");
    println!(
        "Felix started {:.2} s after the agent, and its rules were in {:.2} s after that",
        felix - agent,
        rules - felix
    );
    assert!(rules <= time("test-network", "InactiveExit"));
    assert_has(&sh(&debian, &machine, "serval-agent status || true"), "stale, with the stored copy");

    // The confined unit counts again, and the history from before the boot is still there.
    let denied = format!("--port {} --outcome denied --since 3s", PORTS[1]);
    eventually("a denial is counted", || flows(&debian, &machine, &denied)["flows"][0]["decision"]["rule"] == 2);
    let coverage = &flows(&debian, &machine, "")["hosts"][0];
    assert!(coverage["since"] == counted_since && coverage["problem"].is_null(), "{coverage} {counted_since}");

    gateway.restart();
    allow_only(&stage, site::RESCUE);
    eventually("the next policy has arrived", || !machine.is_open(PORTS[0]));
    watch.was_never_open();

    sh(&debian, &machine, "serval-agent leave");
    assert!(has_open(&machine, &PORTS));
    assert!(!machine.inside(|| serval_tests::network::sh("nft list tables")).contains("serval"));
    let left = "systemctl is-enabled serval-agent serval-felix || true; find /etc/serval /var/lib/serval -type f";
    assert_eq!(sh(&debian, &machine, left), "disabled\ndisabled\n");
    assert_eq!(debian.sh("systemctl list-units --failed --no-legend 'serval-*'"), "");
}
