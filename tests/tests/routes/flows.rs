//! Who may read flows, and who may speak for a host.

use serval_tests::{
    flow_hosts::{answer_with, dated, join, reader, request, survey},
    site::Site,
};

/// `enrolled` is the token of `web`. Another test lends its cluster, which takes longer to start than all of this.
pub fn only_the_flow_reader_reads_flows_and_an_enrolled_host_speaks_only_for_itself(site: &Site, enrolled: &str) {
    let gateway = site.gateway().start();
    let _link = gateway.typha().serve(&[("/calico/v1/Ready", "true")]);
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
}
