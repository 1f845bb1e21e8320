//! Root opens a closed host for a set time, with no cluster.

use std::{
    fs,
    net::{TcpListener, TcpStream},
    thread,
    time::Duration,
};

use rustix::process::Signal;
use serde_json::{Value, json};
use serval_tests::{
    events::{self, HOST_EVENTS},
    installed::stage::assert_has,
    process::eventually,
    talk::{TcpTalk, is_told},
};

use super::{
    lab::{FOUR, HOST, Lab, PUBLISHED, SERVICES, SIX, SSH, listen, scan, scan_all},
    on_each_firewall,
};
use crate::site;

impl Lab {
    /// All that `serval-agent break-glass` prints, and whether it succeeded. Felix is kept running meanwhile.
    fn try_break_glass(&mut self, flags: &str) -> (String, bool) {
        let mut command = self.metal.host.command(&["break-glass"]);
        command.args(flags.split_whitespace()).env("SUDO_USER", "alice");
        let machine = self.metal.machine.clone();
        let running = thread::spawn(move || machine.inside(|| command.output().unwrap()));
        self.metal.until("the command ends", |_| running.is_finished());
        let output = running.join().unwrap();
        (String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned(), output.status.success())
    }

    #[track_caller]
    fn break_glass(&mut self, flags: &str) -> String {
        let (printed, is_done) = self.try_break_glass(flags);
        assert!(is_done, "{flags}: {printed}");
        printed
    }

    fn closed(mut self) -> Self {
        self.join(&["--deny"]);
        self.until_listed("InSync", "closed");
        self
    }
}

on_each_firewall!(it_opens_only_what_it_names_past_every_kind_of_deny);

fn it_opens_only_what_it_names_past_every_kind_of_deny(lab: Lab) {
    let mut lab = lab.closed();
    let container = lab.metal.machine.publish(lab.backend, PUBLISHED, SERVICES[2]);
    container.inside(|| listen(&SERVICES[2..]));
    let card = json!({"node": HOST, "interfaceName": "eth0"});
    site::create(&lab.stage, "HostEndpoint", "card", card);
    let deny = json!([{"action": "Deny"}]);
    for (name, mut spec) in [
        ("default.early", json!({"preDNAT": true, "types": ["Ingress"]})),
        ("default.untracked", json!({"doNotTrack": true, "types": ["Ingress", "Egress"], "egress": deny})),
        ("default.ordinary", json!({"types": ["Ingress", "Egress"], "egress": deny})),
    ] {
        (spec["selector"], spec["applyOnForward"], spec["ingress"]) = (json!("all()"), json!(true), deny.clone());
        site::create(&lab.stage, "GlobalNetworkPolicy", name, spec);
    }
    lab.stage.ctl(&["wait"]);
    // No scan below waits: the command returns only once the kernel has the change.
    let open = || [scan(FOUR), scan(SIX)];
    assert_eq!(open(), [[SSH], [SSH]]);

    assert_has(&lab.break_glass("--port=7001"), "Open: TCP port 7001 until");
    lab.break_glass("--port=7002 --from=2001:db8::/64,198.51.100.0/24");
    lab.break_glass("--port=7003 --protocol=udp");
    assert_eq!(open(), [vec![SSH, 7001], vec![SSH, 7001, 7002]]);
    lab.break_glass("--port=5432 --from=192.0.2.1");
    assert_eq!(scan(FOUR), [SSH, PUBLISHED, 7001], "the container's own port stays shut on the host");

    lab.until_listed("BreakGlass", "closed");
    assert_has(&lab.metal.report(&["status"]).0, "BreakGlass: a break-glass opens TCP port 7001 until");
    assert!(!lab.try_ctl(&["status"]).status.success());
    assert_has(&lab.stage.ctl(&["policies", HOST]), "Serval.break-glass-forwarded");
    assert_has(&lab.explain("192.0.2.1", FOUR, 7001).to_string(), "Serval.break-glass");
    assert_eq!([7001, 7002].map(|port| lab.verdict(FOUR, port)), ["allowed", "denied"]);
    lab.stage.ctl(&["wait"]);

    lab.break_glass("--end --port=7001");
    assert_eq!(open(), [vec![SSH, PUBLISHED], vec![SSH, 7002]]);
    listen(&SERVICES[..1]);
    let machine = lab.metal.machine.clone();
    let reaches_out = || machine.inside(|| scan_all(&["192.0.2.1", "2001:db8::1"], &SERVICES[..1]).len());
    lab.break_glass("--all --from=192.0.2.0/24");
    assert_eq!((scan(FOUR).len(), scan(SIX).len(), reaches_out()), (10, 2, 0));
    lab.break_glass("--all");
    assert_eq!((scan(SIX).len(), reaches_out()), (9, 2));

    // As Felix's unit does when Felix has lost the agent.
    (lab.agent, lab.metal.felix) = (None, None);
    lab.metal.run(&["shut-openings"]).unwrap();
    assert_eq!((open(), reaches_out()), ([vec![SSH], vec![SSH]], 0));
    lab.restart_agent();
    lab.metal.until("what still stands is back", |_| scan(SIX).len() == 9);
    assert_has(&lab.break_glass("--end"), "No break-glass stands");
    assert_eq!(open(), [[SSH], [SSH]]);
    lab.until_listed("InSync", "closed");
    its_end_cuts_what_it_let_in(&mut lab);
    a_quarantine_wins(&mut lab);
}

