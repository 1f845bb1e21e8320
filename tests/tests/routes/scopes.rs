//! An enrolled host cannot get more than the scope of the name that it authenticates as.

use serval_protocol::message::{ClientHello, FelixNeeds, SyncerType};
use serval_tests::{
    host::{Host, felix},
    site::Site,
};

const READY: (&str, &str) = ("/calico/v1/Ready", "true");
const WEB: (&str, &str) = ("/calico/v1/host/web/endpoint/e", "{}");
const DB: (&str, &str) = ("/calico/v1/host/db/endpoint/e", "{}");

#[needs::test(cluster)]
fn the_operator_can_grant_one_host_the_whole_stream_and_no_other_can_claim_that() {
    let site = Site::start();
    let [granted, other] = ["db", "web"].map(|name| site.enroll(name));
    let gateway = site.gateway().with_default_scope().set("UNSCOPED_HOSTS", "db,router").start();
    let link = gateway.typha().serve(&[READY, WEB]);
    let connect = |token: &str, name: &str, syncer| {
        let hello = ClientHello { hostname: name.into(), syncer, needs: Some(FelixNeeds::Everything), ..felix() };
        Host::through_tunnel(gateway.connect(), token, hello)
    };
    let mut whole = ["db", "another-name"].map(|name| connect(&granted, name, SyncerType::Felix));
    whole.iter_mut().for_each(|host| host.converge(&[READY, WEB]));
    link.send(&[DB]);
    whole.iter_mut().for_each(|host| host.converge(&[READY, WEB, DB]));
    let mut bgp = connect(&granted, "db", SyncerType::Bgp);
    let _bgp_link = gateway.typha().serve(&[DB]);
    bgp.converge(&[DB]);

    connect(&other, "web", SyncerType::Felix).converge(&[READY, WEB]);
    let end = connect(&other, "db", SyncerType::Felix).end();
    assert!(end.contains(r#"enrolled as "web""#), "{end}");
}

#[needs::test(cluster)]
fn an_enrolled_host_gets_its_own_scope_and_nothing_else() {
    let site = Site::start();
    let (token, gateway) = (site.enroll("web"), site.gateway().with_default_scope().start());
    let _link = gateway.typha().serve(&[READY, WEB, DB]);
    let named = |name: &str| ClientHello { hostname: name.into(), ..felix() };
    let connect = |token: &str, hello| Host::through_tunnel(gateway.connect(), token, hello);
    connect(&token, named("web")).converge(&[READY, WEB]);
    // The shared identity has no name, so its hello decides.
    connect(&site.host_token, named("db")).converge(&[READY, DB]);

    let other_syncers = SyncerType::ALL.into_iter().filter(|&syncer| syncer != SyncerType::Felix);
    let other_syncers = other_syncers.map(|syncer| (ClientHello { syncer, ..named("web") }, "only Felix's stream"));
    let resuming = ClientHello::agent("db", "", SyncerType::Felix);
    let other_names = [named("db"), named(""), named("Web"), resuming].map(|hello| (hello, r#"enrolled as "web""#));
    for (hello, reason) in other_syncers.chain(other_names) {
        let mut refused = connect(&token, hello);
        let end = refused.end();
        assert!(end.contains(reason), "{end}");
        assert!(refused.view.updates.is_empty() && !refused.view.in_sync);
    }
    gateway.wait_for_metric(r#"streams_closed_total{reason="wrong_name""#, 4);
    assert!(!gateway.typha().has_caller(), "a refused host made the gateway open another stream");

    let calico = ["hostendpoints", "globalnetworkpolicies", "networkpolicies", "globalnetworksets", "networksets"];
    let others = ["/api/v1/pods", "/api/v1/namespaces", "/api/v1/nodes", "/api/v1/serviceaccounts", "/hosts"];
    let calico = calico.map(|plural| format!("/apis/crd.projectcalico.org/v1/{plural}"));
    for path in calico.iter().map(String::as_str).chain(others) {
        gateway.request(&format!("GET {path}"), &token, "", b"").expect(403, "");
    }
    crate::flows::only_the_flow_reader_reads_flows_and_an_enrolled_host_speaks_only_for_itself(&site, &token);
}
