//! An IPPool, which decides whether a pod's traffic to a host is masqueraded.

use serval_calico::{
    KeyFormat,
    spec::{Encapsulation, PoolSpec},
};

use crate::{
    field::YamlField,
    findings::{ALL, API_AND_FROM_3_32, API_AND_FROM_3_33, FROM_3_32, ONLY_3_30},
    object::{Conversion, FileObject},
    syntax,
};

pub(super) fn pool(object: &FileObject<'_>) -> Conversion {
    let spec = object.spec(
        "cidr ipipMode vxlanMode natOutgoing disabled disableBGPExport blockSize nodeSelector namespaceSelector \
         allowedUses assignmentMode",
    );
    let Some(cidr) = spec.get("cidr").required().network(Some(ALL), Some(API_AND_FROM_3_33)) else {
        return Conversion::default();
    };
    let mode = |name| match spec.get(name).one_of(&["Never", "Always", "CrossSubnet"], ALL) {
        "Always" => Encapsulation::Always,
        "CrossSubnet" => Encapsulation::CrossSubnet,
        _ => Encapsulation::Never,
    };
    let uses = spec.get("allowedUses").distinct(FROM_3_32).items();
    let is_manual = spec.get("assignmentMode").one_of(&["Automatic", "Manual"], ALL) == "Manual";
    let mut pool = PoolSpec {
        cidr,
        ipip: mode("ipipMode"),
        vxlan: mode("vxlanMode"),
        nat_outgoing: spec.get("natOutgoing").flag(),
        disabled: spec.get("disabled").flag(),
        disable_bgp_export: spec.get("disableBGPExport").flag(),
        assignment_mode: if is_manual { "Manual" } else { "Automatic" },
        allowed_uses: uses.map(|item| item.one_of(&["Workload", "Tunnel", "LoadBalancer"], ALL)).collect(),
    };
    if pool.allowed_uses.is_empty() && object.is_api() {
        pool.allowed_uses = vec!["Workload", "Tunnel"];
    }
    check_addresses(spec, &pool);
    check_uses(spec, &pool);
    Conversion {
        legacy_entries: Some(vec![pool.entry(KeyFormat::Legacy)]),
        ..Conversion::of([pool.entry(KeyFormat::Modern)])
    }
}

fn check_addresses(spec: YamlField<'_>, pool: &PoolSpec<'_>) {
    let (cidr, by, bits) = (spec.get("cidr"), API_AND_FROM_3_33, pool.cidr.max_prefix_len());
    let block = spec.get("blockSize").whole(0..=128).filter(|size| *size > 0).unwrap_or(bits - 6);
    let sizes = bits - 12..=bits;
    spec.get("blockSize").refuse_if(
        !sizes.contains(&block),
        by,
        format_args!("it must be from {} to {bits}", sizes.start()),
    );
    cidr.refuse_if(!pool.disabled && pool.cidr.prefix_len() > block, by, "it is smaller than one block");
    let mut link_local = ["169.254.0.0/16", "fe80::/10"].into_iter().filter_map(syntax::network);
    let overlaps = link_local.any(|net| net.contains(&pool.cidr) || pool.cidr.contains(&net));
    cidr.refuse_if(overlaps, by, "it overlaps the link-local addresses");
    let has_ipip = pool.ipip != Encapsulation::Never;
    spec.get("ipipMode").refuse_if(has_ipip && pool.cidr.addr().is_ipv6(), API_AND_FROM_3_32, "IPIP carries no IPv6");
    let has_both = has_ipip && pool.vxlan != Encapsulation::Never;
    spec.get("ipipMode").refuse_if(has_both, API_AND_FROM_3_32, "it cannot go with vxlanMode");
}

fn check_uses(spec: YamlField<'_>, pool: &PoolSpec<'_>) {
    let (uses, by) = (spec.get("allowedUses"), API_AND_FROM_3_33);
    let [nodes, namespaces] = ["nodeSelector", "namespaceSelector"].map(|name| spec.get(name));
    for selector in [nodes, namespaces] {
        selector.refuse_if(selector.selector().contains("global("), by, "it cannot have global()");
    }
    namespaces.refuse_if(namespaces.is_set(), ONLY_3_30, "there is no such field");
    namespaces.refuse_if(
        namespaces.is_filled() && pool.allowed_uses.contains(&"Tunnel"),
        by,
        "it cannot go with the use Tunnel",
    );
    if pool.allowed_uses.contains(&"LoadBalancer") {
        let is_tunnelled = [pool.ipip, pool.vxlan] != [Encapsulation::Never; 2];
        let has_other = pool.allowed_uses.iter().any(|other| *other != "LoadBalancer");
        uses.refuse_if(
            is_tunnelled || has_other,
            API_AND_FROM_3_32,
            "LoadBalancer goes with no other use, and no tunnel",
        );
        let is_limited = pool.disable_bgp_export || !["", "all()"].contains(&nodes.text());
        uses.refuse_if(is_limited, by, "LoadBalancer goes with no nodeSelector, and not with disableBGPExport");
    }
}
