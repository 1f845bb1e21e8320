//! What selectors select, and what hands labels down to it.

use std::net::IpAddr;

use serval_calico::{
    Protocol,
    namespace::NAMESPACE_LABEL,
    spec::{self, HostEndpointSpec, PodSpec},
    value::NamedPort,
};
use sha1::{Digest, Sha1};

use super::rule::protocol;
use crate::{
    field::YamlField,
    findings::{ALL, API, API_AND_FROM_3_32, CheckedBy, FROM_3_32},
    object::{Conversion, FileObject},
    syntax,
    yaml::YamlValue,
};

/// Where Calico's network plugin notes the address of a pod, and where that of AWS does.
const ADDRESS_ANNOTATION: &str = "cni.projectcalico.org/podIP";
const AWS_ANNOTATION: &str = "vpc.amazonaws.com/pod-ips";

const POD_FIELDS: &str = "activeDeadlineSeconds affinity automountServiceAccountToken containers dnsConfig dnsPolicy \
    enableServiceLinks ephemeralContainers hostAliases hostIPC hostNetwork hostPID hostUsers hostname hostnameOverride \
    imagePullSecrets initContainers nodeName nodeSelector os overhead preemptionPolicy priority priorityClassName \
    readinessGates resourceClaims resources restartPolicy runtimeClassName schedulerName schedulingGates schedulingGroup \
    securityContext serviceAccount serviceAccountName setHostnameAsFQDN shareProcessNamespace subdomain \
    terminationGracePeriodSeconds tolerations topologySpreadConstraints volumes workloadRef";

pub(super) fn host_endpoint(object: &FileObject<'_>) -> Conversion {
    let spec = object.spec("node interfaceName expectedIPs profiles ports");
    let is_interface = |name: &str| name == "*" || syntax::is_made_of(name, "_.-", 15);
    let profile = |item| {
        YamlField::object_name(item, API);
        streamed_name(item)
    };
    let node = spec.get("node").required().at_most(253, FROM_3_32);
    node.object_name(API);
    let endpoint = HostEndpointSpec {
        node: node.text_that(|name| !name.contains(['/', '%']), ALL, "the name of a host"),
        interface: spec.get("interfaceName").text_that(
            is_interface,
            ALL,
            "* or an interface's name of up to 15 characters",
        ),
        addresses: spec.get("expectedIPs").distinct(FROM_3_32).items().filter_map(YamlField::address).collect(),
        profiles: spec.get("profiles").distinct(FROM_3_32).items().map(profile).collect(),
        ports: spec.get("ports").items().filter_map(host_port).collect(),
    };
    let is_nowhere = endpoint.interface.is_empty() && !spec.get("expectedIPs").is_filled();
    spec.refuse_if(is_nowhere, API_AND_FROM_3_32, "it needs an interfaceName or expectedIPs");
    Conversion::of([endpoint.entry(object.name, &object.labels)])
}

fn host_port(item: YamlField<'_>) -> Option<NamedPort> {
    port_name(item.with("name protocol port").get("name"), API);
    let name = streamed_name(item.get("name"));
    let port = item.get("port").required().whole(1..=u16::MAX);
    let given = protocol(item.get("protocol").required())?;
    item.get("protocol").refuse_if(!given.is_named || !given.protocol.has_ports(), ALL, "expected TCP, UDP or SCTP");
    Some(NamedPort { name: name.into(), protocol: given.protocol, port: port? })
}

/// A name that Typha passes on.
fn streamed_name<'a>(field: YamlField<'a>) -> &'a str {
    field.required().text_that(
        |name| syntax::is_made_of(name, "_.-", 128),
        ALL,
        "a name of up to 128 letters, digits, - _ and .",
    )
}

fn port_name<'a>(field: YamlField<'a>, by: CheckedBy) -> &'a str {
    field.text_that(syntax::is_port_name, by, "a port's name of up to 15 lower-case letters, digits and dashes")
}

