//! A rule of one of Calico's own policies.

use serde_json::json;
use serval_calico::{
    Direction, Protocol,
    rule::PortMatch,
    spec::{EntitySpec, RuleProtocol, RuleSpec},
};

use crate::{
    field::YamlField,
    findings::{
        ALL, API, API_AND_FROM_3_32, API_AND_FROM_3_33, API_BEFORE_3_33, CRDS_FROM_3_32, CRDS_FROM_3_33, FROM_3_32,
        FROM_3_33, ONLY_3_30, quoted,
    },
    syntax,
    yaml::YamlValue,
};

const ENDS: [&str; 2] = ["source", "destination"];

pub(super) fn rule(rule: YamlField<'_>, direction: Direction, is_global: bool) -> RuleSpec {
    rule.with("action ipVersion protocol notProtocol icmp notICMP source destination http metadata");
    let ip_version = rule.get("ipVersion").whole(4..=6);
    rule.get("ipVersion").refuse_if(ip_version == Some(5), ALL, "expected 4 or 6");
    let icmp = ["icmp", "notICMP"].map(|name| rule.get(name).with("type code"));
    let annotations = rule.get("metadata").with("annotations").get("annotations").annotations(API);
    let spec = RuleSpec {
        action: action(rule.get("action").required()),
        ip_version,
        protocol: ["protocol", "notProtocol"].map(|name| protocol(rule.get(name))),
        icmp_type: icmp.map(|icmp| icmp.get("type").whole(0..=254)),
        icmp_code: icmp.map(|icmp| icmp.get("code").whole(0..=255)),
        source: entity(rule.get("source")),
        destination: entity(rule.get("destination")),
        http: rule.get("http").json(),
        metadata: annotations.members().next().map(|_| json!({"annotations": annotations.json()})),
    };
    check_ports(rule, &spec);
    check_icmp(rule, &spec);
    check_families(rule, &spec);
    check_http(rule, &spec, direction);
    check_services(rule, direction, is_global);
    spec
}

/// Typha passes an action on in lower case, and renames only a `Pass` that is spelled so.
fn action(field: YamlField<'_>) -> String {
    field.one_of(&["Allow", "Deny", "Log", "Pass"], API_AND_FROM_3_32);
    field.text().into()
}

pub(super) fn protocol(field: YamlField<'_>) -> Option<RuleProtocol> {
    let YamlValue::Text(text) = field.value() else {
        return field.whole(1..=255).map(|number| RuleProtocol { protocol: Protocol(number), is_named: false });
    };
    let is_named = syntax::digits::<u8>(text).is_none();
    let Some(protocol) = text.parse::<Protocol>().ok().filter(|_| !text.starts_with('+')) else {
        field.refuse(format_args!(
            "{} is not TCP, UDP, SCTP, ICMP, ICMPv6, UDPLite or a number from 1 to 255",
            quoted(text)
        ));
        return None;
    };
    field.refuse_if(is_named && **text != protocol.to_string(), API, format_args!("it must be written as {protocol}"));
    Some(RuleProtocol { protocol, is_named })
}

/// Whether a protocol is given as a CRD's own checks expect it: by its exact name, or by a number without quotes.
fn is_exactly(field: YamlField<'_>, protocol: Protocol) -> bool {
    match field.value() {
        YamlValue::Text(text) => **text == protocol.to_string(),
        YamlValue::Number(number) => *number == f64::from(protocol.0),
        _ => false,
    }
}

