//! What root has opened on a host for a set time, whatever policy says.

use std::{
    fmt,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::Translation;

/// One break-glass, which stands or has lately ended.
///
/// An agent keeps to the limits. A reader must not count on that.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct BreakGlass {
    /// Tells it from the host's other ones.
    pub id: u32,
    #[serde(flatten)]
    pub opening: Opening,
    /// The user who opened it.
    pub by: String,
    /// In seconds since 1970, by the host's clock.
    pub began: u32,
    /// For how long it was opened.
    pub seconds: u32,
    /// `None` while it stands.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub end: Option<BreakGlassEnd>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum BreakGlassEnd {
    Expired,
    /// This user ended it early.
    By(String),
    /// The same was opened again, for another time.
    Replaced,
    /// After a boot, the agent could not tell how much of its time was left.
    InDoubt,
}

/// The connections that a break-glass allows.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct Opening {
    /// `None` is everything.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub port: Option<(PortProtocol, u16)>,
    /// `None` is anywhere.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub from: Option<IpNet>,
    /// Where the host's NAT rules send that port, as for a container's published one. The unspecified address stands
    /// for the host itself.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub targets: Vec<(IpAddr, u16)>,
}

/// A protocol whose ports a policy can match.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize, strum::Display, strum::EnumString)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "UPPERCASE", ascii_case_insensitive)]
#[repr(u8)]
pub enum PortProtocol {
    Tcp = 6,
    Udp = 17,
    Sctp = 132,
}

impl BreakGlass {
    pub const MAX_STANDING: usize = 8;
    /// With those that have ended.
    pub const MAX_LISTED: usize = 16;
    const MAX_USER_CHARS: usize = 32;

    pub fn is_standing(&self) -> bool {
        self.end.is_none()
    }

    /// Of those of `records` that stand.
    pub fn openings(records: &[Self]) -> Vec<Opening> {
        records.iter().filter(|it| it.is_standing()).take(Self::MAX_STANDING).map(|it| it.opening.clone()).collect()
    }

    /// A user's name, cut to its limit and to characters that need no escape in JSON or on a terminal.
    pub fn user(name: &str) -> String {
        let plain = |letter: char| if letter.is_ascii_graphic() && !"\"\\".contains(letter) { letter } else { '?' };
        name.chars().take(Self::MAX_USER_CHARS).map(plain).collect()
    }
}

impl Opening {
    pub const MAX_TARGETS: usize = 4;

    /// Whether both were asked for in the same words.
    pub fn is_same(&self, other: &Self) -> bool {
        (self.port, self.from) == (other.port, other.from)
    }

    /// Takes the targets from the host's NAT rules. A rule that leads to a range of ports gives none.
    pub fn follow(&mut self, translations: &[Translation]) {
        let target = |it: &Translation| {
            let (protocol, port) = self.port?;
            let applies = it.protocol.is_none_or(|number| number == protocol as u8)
                && it.ports.is_none_or(|(first, last)| (first..=last).contains(&port))
                && self.from.is_none_or(|from| from.addr().is_ipv6() == it.ipv6);
            let itself = if it.ipv6 { Ipv6Addr::UNSPECIFIED.into() } else { Ipv4Addr::UNSPECIFIED.into() };
            let (first, last) = it.to_ports.unwrap_or((port, port));
            (applies && first == last).then_some((it.to_address.unwrap_or(itself), first))
        };
        let targets = std::collections::BTreeSet::from_iter(translations.iter().filter_map(target));
        self.targets = targets.into_iter().take(Self::MAX_TARGETS).collect();
    }
}

/// Such as `TCP port 5432 from 192.0.2.0/24`.
impl fmt::Display for Opening {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.port {
            Some((protocol, port)) => write!(f, "{protocol} port {port}")?,
            None => f.write_str("everything")?,
        }
        self.from.map_or(Ok(()), |from| write!(f, " from {from}"))
    }
}

#[test]
fn an_opening_leads_only_where_a_nat_rule_sends_its_own_port() {
    let rule = |protocol, ports, last: u8, to_ports| Translation {
        protocol: Some(protocol),
        ports: Some(ports),
        to_address: Some([172, 17, 0, last].into()),
        to_ports,
        ..Translation::default()
    };
    let rules = [
        rule(6, (8080, 8080), 2, Some((80, 80))),
        rule(6, (8000, 9000), 3, None),
        rule(17, (8080, 8080), 4, Some((80, 80))),
        rule(6, (8081, 8081), 5, Some((80, 80))),
        rule(6, (8080, 8080), 6, Some((1, 65_535))),
    ];
    let targets = |from: Option<&str>| {
        let from = from.map(|text| text.parse().unwrap());
        let mut opening = Opening { port: Some((PortProtocol::Tcp, 8080)), from, targets: Vec::new() };
        opening.follow(&rules);
        opening.targets
    };
    assert_eq!(targets(None), [([172, 17, 0, 2].into(), 80), ([172, 17, 0, 3].into(), 8080)]);
    assert_eq!(targets(Some("2001:db8::/64")), []);
}
