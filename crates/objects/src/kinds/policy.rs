//! Calico's own policies, staged or not, and their tiers.

use serval_calico::{
    CalicoVersion, Direction, KeyFormat, PolicyName,
    key::without_default_tier,
    policy::NEEDED_EVERYWHERE,
    spec::{self, PolicySpec},
};

use super::rule::{local_selector, rule};
use crate::{
    field::YamlField,
    findings::{
        ALL, API, API_AND_FROM_3_32, API_OF_3_30, CRDS_FROM_3_32, CRDS_FROM_3_33, CheckedBy, FROM_3_32, FROM_3_33,
    },
    object::{Conversion, FileObject},
};

/// Each direction with its name among the types, and the field of its rules.
pub(super) const DIRECTIONS: [(Direction, &str, &str); 2] =
    [(Direction::Ingress, "Ingress", "ingress"), (Direction::Egress, "Egress", "egress")];

pub(super) fn policy(object: &FileObject<'_>) -> Conversion {
    let faults = object.root.owner.findings.count();
    let is_global = object.namespace.is_empty();
    let mut known = String::from("tier order selector serviceAccountSelector types ingress egress performanceHints");
    known += if is_global { " namespaceSelector doNotTrack preDNAT applyOnForward" } else { "" };
    let (spec, staged_action) = staged_spec(object, &known, "tier types");
    let rules = DIRECTIONS.map(|(.., name)| Vec::from_iter(spec.get(name).at_most(1024, FROM_3_33).items()));
    let hints = spec.get("performanceHints").distinct(ALL).items();
    let mut policy = PolicySpec {
        staged_action,
        tier: Some(spec.get("tier").object_name(API)).filter(|name| !name.is_empty()).unwrap_or("default"),
        order: spec.get("order").number(),
        selector: local_selector(spec.get("selector")),
        namespace_selector: local_selector(spec.get("namespaceSelector")),
        account_selector: local_selector(spec.get("serviceAccountSelector")),
        rules: DIRECTIONS.map(|(way, ..)| rules[way as usize].iter().map(|it| rule(*it, way, is_global)).collect()),
        types: types(as_set(spec.get("types"), API_AND_FROM_3_32), API_AND_FROM_3_32),
        untracked: spec.get("doNotTrack").flag(),
        pre_dnat: spec.get("preDNAT").flag(),
        apply_on_forward: spec.get("applyOnForward").flag(),
        performance_hints: hints.map(|hint| hint.one_of(&[NEEDED_EVERYWHERE], ALL)).collect(),
    };
    check_stage(spec, &policy);
    check_name(object, policy.tier);
    // Nothing fills in the types for the CRDs' group, and Felix then takes both.
    if policy.types.is_empty() && object.is_api() {
        let has_rules = |direction: &Direction| !policy.rules[*direction as usize].is_empty();
        policy.types = [Direction::Ingress, Direction::Egress].into_iter().filter(has_rules).collect();
        policy.types.extend(policy.types.is_empty().then_some(Direction::Ingress));
    }
    let is_prefixed = object.is_api() && !object.name.contains('.');
    let legacy_name = if is_prefixed { format!("default.{}", object.name) } else { object.name.into() };
    let lines = rules.map(|rules| rules.iter().map(|rule| rule.line).collect());
    Conversion { tier: Some(policy.tier.into()), ..converted(object, &policy, legacy_name, lines, faults) }
}

/// The spec, and the action of a staged policy. A staged deletion may have only the fields in `with_deletion`.
pub(super) fn staged_spec<'a>(
    object: &FileObject<'a>,
    known: &str,
    with_deletion: &str,
) -> (YamlField<'a>, Option<&'static str>) {
    if !object.kind.starts_with("Staged") {
        return (object.spec(known), None);
    }
    let spec = object.spec(&format!("{known} stagedAction"));
    let action = spec.get("stagedAction").one_of(&["Set", "Delete", "Learn", "Ignore"], ALL);
    for (name, member) in spec.members().filter(|(name, _)| action == "Delete" && *name != "stagedAction") {
        // Calico's API server prints an empty podSelector.
        let is_filled = if name == "podSelector" { member.members().next().is_some() } else { member.is_filled() };
        let is_wrong = is_filled && !with_deletion.split(' ').any(|allowed| allowed == name);
        member.refuse_if(is_wrong, API, format_args!("a staged deletion can have no {name}"));
    }
    (spec, Some(action))
}