fn its_end_cuts_what_it_let_in(lab: &mut Lab) {
    lab.break_glass("--port=7100,7101");
    let [brief, lasting] = [7100, 7101].map(|port| {
        let listener = lab.metal.machine.inside(|| TcpListener::bind((FOUR, port)).unwrap());
        TcpTalk::new(TcpStream::connect((FOUR, port)).unwrap(), &listener)
    });
    assert!(brief.goes_on());
    lab.break_glass("--port=7100 --for=1s");
    // The doNotTrack deny drops the reset to the client.
    assert!(is_told(&brief.server));
    assert!(lasting.goes_on());
}

fn a_quarantine_wins(lab: &mut Lab) {
    lab.break_glass("--all");
    lab.stage.enroll(&["thief", "--address=2001:db8::1"]);
    lab.stage.ctl(&["quarantine", "thief"]);
    assert_eq!((scan(FOUR).len(), scan(SIX)), (10, vec![]));
    lab.stage.ctl(&["quarantine", HOST]);
    assert_eq!(scan(FOUR), [] as [u16; 0]);
    assert_has(&lab.try_break_glass("--port=7001").0, "this host is quarantined");
}

#[needs::test(calico)]
fn with_no_gateway_it_lasts_through_a_boot_ends_by_itself_and_is_told_of_once() {
    let mut lab = Lab::new("3.32", "nft").closed();
    lab.stop_gateway();
    lab.break_glass("--port=7001 --for=1h");
    lab.break_glass("--port=7002 --for=25s");
    lab.power_cycle();
    lab.until_open(FOUR, &[SSH, 7001, 7002]);
    lab.until_open(FOUR, &[SSH, 7001]);
    let listed: Value = serde_json::from_str(&lab.break_glass("--json")).unwrap();
    assert_eq!(listed["standing"][0]["port"], json!(["tcp", 7001]));

    lab.gateway.start_again();
    let told = |lab: &Lab| events::of_hosts(&lab.stage.world).split_off(1);
    eventually("the controller has heard of both", || told(&lab).len() == 3);
    assert_has(&told(&lab)[0], "A break-glass began on db-1 (TCP port 7001, opened by alice at");
    assert_has(&told(&lab)[2], "for 25s; its time was up");
    let noted = "/api/v1/namespaces/serval-system/configmaps/serval-break-glass";
    lab.stage.world.until(noted, "it has noted them", |map| map["data"].to_string().contains("true"));

    // The cluster forgets its Events, and the controller all that is not stored.
    lab.stage.world.delete(HOST_EVENTS);
    lab.stage.controller.process.signal(Signal::TERM).unwrap();
    lab.stage.controller = lab.stage.world.controller();
    lab.break_glass("--end");
    eventually("the end is told", || !events::of_hosts(&lab.stage.world).is_empty());
    let [only] = &events::of_hosts(&lab.stage.world)[..] else { panic!("an Event was repeated") };
    assert_has(only, "for 1h; ended by alice");

    lab.break_glass("--port=7003");
    let file = lab.metal.host.path("state/break-glass-1");
    lab.agent.as_ref().unwrap().signal(Signal::STOP).unwrap();
    thread::sleep(Duration::from_millis(100));
    fs::write(&file, fs::read_to_string(&file).unwrap().replace("7003", "7002")).unwrap();
    lab.power_cycle();
    lab.until_listed("InSync", "closed");
    assert_eq!(scan(FOUR), [SSH]);
}

