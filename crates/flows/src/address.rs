//! Which addresses are the internet's, and the ranges that hold several.

use std::sync::LazyLock;

use ipnet::IpNet;

/// Ranges that the internet does not route.
static PRIVATE: LazyLock<Vec<IpNet>> = LazyLock::new(|| {
    let ranges = "10.0.0.0/8 172.16.0.0/12 192.168.0.0/16 100.64.0.0/10 169.254.0.0/16 127.0.0.0/8 0.0.0.0/8 224.0.0.0/3 \
                  192.0.2.0/24 198.51.100.0/24 203.0.113.0/24 198.18.0.0/15 ::/3 8000::/1 2001:db8::/32";
    ranges.split_whitespace().map(|range| range.parse().expect("these are ranges")).collect()
});
/// A site's IPv6 addresses are routable, and share this many bits.
const SITE_BITS: u8 = 48;

/// Whether one end of a flow may be anybody on the internet, as seen from the `other` end.
pub fn is_public(end: IpNet, other: IpNet) -> bool {
    let is_on_site =
        end.addr().is_ipv6() && other.prefix_len() >= SITE_BITS && widened(other, SITE_BITS).contains(&end);
    !is_on_site && !PRIVATE.iter().any(|range| range.contains(&end))
}

pub fn is_one_address(network: IpNet) -> bool {
    network.prefix_len() == network.max_prefix_len()
}

/// The range around `network` with a prefix of at most `bits`.
pub fn widened(network: IpNet, bits: u8) -> IpNet {
    IpNet::new(network.addr(), bits.min(network.prefix_len())).map_or(network, |wide| wide.trunc())
}

/// The narrowest range that holds two of one IP version.
pub fn hull(mut one: IpNet, other: IpNet) -> IpNet {
    while !one.contains(&other)
        && let Some(wider) = one.supernet()
    {
        one = wider;
    }
    one
}
