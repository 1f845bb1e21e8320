//! The reasons why a host is not enforcing the cluster's policy.

use strum::{IntoStaticStr, VariantArray};

/// One such reason. They are declared with the gravest first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, IntoStaticStr, VariantArray)]
pub enum Fault {
    /// The agent has no policy that it may give to Felix.
    NoPolicy,
    /// Calico's datastore is locked or not initialised, and Felix waits for it.
    DatastoreNotReady,
    /// No HostEndpoint has the host's name as its node. A host that had one keeps its rules.
    NoHostEndpoint,
    /// One of Felix's settings needs the whole stream, and the gateway sends the host's scope.
    ScopeTooNarrow,
    /// A HostEndpoint matches none of the host's interfaces.
    InterfaceMissing,
    /// The host has none of the programs with which Felix writes a firewall.
    NoFirewallTools,
    /// Felix exits again and again.
    FelixRestarting,
    /// No Felix is connected to the agent.
    FelixDown,
    /// Felix is connected, but has not taken all that there is for it.
    FelixBehind,
    /// The kernel lacks Felix's rules, or packets get past them.
    RulesMissing,
    /// Felix has rules in two back ends, of which only one follows policy.
    SecondBackend,
    /// Felix has been given a change, and has not written it into the kernel.
    RulesOutdated,
    /// A HostEndpoint lists an address that is on an interface which no HostEndpoint covers.
    AddressUncovered,
    /// What reads the kernel's rules is down.
    Unchecked,
    /// Root has opened a port or everything for a set time, whatever policy says.
    BreakGlass,
    /// A HostEndpoint expects an address that the host does not have.
    AddressMissing,
    /// A HostEndpoint has no effect, because another one has its interface.
    EndpointShadowed,
    /// Felix runs with other settings than it should have.
    SettingsOutdated,
    /// Another machine is connected with this host's credential, and so gets the same policy and endpoint.
    SharedCredential,
    /// A newer agent reported a fault that has no name here.
    Other,
}

impl Fault {
    pub const ALL: &[Self] = Self::VARIANTS;

    /// Its name on the wire, in metrics and in listings.
    pub fn name(self) -> &'static str {
        self.into()
    }

    /// The fault with this name on the wire.
    pub fn named(name: &[u8]) -> Self {
        Self::ALL.iter().copied().find(|fault| fault.name().as_bytes() == name).unwrap_or(Self::Other)
    }
}

/// A set of faults. It has a fixed size, whatever a host claims.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Faults(u32);

const _: () = assert!(Fault::ALL.len() <= u32::BITS as usize);

impl Faults {
    pub fn is_empty(self) -> bool {
        self.0 == 0
    }

    pub fn contains(self, fault: Fault) -> bool {
        self.0 & 1 << fault as u32 != 0
    }

    /// The gravest first.
    pub fn iter(self) -> impl Iterator<Item = Fault> {
        Fault::ALL.iter().copied().filter(move |fault| self.contains(*fault))
    }
}

impl FromIterator<Fault> for Faults {
    fn from_iter<I: IntoIterator<Item = Fault>>(faults: I) -> Self {
        Self(faults.into_iter().fold(0, |set, fault| set | 1 << fault as u32))
    }
}
