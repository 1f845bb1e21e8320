//! What can be said of a test on some packets, which are a single one for `explain` and a set for the exact analysis.

/// Some of the packets that are asked about. Where that is a single packet, `bool` says whether it is meant.
pub(crate) trait PacketSet: Clone + PartialEq {
    /// All of them, or none.
    fn whole(is_all: bool) -> Self;
    fn is_empty(&self) -> bool;
    fn intersection(&self, other: &Self) -> Self;
    fn complement(&self) -> Self;

    fn union(&self, other: &Self) -> Self {
        self.complement().difference(other).complement()
    }

    fn difference(&self, other: &Self) -> Self {
        self.intersection(&other.complement())
    }

    fn add(&mut self, other: &Self) {
        *self = self.union(other);
    }

    /// Takes out those that `other` has too, and returns them.
    fn take(&mut self, other: &Self) -> Self {
        let taken = self.intersection(other);
        if !taken.is_empty() {
            *self = self.difference(other);
        }
        taken
    }

    fn take_all(&mut self) -> Self {
        std::mem::replace(self, Self::whole(false))
    }
}

impl PacketSet for bool {
    fn whole(is_all: bool) -> Self {
        is_all
    }

    fn is_empty(&self) -> bool {
        !self
    }

    fn intersection(&self, other: &Self) -> Self {
        *self && *other
    }

    fn complement(&self) -> Self {
        !self
    }
}

/// What is not known, although a packet's way depends on it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, strum::Display)]
pub(crate) enum Doubt {
    #[strum(to_string = "it depends on a port that is not recorded")]
    Port,
    #[strum(to_string = "it depends on an address that is not recorded")]
    Address,
    #[strum(to_string = "it depends on a type of ICMP that is not recorded")]
    IcmpType,
    #[strum(to_string = "it depends on the interface")]
    Interface,
    #[strum(to_string = "two policies have the same order, and Felix's version decides which comes first")]
    Tie,
    #[strum(to_string = "no rule allows it out, so Felix may hold it to the rules for the host's own traffic")]
    Held,
    #[strum(
        to_string = "it has three or more long lists of ports and nets, and Felix's rules check only the first two"
    )]
    ThirdList,
}

impl Doubt {
    /// For one who has asked about a connection, and not for the reader of a flow.
    pub(crate) fn for_asker(self) -> String {
        match self {
            Self::Port => "it depends on the sender's port: give --source-port".to_owned(),
            Self::Address => "it depends on an address that no HostEndpoint lists in its expectedIPs".to_owned(),
            other => other.to_string(),
        }
    }
}

/// Which packets pass a test.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) struct Match<S = bool> {
    pub(crate) surely: S,
    /// The others that may, with the first of the doubts. The set is never empty.
    pub(crate) unsure: Option<(Doubt, S)>,
}

impl<S: PacketSet> From<S> for Match<S> {
    fn from(surely: S) -> Self {
        Self { surely, unsure: None }
    }
}

impl<S: PacketSet> std::ops::Not for Match<S> {
    type Output = Self;

    fn not(self) -> Self {
        Self { surely: self.possibly().complement(), unsure: self.unsure }
    }
}

impl Match {
    /// The same answer for each of some packets.
    pub(crate) fn for_each<S: PacketSet>(self) -> Match<S> {
        Match { surely: S::whole(self.surely), unsure: self.unsure.map(|(doubt, _)| (doubt, S::whole(true))) }
    }
}

impl<S: PacketSet> Match<S> {
    pub(crate) fn known(is_so: bool) -> Self {
        S::whole(is_so).into()
    }

    pub(crate) fn unknown(doubt: Doubt) -> Self {
        Self { surely: S::whole(false), unsure: Some((doubt, S::whole(true))) }
    }

    /// Whether certainly none passes.
    pub(crate) fn is_no(&self) -> bool {
        self.surely.is_empty() && self.unsure.is_none()
    }

    pub(crate) fn possibly(&self) -> S {
        self.unsure.as_ref().map_or_else(|| self.surely.clone(), |(_, unsure)| self.surely.union(unsure))
    }

    pub(crate) fn and(self, other: Self) -> Self {
        let surely = self.surely.intersection(&other.surely);
        let Some((doubt, _)) = self.unsure.as_ref().or(other.unsure.as_ref()) else { return surely.into() };
        let unsure = self.possibly().intersection(&other.possibly()).difference(&surely);
        Self { surely, unsure: (!unsure.is_empty()).then_some((*doubt, unsure)) }
    }

    pub(crate) fn all(tests: impl IntoIterator<Item = Self>) -> Self {
        let mut all = Self::known(true);
        for test in tests {
            all = all.and(test);
            if all.is_no() {
                break;
            }
        }
        all
    }

    pub(crate) fn any(tests: impl IntoIterator<Item = Self>) -> Self {
        !Self::all(tests.into_iter().map(|test| !test))
    }
}
