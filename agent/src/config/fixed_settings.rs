//! The settings that keep Felix to the firewall.
//!
//! Felix assumes that it owns a cluster node, and a host inherits the cluster's FelixConfiguration. A variable beats
//! both Felix's default and the cluster's value.

pub const FIXED: &[(&str, &str)] = &[
    // With no Node, WireGuard makes Felix panic. While it is off, Felix deletes any device that has its name.
    ("FELIX_WIREGUARDENABLED", "false"),
    ("FELIX_WIREGUARDENABLEDV6", "false"),
    ("FELIX_WIREGUARDHOSTENCRYPTIONENABLED", "false"),
    ("FELIX_WIREGUARDINTERFACENAME", "wireguard.cali"),
    ("FELIX_WIREGUARDINTERFACENAMEV6", "wg-v6.cali"),
    // BPF mode starts a kube-proxy. The others load, or clear away, BPF programs and cgroup mounts.
    ("FELIX_BPFENABLED", "false"),
    ("FELIX_XDPENABLED", "false"),
    ("FELIX_SIDECARACCELERATIONENABLED", "false"),
    ("FELIX_DebugSkipCTLBCleanup", "true"),
    ("FELIX_USEINTERNALDATAPLANEDRIVER", "true"),
    ("FELIX_FEATUREDETECTOVERRIDE", "none"),
    // Felix would make the host a router, and delete the `ip rule`s that point at tables 1 and 2.
    ("FELIX_IPFORWARDING", "Disabled"),
    ("FELIX_ROUTESYNCDISABLED", "true"),
    ("FELIX_ROUTETABLERANGES", "2147483000-2147483009"),
    ("FELIX_PROGRAMCLUSTERROUTES", "Disabled"),
    ("FELIX_LOCALSUBNETL2REACHABILITY", "Disabled"),
    ("FELIX_AWSSRCDSTCHECK", "DoNothing"),
    // For an overlay pool Felix drops the host's own IPIP and VXLAN. IPv6 VXLAN has no switch, so it gets no port.
    ("FELIX_IPINIPENABLED", "false"),
    ("FELIX_VXLANENABLED", "false"),
    ("FELIX_VXLANPORT", "0"),
    ("FELIX_REQUIREMTUFILE", "false"),
    // The host's own containers may use addresses of the cluster's pools or services. No interface has this name.
    ("FELIX_IPTABLESNATOUTGOINGINTERFACEFILTER", "serval-none"),
    ("FELIX_SERVICELOOPPREVENTION", "Disabled"),
    ("FELIX_ISTIOAMBIENTMODE", "Disabled"),
    ("FELIX_NFTABLESFLOWTABLEOFFLOAD", "Disabled"),
    // Felix drops all traffic of an interface that it takes for a pod's, and leaves an excluded one open.
    ("FELIX_INTERFACEPREFIX", "cali"),
    ("FELIX_INTERFACEEXCLUDE", "kube-ipvs0"),
    // Policy comes before the host's own rules, so that its denials hold. What it allows still has to pass them.
    ("FELIX_CHAININSERTMODE", "insert"),
    ("FELIX_IPTABLESFILTERALLOWACTION", "RETURN"),
    ("FELIX_IPTABLESMANGLEALLOWACTION", "RETURN"),
    // Felix's failsafes would pass those rules. The agent adds policies instead.
    ("FELIX_FAILSAFEINBOUNDHOSTPORTS", "none"),
    ("FELIX_FAILSAFEOUTBOUNDHOSTPORTS", "none"),
    // Felix needs iptables in either mode, and panics in nftables mode on a host with no `nft` or an older one.
    ("FELIX_NFTABLESMODE", "Disabled"),
    // Felix would drop the packets of a flow that it sees in one direction alone, as a router may, with no policy.
    ("FELIX_DISABLECONNTRACKINVALIDCHECK", "true"),
    // How soon Felix puts back rules and sets that another program has flushed. The host is open until then.
    ("FELIX_IPTABLESREFRESHINTERVAL", "10"),
    ("FELIX_NFTABLESREFRESHINTERVAL", "10"),
    ("FELIX_IPSETSREFRESHINTERVAL", "10"),
    // Felix clears these bits of every packet's mark. Its default takes eight more, which VPNs use.
    ("FELIX_IPTABLESMARKMASK", "0xff000000"),
    ("FELIX_NFTABLESMARKMASK", "0xff000000"),
    // Ports, sockets and files that serve a cluster node's other parts, and reports that leave the host.
    ("FELIX_HEALTHENABLED", "false"),
    ("FELIX_PROMETHEUSMETRICSENABLED", "false"),
    ("FELIX_DEBUGPORT", "none"),
    ("FELIX_POLICYSYNCPATHPREFIX", "none"),
    ("FELIX_ENDPOINTSTATUSPATHPREFIX", "none"),
    ("FELIX_ENDPOINTREPORTINGENABLED", "false"),
    ("FELIX_USAGEREPORTINGENABLED", "false"),
    ("FELIX_FLOWLOGSGOLDMANESERVER", "none"),
    ("FELIX_FLOWLOGSLOCALREPORTER", "Disabled"),
];