#[needs::test(calico)]
fn it_works_wherever_a_host_keeps_its_rules_and_says_why_where_it_cannot() {
    let mut lab = Lab::new("3.32", "nft");
    fs::write(lab.metal.host.path("etc/felix.override.env"), "FELIX_NFTABLESMODE=Enabled\n").unwrap();
    lab = lab.closed();
    let refused = |lab: &mut Lab, flags, cause| {
        let (printed, is_done) = lab.try_break_glass(flags);
        assert!(!is_done, "{printed}");
        assert_has(&printed, cause);
    };
    refused(&mut lab, "--port=1,2,3 --from=10.0.0.1,10.0.0.2,10.0.0.3", "at most 8 openings");
    refused(&mut lab, "--port=7001 --for=25h", "24h");
    refused(&mut lab, "--port=0", "(SERVAL_BREAK_GLASS_PORT)");

    // An agent that died before it stored a change, and has no gateway to ask.
    let copy = lab.metal.host.path("state/policy");
    let older = fs::read(&copy).unwrap();
    lab.allow(&[8000], false);
    lab.stage.ctl(&["wait"]);
    lab.stop_gateway();
    (lab.agent, lab.metal.felix) = (None, None);
    refused(&mut lab, "--port=7001", "Run `systemctl restart serval-agent`");
    fs::write(&copy, older).unwrap();
    lab.restart_agent();
    refused(&mut lab, "--port=7001", "--accept-older-policy");
    lab.break_glass("--port=7001 --accept-older-policy");
    assert_eq!(scan(FOUR), [SSH, 7001]);

    // With the agent down, --end goes to the file and to the kernel.
    (lab.agent, lab.metal.felix) = (None, None);
    assert_has(&lab.metal.run(&["break-glass", "--end"]).unwrap(), "Ended: TCP port 7001");
    assert_eq!(scan(FOUR), [SSH]);
    lab.agent = Some(lab.metal.agent());
    assert_has(&lab.metal.run(&["break-glass", "--all", "--timeout=1s"]).unwrap_err(), "no Felix is connected");
    assert_has(&lab.break_glass(""), "No break-glass stands");

    lab.gateway.start_again();
    lab.delete_endpoint();
    lab.until_listed("NoHostEndpoint", "closed");
    // No file can be made under this name, as on a full disk.
    fs::create_dir(lab.metal.host.path("state/break-glass-1.unfinished")).unwrap();
    assert_has(&lab.break_glass("--port=7002"), "It lasts only until the next boot");
    assert_eq!(scan(FOUR), [SSH, 7002]);
    lab.agent.as_ref().unwrap().signal(Signal::TERM).unwrap();
    lab.agent.as_mut().unwrap().wait().unwrap();
    lab.restart_agent();
    assert_has(&lab.break_glass(""), "Open: TCP port 7002");
}
