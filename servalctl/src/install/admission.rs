//! The admission policies that refuse a GlobalNetworkPolicy or a HostEndpoint which Typha would discard.
//!
//! They refuse only what every supported Typha discards. Tiers and network sets have no policy, since Typha takes any:
//! it checks no label, and leaves out an address that it cannot read.
//!
//! The expressions use only what CEL has in Kubernetes 1.31, and never two opening braces in a row, which are Helm's.

use serde_json::{Value, json};
use serval_calico::api::METADATA_ANNOTATION;
use serval_k8s::{kinds, object::Object};

use super::rbac::CALICO;

/// Characters of a value that a message shows. The API server drops a message of over 5 KiB.
const MAX_SHOWN: usize = 400;
/// CEL has no loop, so parentheses are paired to this depth. Deeper ones are only counted.
const PAIRED_DEPTH: usize = 12;

const NAME: &str = r"'^[a-zA-Z0-9_.-]{1,128}$'";
/// JSON's tokens between braces. A pattern cannot check their order.
const JSON_OBJECT: &str = r#"r'^\s*(null|[{]("([^"\\]|\\.)*"|[-+.0-9eE]|true|false|null|[\[\]{}:,\s])*[}])\s*$'"#;
const PORT_NUMBER: &str = "0*[1-9][0-9]{0,4}";

/// One way to be invalid.
struct ValidityCheck {
    name: &'static str,
    /// A list with `[field, value]` for each place that is wrong.
    faults: String,
    complaint: &'static str,
}

pub fn objects() -> Vec<Object> {
    let policies = policy("serval-valid-policies", "globalnetworkpolicies", policy_variables(), policy_checks());
    let endpoints = policy("serval-valid-endpoints", "hostendpoints", Vec::new(), endpoint_checks());
    [policies, endpoints].concat()
}

/// Calico keeps a part of an object's metadata in this annotation, and skips the object unless it is JSON.
fn annotation_of(object: &str) -> String {
    format!("dyn({object}).metadata.?annotations[?'{METADATA_ANNOTATION}'].orValue('null')")
}

fn policy(name: &str, plural: &str, shared: Vec<(&str, String)>, mut checks: Vec<ValidityCheck>) -> [Object; 2] {
    checks.push(ValidityCheck {
        name: "badMetadata",
        faults: format!(
            "[{}].map(v, !v.matches({JSON_OBJECT}), ['{METADATA_ANNOTATION}', v])",
            annotation_of("object")
        ),
        complaint: "is not an object in JSON",
    });
    let spec = ("spec", "dyn(object).?spec.orValue({})".to_owned());
    let variables = [spec].into_iter().chain(shared).chain(checks.iter().map(|it| (it.name, it.faults.clone())));
    let variables = variables.map(|(name, expression)| json!({"name": name, "expression": expression}));
    let rule =
        json!({"apiGroups": CALICO, "apiVersions": ["*"], "operations": ["CREATE", "UPDATE"], "resources": [plural]});
    // An object that is invalid already can still lose a finalizer, or get an annotation.
    let is_new = format!(
        "oldObject == null || dyn(object).?spec.orValue({{}}) != dyn(oldObject).?spec.orValue({{}}) || {} != {}",
        annotation_of("object"),
        annotation_of("oldObject")
    );
    let policy = json!({
        // A check that cannot be made must not keep anybody from writing policy.
        "failurePolicy": "Ignore",
        "matchConstraints": {"resourceRules": [rule]},
        "matchConditions": [{"name": "the-spec-is-new", "expression": is_new}],
        "variables": Vec::from_iter(variables),
        "validations": Vec::from_iter(checks.iter().map(validation)),
    });
    with_binding(name, policy)
}

pub fn with_binding(name: &str, policy: Value) -> [Object; 2] {
    let binding = json!({"policyName": name, "validationActions": ["Deny"]});
    [(kinds::ADMISSION_POLICY, policy), (kinds::ADMISSION_BINDING, binding)]
        .map(|(kind, spec)| kind.named(name).object(&json!({"spec": spec})))
}

fn validation(ValidityCheck { name, complaint, .. }: &ValidityCheck) -> Value {
    let shown = format!("size(f[1]) > {MAX_SHOWN} ? f[1].substring(0, {MAX_SHOWN}) + '...' : f[1]");
    let text = format!("f[0] + ': ' + strings.quote({shown}) + ' {complaint}, so Typha would discard this object'");
    json!({
        "expression": format!("size(variables.{name}) == 0"),
        "messageExpression": format!("string([variables.{name}[0]].map(f, {text})[0])"),
    })
}

fn joined(lists: impl IntoIterator<Item = String>) -> String {
    Vec::from_iter(lists).join(" + ")
}

