//! What the CRD refuses at apply. `servalctl render` must refuse the same, with no API server to ask.

use serde_json::{Value, json};
use serval_tests::{
    installed::{
        calico,
        world::{RESOURCE, World, repository, resource, text},
    },
    tools,
};

use crate::printing::render_offline;

fn refused() -> Vec<(Value, &'static str)> {
    let route = json!({"parentRefs": [{"name": "edge"}]});
    let mut cases = vec![
        (json!({"typhaEndpoint": "typha.example.com"}), "typhaEndpoint must be host:port"),
        (json!({"typhaEndpoint": "https://typha.example.com:5473"}), "typhaEndpoint must be host:port"),
        (json!({"typhaEndpoint": "typha.example.com:70000"}), "typhaEndpoint must be host:port"),
        (json!({"scaling": {"minReplicas": 3, "maxReplicas": 2}}), "minReplicas must not exceed maxReplicas"),
        (json!({"scaling": {"minReplicas": 0}}), "1"),
        (json!({"scaling": {"maxReplicas": 1001}}), "1000"),
        (json!({"scaling": {"hostsPerReplica": 0}}), "hostsPerReplica"),
        (json!({"scaling": {"settleSeconds": -1}}), "settleSeconds"),
        (json!({"scaling": {"minimum": 2}}), "spec.scaling.minimum"),
        (json!({"service": {"type": "ExternalName"}}), "ExternalName"),
        (json!({"service": {"externalTrafficPolicy": "Local"}}), "needs the type NodePort or LoadBalancer"),
        (json!({"service": {"type": "NodePort", "loadBalancerSourceRanges": []}}), "needs the type LoadBalancer"),
        (json!({"trustedProxies": {"proxyProtocol": ["10.0.0.1"]}}), "each such as 10.0.0.0/24"),
        (json!({"additionalNames": ["https://a.example.com"]}), "with no scheme and no port"),
        (json!({"unscopedHosts": ["a,b"]}), "unscopedHosts"),
        (json!({"seccompProfile": {"type": "Localhost"}}), "localhostProfile must be set"),
        (json!({"servingSecretName": "serval-key-pair"}), "that the controller writes"),
        (json!({"servingSecretName": "a,b=c"}), "a,b=c"),
        (json!({"logReceiver": {"url": "logs.example.com"}}), "logReceiver.url must be"),
        (json!({"logReceiver": {"url": "http://logs", "clientSecretName": "a"}}), "need an https:// url"),
        (json!({"endpoint": "https://192.0.2.1", "route": route}), "route needs a DNS name"),
        (json!({"route": {"parentRefs": []}}), "parentRefs"),
        (json!({"endpoint": "http://hosts.example.com"}), "https://"),
    ];
    for rest in ["a b", "a:0", "a:65536", "a/path", "user@a", "a..b", "999.1.1.1", "2001:db8::1", "[abc]", "a?b"] {
        cases.push((json!({"endpoint": format!("https://{rest}")}), "endpoint must be https://host[:port]"));
    }
    cases
}

#[needs::test(install)]
fn bad_input_is_refused_with_a_message() {
    let world = World::start("calico-system", &[], &[]);
    let create = |resource: &Value| {
        let path = "/apis/operator.tigera.io/v1/nonclusterhosts?dryRun=All&fieldValidation=Strict";
        let (code, answer) = world.try_send("POST", path, resource);
        if code == 201 { Ok(()) } else { Err(text(&answer["message"]).to_owned()) }
    };
    let typha = calico::operator_install(&world.ca);
    let render = |resource: &Value| render_offline([typha.clone(), vec![resource.clone()]].concat(), &[]).map(drop);

    let mut second = resource(json!({}));
    second["metadata"]["name"] = json!("second");
    let cases = refused().into_iter().map(|(spec, message)| (resource(spec), message));
    for (resource, message) in cases.chain([(second, "resource name must be 'tigera-secure'")]) {
        for verdict in [create(&resource), render(&resource)] {
            assert!(verdict.as_ref().is_err_and(|error| error.contains(message)), "{}: {verdict:?}", resource["spec"]);
        }
    }
    for (resources, message) in [
        (json!({"requests": {"memory": "2Gi"}, "limits": {"memory": "1Gi"}}), "must not exceed its limit"),
        (json!({"requests": {"cpu": "lots"}}), "must be a quantity"),
    ] {
        assert!(create(&resource(json!({"resources": resources}))).unwrap_err().contains(message));
    }

    for spec in [
        json!({"endpoint": "https://192.0.2.1:443", "typhaEndpoint": "198.51.100.7:5473"}),
        json!({"endpoint": "https://[2001:db8::1]:8443", "typhaEndpoint": "[2001:db8::2]:5473"}),
        json!({"endpoint": "https://Hosts.Example.com/", "typhaEndpoint": ""}),
        json!({"scaling": {"minReplicas": 2, "maxReplicas": 2}, "logReceiver": {"url": "http://logs:9880/in"}}),
        json!({"resources": {"requests": {"cpu": "500m"}, "limits": {"cpu": 1}}}),
    ] {
        let resource = resource(spec);
        assert_eq!((create(&resource), render(&resource)), (Ok(()), Ok(())), "{}", resource["spec"]);
    }
    let explained =
        world.get("/apis/apiextensions.k8s.io/v1/customresourcedefinitions/nonclusterhosts.operator.tigera.io");
    assert!(text(&spec_schema(&explained)["properties"]["typhaEndpoint"]["description"]).starts_with("Deprecated"));
}

fn spec_schema(crd: &Value) -> &Value {
    &crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["spec"]
}

#[needs::test(install, crds)]
fn the_crd_keeps_upstreams_fields_and_can_replace_upstreams() {
    let upstream = tools::data("upstream-nonclusterhost-crd.yaml");
    let world = World::operator();
    let name = "crd/nonclusterhosts.operator.tigera.io";
    let ours = world.cluster.get(&[name]).unwrap();
    world.cluster.kubectl(&["delete", name]).unwrap();
    world.cluster.install_crds(&upstream).unwrap();
    let theirs = world.cluster.get(&[name]).unwrap();
    assert_eq!((&ours["spec"]["names"], &ours["spec"]["scope"]), (&theirs["spec"]["names"], &theirs["spec"]["scope"]));
    assert_eq!(spec_schema(&ours)["required"], spec_schema(&theirs)["required"]);
    for (field, schema) in spec_schema(&theirs)["properties"].as_object().unwrap() {
        for keyword in ["type", "pattern"] {
            assert_eq!(spec_schema(&ours)["properties"][field][keyword], schema[keyword]);
        }
    }

    // Upstream's CRD admits an endpoint that ours would not.
    world.declare(json!({"endpoint": "https://hosts.example.com/path"}));
    let install = repository().join("manifests/install.yaml");
    world.cluster.kubectl(&["apply", "-f", install.to_str().unwrap()]).unwrap();
    let _controller = world.controller();
    world.degraded("ResourceValidationError", "endpoint must be https://host[:port]");
    world.send("PATCH", RESOURCE, json!({"spec": {"endpoint": "https://hosts.example.com"}}));
    world.healthy();
}