fn entity(entity: YamlField<'_>) -> EntitySpec {
    entity.with("nets notNets ports notPorts selector notSelector namespaceSelector serviceAccounts services");
    let accounts = entity.get("serviceAccounts").with("names selector");
    let service = entity.get("services").with("name namespace");
    let nets = [("nets", FROM_3_32), ("notNets", FROM_3_33)];
    let account_names = accounts.get("names").distinct(FROM_3_32).items();
    let spec = EntitySpec {
        nets: nets.map(|(name, by)| {
            let nets = entity.get(name).distinct(by).at_most(256, FROM_3_33).items();
            nets.filter_map(|net| net.network(Some(API), Some(API))).collect()
        }),
        ports: ["ports", "notPorts"]
            .map(|name| entity.get(name).at_most(50, FROM_3_33).items().filter_map(port).collect()),
        selector: [
            local_selector(entity.get("selector")),
            entity.get("notSelector").at_most(1024, FROM_3_33).selector(),
        ]
        .map(Into::into),
        namespace_selector: entity.get("namespaceSelector").at_most(1024, FROM_3_33).selector().into(),
        // Typha would drop the whole test of a name with a quote in it.
        account_names: account_names
            .map(|name| name.text_that(|it| !it.contains('\''), ALL, "a name").into())
            .collect(),
        account_selector: accounts.get("selector").selector().into(),
        service_name: service.get("name").object_name(API).into(),
        service_namespace: service.get("namespace").object_name(API).into(),
    };
    let namespaces = spec.namespace_selector.replace([' ', '\t'], "");
    let is_combined = namespaces.contains("global(") && namespaces != "global()";
    entity.get("namespaceSelector").refuse_if(is_combined, API, "global() must stand alone");
    if service.is_set() {
        service.refuse_if(spec.service_name.is_empty(), API_AND_FROM_3_33, "it needs a name");
        for other in ["nets", "notNets", "selector", "notSelector", "namespaceSelector", "serviceAccounts"] {
            service.refuse_if(
                entity.get(other).is_filled(),
                API_AND_FROM_3_33,
                format_args!("it cannot go with {other}"),
            );
        }
    }
    spec
}

/// A selector in which `global()` has no meaning.
pub(super) fn local_selector<'a>(field: YamlField<'a>) -> &'a str {
    const MESSAGE: &str = "global() belongs only in the namespaceSelector of a rule";
    let text = field.at_most(1024, FROM_3_33).selector();
    field.refuse_if(
        text.contains("global("),
        if text.contains("global()") { API_AND_FROM_3_33 } else { FROM_3_33 },
        MESSAGE,
    );
    text
}

fn port(field: YamlField<'_>) -> Option<PortMatch> {
    let YamlValue::Text(text) = field.value() else {
        return field.whole(1..=u16::MAX).map(|port| PortMatch::Range(port..=port));
    };
    let (first, last) = text.split_once(':').unwrap_or((text, text));
    match syntax::digits::<u16>(first).zip(syntax::digits(last)) {
        Some((first, last)) if 0 < first && first <= last => Some(PortMatch::Range(first..=last)),
        _ if syntax::is_port_name(text) => Some(PortMatch::Named((**text).into())),
        _ => {
            let forms = "a port from 1 to 65535, a range such as 8000:8080, or the name of a port";
            field.refuse(format_args!("{} is not {forms}", quoted(text)));
            None
        }
    }
}

fn check_ports(rule: YamlField<'_>, spec: &RuleSpec) {
    let is_unreadable = rule.get("protocol").is_set() && spec.protocol[0].is_none();
    if is_unreadable || spec.protocol[0].is_some_and(|given| given.protocol.has_ports()) {
        return;
    }
    for (end, entity) in ENDS.into_iter().zip([&spec.source, &spec.destination]) {
        for (name, ports) in ["ports", "notPorts"].into_iter().zip(&entity.ports) {
            let are_named = spec.protocol[0].is_none() && ports.iter().all(|port| matches!(port, PortMatch::Named(_)));
            let by = if are_named { ONLY_3_30 } else { ALL };
            rule.get(end).get(name).refuse_if(!ports.is_empty(), by, "the rule needs the protocol TCP, UDP or SCTP");
        }
    }
}