/// `[field, value]` for each of these fields of the `places` that is set. A place has its path in `at`, and itself in `it`.
fn values(places: &str, fields: &[&str]) -> String {
    joined(fields.iter().map(|field| {
        let optional = field.replace('.', ".?");
        format!(
            "variables.{places}.map(p, p.it.?{optional}.hasValue(), [string(p.at) + '.{field}', string(p.it.{field})])"
        )
    }))
}

fn policy_variables() -> Vec<(&'static str, String)> {
    let rules = ["ingress", "egress"]
        .map(|way| format!("variables.spec.?{way}.orValue([]).map(r, {{'at': dyn('spec.{way}[*]'), 'it': dyn(r)}})"));
    let ends = ["source", "destination"].map(|end| {
        let place = format!("{{'at': dyn(p.at + '.{end}'), 'it': dyn(p.it.{end}), 'rule': dyn(p.it)}}");
        format!("variables.rules.map(p, has(p.it.{end}), {place})")
    });
    // Typha puts `spec.selector` in parentheses once for each of these two that it can read, and ignores the others.
    let narrowing =
        "[variables.spec.?namespaceSelector.orValue(''), variables.spec.?serviceAccountSelector.orValue('')]";
    let forms = "[string(variables.spec.?selector.orValue(''))].map(s, s == '' ? [s, s, s] : [s, '(' + s + ')', '((' + s + '))'])[0]";
    let texts = "variables.forms + variables.narrowing + variables.selectors.map(f, f[1])";
    vec![
        ("rules", joined(rules)),
        ("ends", joined(ends)),
        ("selectors", values("ends", &["selector", "notSelector", "namespaceSelector", "serviceAccounts.selector"])),
        ("narrowing", format!("{narrowing}.map(s, string(s))")),
        ("forms", forms.to_owned()),
        ("unreadable", format!("({texts}).filter(s, !({}))", is_selector())),
    ]
}

