//! What Serval makes of a file equals what real Typha streams for it, and Serval refuses what Calico refuses.

mod case;
mod examples;
mod lab;
mod oddities;
mod seeded;

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;
use serval_calico::Key;
use serval_objects::{FileErrors, ObjectFiles};
use serval_tests::installed::calico::{V1, V3};

use self::{
    case::Case,
    lab::{Lab, Stream},
};
use crate::api_server::CalicoApiServer;

/// What Serval refuses although a CRD takes it, because Typha would then silently leave out a part of the object.
const STRICTER_THAN_CRDS: [&str; 2] = ["expected a network", "expected an IP address"];
/// Once such an object is in a CRD, Typha can read no object of its kind.
const UNDECODABLE: [&str; 3] = ["<", "from 1 to 65535, and found 7", "\"90:80\""];

macro_rules! cases {
    ($($(#[$slow:meta])? $name:ident: $version:literal $group:ident;)*) => {$(
        #[needs::test(calico, examples)]
        $(#[$slow])?
        fn $name() {
            compare($version, $group)
        }
    )*};
}

cases! {
    crds_of_3_30: "3.30" V1;
    crds_of_3_32: "3.32" V1;
    crds_of_3_33: "3.33" V1;
    #[ignore = "it needs Calico's API server in CALICO_BIN"] api_server_of_3_30: "3.30" V3;
    #[ignore = "it needs Calico's API server in CALICO_BIN"] api_server_of_3_32: "3.32" V3;
    api_server_of_3_33: "3.33" V3;
}

fn compare(version: &'static str, group: &'static str) {
    let examples = examples::find(group);
    let cases = [seeded::cases(group), oddities::cases(group), examples.clone()].concat();
    let lab = Lab::start(version, (group == V3).then(|| CalicoApiServer::new(version)));
    let empty = lab.stream();
    for (key, value) in ObjectFiles::default().alone_in(version.parse().unwrap()).unwrap().entries() {
        let key = str::from_utf8(key).unwrap();
        assert_eq!(comparable(key, str::from_utf8(value).unwrap()), comparable(key, &empty[key]), "{key}");
    }
    lab.found(&cases);
    let before = lab.stream();

    let ours = cases.into_iter().map(|case| (made_of(&case, &before), case));
    let is_undecodable = |errors: &FileErrors| {
        let about_ports = errors.0.iter().filter(|error| error.message.contains("orts: "));
        about_ports.flat_map(|error| UNDECODABLE.map(|part| error.message.contains(part))).any(|has| has)
    };
    let (ours, cases): (Vec<_>, Vec<_>) =
        ours.filter(|(ours, _)| group == V3 || !ours.as_ref().is_err_and(is_undecodable)).unzip();
    let answers = lab.create(&cases);
    let after = lab.stream();

    let (mut differences, mut counts) = (Vec::new(), BTreeMap::<_, usize>::new());
    for ((case, ours), answer) in cases.iter().zip(ours).zip(answers) {
        let theirs = after.iter().filter(|(key, _)| key.contains(&case.mark) && !is_default_setting(key, case));
        let theirs = BTreeMap::from_iter(theirs.map(|(key, value)| (key.clone(), comparable(key, value))));
        let is_stricter = |errors: &FileErrors| {
            group == V1 && errors.0.iter().all(|it| STRICTER_THAN_CRDS.iter().any(|part| it.message.contains(part)))
        };
        let outcome = match &ours {
            Ok(ours) if answer.is_ok() && *ours == theirs => "equal",
            Err(_) if answer.is_err() => "refused",
            Err(_) if theirs.is_empty() && !case.text.contains("Delete") => "discarded",
            Err(errors) if is_stricter(errors) => "stricter",
            _ => {
                let [ours, theirs] = [ours.clone().map_err(|it| it.to_string()), answer.clone().map(|()| theirs)];
                let show = |side: Result<_, String>| {
                    side.map_or_else(|error| error, |keys| serde_json::json!(keys).to_string())
                };
                differences.push(format!("{}\n  Serval: {}\n  Calico: {}", case.text, show(ours), show(theirs)));
                "different"
            }
        };
        *counts.entry((case.source, outcome)).or_default() += 1;
        if ours.is_err() && answer.is_ok() {
            lab.delete(case);
        }
    }
    println!("Calico {version}, {group}: {counts:?}");

    // What kubectl prints of the cluster changes nothing in it.
    for dump in BTreeSet::from([V1, group]).into_iter().map(|group| lab.dump(group)) {
        match ObjectFiles::parse("dump.yaml", &dump).and_then(|files| files.over(entries(&after), false)) {
            Ok(overlay) => {
                assert!(overlay.origins().len() > 200);
                differences
                    .extend(overlay.changed_keys().map(|key| format!("the dump changes {}", key.escape_ascii())));
            }
            Err(errors) => differences.push(errors.to_string()),
        }
    }
    assert!(differences.is_empty(), "{}", differences.join("\n\n"));
    for (source, outcome, least) in [("seeded", "equal", 100), ("odd", "refused", 10), ("example", "equal", 50)] {
        assert!(counts[&(source, outcome)] >= least, "too few {source} objects are {outcome}");
    }
}

/// A CRD fills in some of Felix's settings, on which no verdict depends.
fn is_default_setting(key: &str, case: &Case) -> bool {
    matches!(Key::parse(key.as_bytes()), Key::HostSetting { name, .. } if !case.text.to_lowercase().contains(&name.to_lowercase()))
}

fn entries(stream: &Stream) -> impl Iterator<Item = (&[u8], &[u8])> {
    stream.iter().map(|(key, value)| (key.as_bytes(), value.as_bytes()))
}

/// The keys that Serval makes of one object.
fn made_of(case: &Case, store: &Stream) -> Result<BTreeMap<String, Value>, FileErrors> {
    let overlay = ObjectFiles::parse("case.yaml", &case.text)?.over(entries(store), false)?;
    let own = overlay.entries().filter(|(key, _)| overlay.origin(key).is_some());
    let texts = own.map(|(key, value)| (str::from_utf8(key).unwrap(), str::from_utf8(value).unwrap()));
    Ok(texts.map(|(key, value)| (key.into(), comparable(key, value))).collect())
}

/// A profile's resource also has a uid and a time, and a second copy of its rules.
fn comparable(key: &str, value: &str) -> Value {
    let value = serde_json::from_str(value).unwrap_or_else(|_| Value::from(value));
    if let Key::ProfileLabels(_) = Key::parse(key.as_bytes()) { value["spec"]["labelsToApply"].clone() } else { value }
}