/// A list of types as a CRD wants it: not empty, and with none twice.
pub(super) fn as_set(field: YamlField<'_>, distinct: CheckedBy) -> YamlField<'_> {
    field.refuse_if(field.is_set() && !field.is_filled(), CRDS_FROM_3_32, "the list is empty");
    field.distinct(distinct)
}

/// `exact` says who minds the case of their letters.
pub(super) fn types(field: YamlField<'_>, exact: CheckedBy) -> Vec<Direction> {
    let direction = |item: YamlField<'_>| {
        let name = item.one_of(&DIRECTIONS.map(|(_, name, _)| name), exact);
        DIRECTIONS.into_iter().find(|(_, own, _)| *own == name).map(|(direction, ..)| direction)
    };
    field.items().filter_map(direction).collect()
}

/// `faults` is how many faults there were before this object.
pub(super) fn converted(
    object: &FileObject<'_>,
    policy: &PolicySpec<'_>,
    legacy_name: String,
    rule_lines: [Vec<u32>; 2],
    faults: usize,
) -> Conversion {
    let kind = object.kind.trim_start_matches("Staged").into();
    let name = PolicyName { kind, namespace: object.namespace.into(), name: object.name.into() };
    let legacy = policy.entry(&PolicyName { name: legacy_name, ..name.clone() }, KeyFormat::Legacy);
    match legacy.and_then(|legacy| Ok((policy.entry(&name, KeyFormat::Modern)?, legacy))) {
        Ok((modern, legacy)) => Conversion {
            legacy_entries: Some(vec![legacy]),
            rule_lines,
            deletion: (policy.staged_action == Some("Delete")).then_some(name),
            ..Conversion::of([modern])
        },
        Err(error) => {
            let is_news = object.root.owner.findings.count() == faults;
            let message = format_args!("its selectors cannot be joined with those of namespaces and accounts: {error}");
            object.root.get("spec").refuse_if(is_news, ALL, message);
            Conversion::default()
        }
    }
}

fn check_stage(spec: YamlField<'_>, policy: &PolicySpec<'_>) {
    let (pre_dnat, by) = (spec.get("preDNAT"), API_AND_FROM_3_32);
    let has_egress = policy.types.contains(&Direction::Egress) || spec.get("egress").is_filled();
    pre_dnat.refuse_if(policy.pre_dnat && policy.untracked, by, "it cannot go with doNotTrack");
    pre_dnat.refuse_if(policy.pre_dnat && has_egress, by, "it cannot go with egress");
    for (field, is_on) in [(pre_dnat, policy.pre_dnat), (spec.get("doNotTrack"), policy.untracked)] {
        field.refuse_if(is_on && !policy.apply_on_forward, by, "it needs applyOnForward: true");
    }
}

fn check_name(object: &FileObject<'_>, tier: &str) {
    let (field, name) = (object.metadata("name"), object.name);
    if !object.namespace.is_empty() && ["knp.default.", "ossg.default."].iter().any(|start| name.starts_with(start)) {
        return;
    }
    field.refuse_if(name.matches('.').count() > 1, API, "a policy's name can have only one dot");
    let own = if tier == "default" { Some(without_default_tier(name)) } else { name.strip_prefix(&format!("{tier}.")) };
    let is_in_tier = own.is_some_and(|own| !own.contains('.'));
    field.refuse_if(!is_in_tier, API_OF_3_30, format_args!("it must start with its tier, as in {tier}.NAME"));
}

pub(super) fn tier(object: &FileObject<'_>) -> Conversion {
    object.metadata("name").short_name(API);
    let spec = object.spec("order defaultAction");
    spec.refuse_if(!spec.is_set(), CRDS_FROM_3_32, "it is required");
    let (order, action) = (spec.get("order"), spec.get("defaultAction"));
    let passes = action.one_of(&["Deny", "Pass"], ALL) == "Pass";
    for (version, by) in [(CalicoVersion::V3_30, API_OF_3_30), (CalicoVersion::V3_32, FROM_3_32)] {
        let Some((_, fixed, must_pass)) = version.tiers().into_iter().find(|(name, ..)| *name == object.name) else {
            continue;
        };
        let message = format!("that of this tier must be {fixed}");
        // The API server gives a tier without an order that of the default tier.
        order.refuse_if(object.is_api() && order.number().unwrap_or(1e6) != fixed, by, &message);
        if version == CalicoVersion::V3_32 {
            order.refuse_if(order.number() != Some(fixed), CRDS_FROM_3_33, message);
            let wanted = if must_pass { "Pass" } else { "Deny" };
            action.refuse_if(passes != must_pass, by, format_args!("that of this tier must be {wanted}"));
        }
    }
    Conversion::of([spec::tier(object.name, order.number(), passes)])
}