fn check_icmp(rule: YamlField<'_>, spec: &RuleSpec) {
    for icmp in ["icmp", "notICMP"].map(|name| rule.get(name)) {
        icmp.refuse_if(
            icmp.get("code").is_set() && !icmp.get("type").is_set(),
            API_AND_FROM_3_32,
            "a code needs a type",
        );
    }
    let icmp = rule.get("icmp");
    if icmp.is_set() {
        let given = spec.protocol[0].filter(|given| given.protocol.is_icmp());
        let by = match given {
            None => Some(API_AND_FROM_3_33),
            Some(given) if !icmp.owner.is_api => {
                (!is_exactly(rule.get("protocol"), given.protocol)).then_some(CRDS_FROM_3_33)
            }
            Some(given) => (!given.is_named).then_some(API_BEFORE_3_33),
        };
        icmp.refuse_if(by.is_some(), by.unwrap_or(ALL), "the rule needs the protocol ICMP or ICMPv6");
    }
    for (name, given) in ["protocol", "notProtocol"].into_iter().zip(spec.protocol) {
        let Some(RuleProtocol { protocol, is_named }) = given.filter(|given| given.protocol.is_icmp()) else {
            continue;
        };
        let (field, version) = (rule.get(name), if protocol == Protocol::ICMP { 4 } else { 6 });
        let is_wrong =
            spec.ip_version.is_some_and(|own| own != version) && (field.owner.is_api || is_exactly(field, protocol));
        let by = if is_named { API_AND_FROM_3_33 } else { FROM_3_33 };
        field.refuse_if(is_wrong, by, format_args!("{protocol} needs the ipVersion {version}"));
    }
}

fn check_families(rule: YamlField<'_>, spec: &RuleSpec) {
    let mut is_ipv6 = spec.ip_version.map(|version| version == 6);
    for (end, entity) in ENDS.into_iter().zip([&spec.source, &spec.destination]) {
        for (name, nets) in ["nets", "notNets"].into_iter().zip(&entity.nets) {
            let is_mixed = nets.iter().any(|net| *is_ipv6.get_or_insert(net.addr().is_ipv6()) != net.addr().is_ipv6());
            rule.get(end).get(name).refuse_if(is_mixed, API, "one rule cannot be about both IPv4 and IPv6");
        }
        let leaves_nothing = entity.nets[1].iter().any(|net| net.prefix_len() == 0);
        rule.get(end).get("notNets").refuse_if(leaves_nothing, API, "it excludes every address");
    }
}

fn check_http(rule: YamlField<'_>, spec: &RuleSpec, direction: Direction) {
    let http = rule.get("http").with("methods paths");
    if !http.is_set() {
        return;
    }
    http.refuse_if(direction == Direction::Egress, API, "it belongs only in an ingress rule");
    http.refuse_if(spec.action != "Allow", API_AND_FROM_3_32, "it belongs only in a rule that allows");
    if let Some(given) = spec.protocol[0] {
        const MESSAGE: &str = "the rule needs the protocol TCP, or none";
        http.refuse_if(given.protocol != Protocol::TCP, API, MESSAGE);
        http.refuse_if(given.protocol == Protocol::TCP && !given.is_named, API_BEFORE_3_33, MESSAGE);
        http.refuse_if(!is_exactly(rule.get("protocol"), Protocol::TCP), CRDS_FROM_3_32, MESSAGE);
    }
    http.get("methods").distinct(API).at_most(20, FROM_3_32);
    for path in http.get("paths").at_most(20, FROM_3_32).items() {
        let is_path = |text: &str| text.starts_with('/') && !text.contains(['?', ' ', '#']);
        let read =
            |name| path.with("exact prefix").get(name).at_most(1024, FROM_3_32).text_that(is_path, API, "a path");
        path.refuse_if(read("exact").is_empty() == read("prefix").is_empty(), API, "each needs either exact or prefix");
    }
}

fn check_services(rule: YamlField<'_>, direction: Direction, is_global: bool) {
    let [source, destination] = ENDS.map(|end| rule.get(end).get("services"));
    let (far, near) = if direction == Direction::Ingress { (source, destination) } else { (destination, source) };
    near.refuse_if(near.is_set(), API, "it can name only an ingress rule's source or an egress rule's destination");
    let lacks_namespace = is_global && far.is_set() && !far.get("namespace").is_filled();
    far.refuse_if(lacks_namespace, API, "it needs a namespace in a global policy");
    let has_ports = ["ports", "notPorts"].into_iter().any(|name| rule.get("destination").get(name).is_filled());
    destination.refuse_if(destination.is_set() && has_ports, API_AND_FROM_3_32, "it cannot go with ports");
}
