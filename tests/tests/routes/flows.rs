//! Who may read flows and the store, and who may speak for a host.

use std::io::Write;

use serval_export::{Export, FACTS_PATH, STORE_PATH, StoreCurrency};
use serval_tests::{
    flow_hosts::{answer_with, dated, join, reader, request, survey},
    gateway::Gateway,
    http,
    process::eventually,
    site::Site,
};

/// `enrolled` is the token of `web`. Another test lends its cluster, which takes longer to start than all of this.
pub fn only_the_flow_reader_reads_flows_and_an_enrolled_host_speaks_only_for_itself(site: &Site, enrolled: &str) {
    let gateway = site.gateway().start();
    let link = gateway.typha().serve(&[("/calico/v1/Ready", "true"), ("/calico/v1/host/node/wireguard", "{}")]);
    answer_with(join(&gateway, "db", enrolled), &dated(1));
    answer_with(join(&gateway, "web", &site.host_token), &dated(2));

    let [allowed, viewer, inspector] = ["serval-flow-reader", "serval-viewer", "serval-inspector"]
        .map(|account| site.cluster.token("serval-system", account).unwrap());
    let answers = survey(&reader(&gateway, &allowed), &request(&[])).unwrap();
    assert_eq!(answers, [("web".to_owned(), Ok(dated(1)))].into());

    let own_flows = format!("GET {}", request(&["web"]).path().unwrap());
    for token in [enrolled, &site.host_token, &viewer, &inspector] {
        gateway.request(&own_flows, token, "", b"").expect(403, "nonclusterhosts/flows");
    }
    for route in ["GET /hosts", "GET /explain", "GET /typha", "GET /api"] {
        gateway.request(route, &allowed, "", b"").expect(403, "");
    }

    for path in [STORE_PATH, FACTS_PATH] {
        for token in [enrolled, &site.host_token, &viewer, &allowed] {
            gateway.request(&format!("GET {path}"), token, "", b"").expect(403, "nonclusterhosts/policy");
        }
    }
    let store = export(&gateway, STORE_PATH, &inspector);
    assert_eq!(Vec::from_iter(store.entries()), [(&b"/calico/v1/Ready"[..], &b"true"[..])]);
    assert_eq!(store.head.currency, StoreCurrency::Current);
    assert_eq!(export(&gateway, FACTS_PATH, &inspector).streams().unwrap().len(), 2);
    drop(link);
    eventually("it says that it has lost Typha", || {
        export(&gateway, STORE_PATH, &inspector).head.currency > StoreCurrency::Current
    });
    gateway.wait_for_metric(r#"memory_reserved_bytes{share="flows""#, 0);
}

fn export(gateway: &Gateway, path: &str, token: &str) -> Export {
    let mut stream = gateway.connect();
    stream.write_all(http::head(&format!("GET {path}"), token, "").as_bytes()).unwrap();
    let head = http::read_head(&mut stream).unwrap();
    assert!(head.starts_with("HTTP/1.1 200"), "{head}");
    Export::read(&http::read_body(&mut stream, &head).unwrap()).unwrap()
}