pub(super) fn network_set(object: &FileObject<'_>) -> Conversion {
    let is_reserved = object.labels.contains_key(NAMESPACE_LABEL);
    object.metadata("labels").refuse_if(is_reserved, API, format_args!("only Calico may set {NAMESPACE_LABEL}"));
    let nets = object.spec("nets").get("nets").distinct(FROM_3_32).items();
    let nets = Vec::from_iter(nets.filter_map(|net| net.network(None, None)));
    Conversion::of([spec::network_set(object.namespace, object.name, &object.labels, &nets)])
}

pub(super) fn namespace(object: &FileObject<'_>) -> Conversion {
    object.spec("finalizers");
    Conversion::of(spec::namespace_profile(object.metadata("name").short_name(ALL), &object.labels))
}

pub(super) fn account(object: &FileObject<'_>) -> Conversion {
    Conversion::of(spec::account_profile(object.namespace, object.name, &object.labels))
}

pub(super) fn pod(object: &FileObject<'_>) -> Conversion {
    let (spec, status) = (object.spec(POD_FIELDS), object.root.get("status"));
    let accounts = ["serviceAccountName", "serviceAccount"].map(|name| spec.get(name).object_name(ALL));
    let containers = ["containers", "initContainers"].into_iter().flat_map(|name| spec.get(name).items());
    let digest = Sha1::digest(format!("{}.{}", object.namespace, object.name));
    let mut pod = PodSpec {
        node: spec.get("nodeName").object_name(ALL),
        interface: format!("cali{}", &String::from_iter(digest.iter().map(|byte| format!("{byte:02x}")))[..11]),
        account: accounts.into_iter().find(|name| !name.is_empty()).unwrap_or("default"),
        generate_name: object.metadata("generateName").text(),
        addresses: pod_addresses(status, object.metadata("annotations")),
        ports: containers.flat_map(|container| container.get("ports").items()).filter_map(pod_port).collect(),
    };
    // The network plugin empties its annotation when it takes the address of a pod that is being deleted.
    let is_emptied =
        |name| matches!(object.metadata("annotations").get(name).value(), YamlValue::Text(it) if it.is_empty());
    let is_gone = object.metadata("deletionTimestamp").is_set()
        && [ADDRESS_ANNOTATION, AWS_ANNOTATION].into_iter().any(is_emptied);
    if is_gone || spec.get("hostNetwork").flag() || ["Succeeded", "Failed"].contains(&status.get("phase").text()) {
        pod.addresses.clear();
    } else if pod.node.is_empty() || pod.addresses.is_empty() {
        object.root.note("it is skipped, because it lacks spec.nodeName or status.podIP");
        return Conversion::default();
    }
    let entry = pod.entry(object.namespace, object.name, &object.labels);
    Conversion { account: Some(pod.account.into()), ..Conversion::of([entry]) }
}

/// From the first place that has any.
fn pod_addresses(status: YamlField<'_>, annotations: YamlField<'_>) -> Vec<IpAddr> {
    let listed = status.get("podIPs").items().filter_map(|item| item.with("ip").get("ip").required().address());
    let annotated = |name| {
        let texts = annotations.get(name).text().split(',');
        texts.filter_map(syntax::network).map(|network| network.addr()).collect()
    };
    let places: [Vec<_>; 5] = [
        listed.collect(),
        status.get("podIP").address().into_iter().collect(),
        annotated("cni.projectcalico.org/podIPs"),
        annotated(ADDRESS_ANNOTATION),
        annotated(AWS_ANNOTATION),
    ];
    places.into_iter().find(|addresses| !addresses.is_empty()).unwrap_or_default()
}

fn pod_port(item: YamlField<'_>) -> Option<NamedPort> {
    let name = port_name(item.with("name containerPort protocol hostPort hostIP").get("name"), ALL);
    let protocol = item.get("protocol").one_of(&["TCP", "UDP", "SCTP"], ALL).parse().unwrap_or(Protocol::TCP);
    let port = item.get("containerPort").required().whole(1..=u16::MAX)?;
    (!name.is_empty()).then(|| NamedPort { name: name.into(), protocol, port })
}
