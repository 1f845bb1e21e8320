//! The settings of a FelixConfiguration on which a verdict depends.

use serval_calico::{
    api::CONFIG_ANNOTATION_PREFIX,
    failsafe::{self, Failsafe},
    key,
};

use crate::{
    field::YamlField,
    findings::ALL,
    object::{Conversion, FileObject},
};

/// The fields of every supported version.
const FIELDS: &str = include_str!("felix_fields.txt");

/// A field, its setting, and how its value is spelled there.
type JudgedSetting = (&'static str, &'static str, fn(YamlField<'_>) -> String);

const JUDGED: [JudgedSetting; 5] = [
    ("failsafeInboundHostPorts", failsafe::SETTINGS[0], failsafes),
    ("failsafeOutboundHostPorts", failsafe::SETTINGS[1], failsafes),
    ("disableConntrackInvalidCheck", "DisableConntrackInvalidCheck", |field| field.flag().to_string()),
    ("natOutgoingAddress", "NATOutgoingAddress", |field| field.text().into()),
    ("natOutgoingExclusions", "NATOutgoingExclusions", |field| {
        field.one_of(&["IPPoolsOnly", "IPPoolsAndHostIPs"], ALL).into()
    }),
];

pub(super) fn configuration(object: &FileObject<'_>) -> Conversion {
    let spec = object.spec(FIELDS);
    if spec.members().any(|(name, _)| JUDGED.iter().all(|(judged, ..)| *judged != name)) {
        object.root.note(format_args!("only these fields are judged: {}", JUDGED.map(|(name, ..)| name).join(", ")));
    }
    let host = object.name.strip_prefix("node.");
    let entries = JUDGED.map(|(name, setting, spell)| {
        let is_its = |(name, _): &(&str, _)| name.strip_prefix(CONFIG_ANNOTATION_PREFIX) == Some(setting);
        let annotated = object.metadata("annotations").members().find(is_its).map(|(_, value)| value.text().into());
        let written = Some(spec.get(name)).filter(|field| field.is_set()).map(spell);
        (key::setting(host, setting), annotated.or(written).unwrap_or_default())
    });
    if host.is_some() || object.name == "default" {
        return Conversion::of(entries);
    }
    let matters = entries.iter().any(|(_, value)| !value.is_empty());
    object.metadata("name").refuse_if(
        matters,
        ALL,
        "its settings can be judged only under the name default or node.HOST",
    );
    Conversion::default()
}

fn failsafes(field: YamlField<'_>) -> String {
    let entry = |item: YamlField<'_>| {
        let protocol = item.with("protocol port net").get("protocol").required().text().to_lowercase();
        let port = item.get("port").required().whole::<u16>(0..=u16::MAX).unwrap_or_default();
        let entry = failsafe::entry(&protocol, item.get("net").text(), port);
        let is_wrong = !protocol.is_empty() && Failsafe::parse(&entry).is_none();
        item.refuse_if(is_wrong, ALL, "Felix starts only if the protocol is TCP or UDP, and the net is a network");
        entry
    };
    let entries = Vec::from_iter(field.items().map(entry));
    if entries.is_empty() { "none".into() } else { entries.join(",") }
}