/// Whether `s` is a selector. Apart from the pairing of its parentheses, that is a regular language.
fn is_selector() -> String {
    let (blanks, label, text) = (r"[ \t]*", r"[\w./-]", r#"("[^"]*"|'[^']*')"#);
    let comparison = format!(r"({blanks}[=!]=|[ \t]+(contains|(starts|ends){blanks}with)){blanks}{text}");
    let set = format!(r"[ \t]+(not{blanks})?in{blanks}\{{{blanks}({text}{blanks},{blanks})*({text}{blanks})?\}}");
    let test = format!(r"(has\({blanks}{label}+|(all|global)\(){blanks}\)|{label}+({comparison}|{set})");
    let tokens = format!(r"(s + '&&').matches(r'''^([ \t!(]*({test})[ \t)]*(&&|\|\|))+$''')");

    let bare = format!(r#"s.findAll(r'''{text}|[^"']+''').filter(t, !t.matches(r'''^["']''')).join(' ')"#);
    let unpaired = format!("b.findAll('[()]').join(){}", ".replace('()', '')".repeat(PAIRED_DEPTH));
    let may_pair = "u == '' || u.startsWith('(') && u.endsWith(')') && size(u.replace('(', '')) * 2 == size(u)";
    let is_sound = format!("!b.matches(r'{label}{{513}}') && [{unpaired}].all(u, {may_pair})");
    format!("s.matches(r'^{blanks}$') || {tokens} && [{bare}].all(b, {is_sound})")
}

/// `[field, port]` for the first port that `is_bad` in each list of ports. The port is `n`, and its rule is `p.rule`.
fn ports(is_bad: &str) -> String {
    let lists = ["ports", "notPorts"].map(|field| {
        let bad = format!("p.it.?{field}.orValue([]).map(n, string(n)).filter(n, {is_bad})");
        format!("variables.ends.map(p, [string(p.at) + '.{field}'] + {bad})")
    });
    format!("({}).filter(f, size(f) > 1)", joined(lists))
}

fn policy_checks() -> Vec<ValidityCheck> {
    let form = "variables.forms[size(variables.narrowing.filter(s, s != '' && !(s in variables.unreadable)))]";
    let own = format!("[['spec.selector', variables.forms[0]]].filter(f, {form} in variables.unreadable)");
    let of_rules = "variables.selectors.filter(f, f[1] in variables.unreadable)";
    // A blank selector that Typha joins with another ends up as empty parentheses.
    let accounts = "[p.it.?serviceAccounts.?names.orValue([])].all(l, l.all(n, !n.contains(\"'\")) && \
                    (size(l) > 0 || p.it.?serviceAccounts.?selector.orValue('') != ''))";
    let is_blank = r"p.it.?selector.orValue('').matches(r'^[ \t]+$')";
    let is_joined = format!("p.it.?namespaceSelector.orValue('') != '' || {accounts}");
    let blank = format!(
        "variables.ends.map(p, {is_blank} && ({is_joined}), [string(p.at) + '.selector', string(p.it.selector)])"
    );

    let protocol = "'^(tcp|udp|icmp|icmpv6|sctp|udplite|0*([1-9][0-9]?|1[0-9][0-9]|2[0-4][0-9]|25[0-5]))$'";
    let is_numbers = format!(
        "n.matches('^{PORT_NUMBER}(:{PORT_NUMBER})?$') && \
         [n.split(':').map(e, int(e))].all(e, e[0] <= e[size(e) - 1] && e[size(e) - 1] <= 65535)"
    );
    let is_name = "size(n) <= 15 && n.matches('^[a-z0-9]+(-[a-z0-9]+)*$') && n.matches('[a-z]')";
    // From Calico 3.32, a named port needs no protocol.
    let lacks_protocol = "has(p.rule.protocol) ? \
                          !string(p.rule.protocol).lowerAscii().matches('^(tcp|udp|sctp|0*(6|17|132))$') : \
                          !n.matches('[a-z]')";
    let outside =
        |fields, most: u8| format!("({}).filter(f, int(f[1]) < 0 || int(f[1]) > {most})", values("rules", fields));
    let hints = "[variables.spec.?performanceHints.orValue([]).map(h, string(h))]";
    vec![
        ValidityCheck {
            name: "badSelectors",
            faults: format!("{own} + {of_rules} + {blank}"),
            complaint: "is not a valid selector",
        },
        ValidityCheck {
            name: "badProtocols",
            faults: format!(
                "({}).filter(f, !f[1].lowerAscii().matches({protocol}))",
                values("rules", &["protocol", "notProtocol"])
            ),
            complaint: "is not TCP, UDP, SCTP, ICMP, ICMPv6, UDPLite or a number from 1 to 255",
        },
        ValidityCheck {
            name: "badPorts",
            faults: ports(&format!("!({is_numbers} || {is_name})")),
            complaint: "is not a port from 1 to 65535, a range such as 80:90, or the name of a port",
        },
        ValidityCheck {
            name: "strayPorts",
            faults: ports(lacks_protocol),
            complaint: "is in a rule whose protocol is not TCP, UDP or SCTP",
        },
        ValidityCheck {
            name: "badVersions",
            faults: format!("{}.filter(f, !(f[1] in ['4', '6']))", values("rules", &["ipVersion"])),
            complaint: "is not 4 or 6",
        },
        ValidityCheck {
            name: "badTypes",
            faults: outside(&["icmp.type", "notICMP.type"], 254),
            complaint: "is not from 0 to 254",
        },
        ValidityCheck {
            name: "badCodes",
            faults: outside(&["icmp.code", "notICMP.code"], 255),
            complaint: "is not from 0 to 255",
        },
        ValidityCheck {
            name: "badHints",
            faults: format!(
                "{hints}.map(l, size(l) > 1 || l.exists(h, h != 'AssumeNeededOnEveryNode'), ['spec.performanceHints', l.join(', ')])"
            ),
            complaint: "is not AssumeNeededOnEveryNode, given once",
        },
    ]
}

fn endpoint_checks() -> Vec<ValidityCheck> {
    let one = |field: &str, is_bad: &str| {
        format!("[string(variables.spec.?{field}.orValue(''))].map(v, {is_bad}, ['spec.{field}', v])")
    };
    let each = |list: &str, field: &str, is_bad: &str| {
        format!(
            "variables.spec.?{list}.orValue([]).map(i, string(i{field})).map(v, {is_bad}, ['spec.{list}[*]{field}', v])"
        )
    };
    let is_no_name = format!("!v.matches({NAME})");
    vec![
        ValidityCheck { name: "badNodes", faults: one("node", "v == ''"), complaint: "names no host" },
        ValidityCheck {
            name: "badInterfaces",
            faults: one("interfaceName", "!v.matches('^([*]|[a-zA-Z0-9_.-]{0,15})$')"),
            complaint: "is not * or the name of an interface, of up to 15 letters, digits, dots, dashes and underscores",
        },
        ValidityCheck {
            name: "badNames",
            faults: joined([each("profiles", "", &is_no_name), each("ports", ".name", &is_no_name)]),
            complaint: "is not a name of up to 128 letters, digits, dots, dashes and underscores",
        },
        ValidityCheck {
            name: "badProtocols",
            faults: each("ports", ".protocol", "!(v.lowerAscii() in ['tcp', 'udp', 'sctp'])"),
            complaint: "is not TCP, UDP or SCTP",
        },
        ValidityCheck {
            name: "badPorts",
            faults: each("ports", ".port", "int(v) < 1 || int(v) > 65535"),
            complaint: "is not a port from 1 to 65535",
        },
    ]
}

#[test]
fn no_expression_looks_like_one_of_helms() {
    assert!(!serde_json::to_string(&objects()).unwrap().contains("{{"));
}
