//! What hosts do with an open connection that policy has come to deny. The controller writes this, and agents follow it.

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, strum::Display, strum::EnumString)]
#[strum(ascii_case_insensitive)]
pub enum DeniedConnections {
    #[default]
    End,
    /// As Calico does. A quarantine still ends them.
    Keep,
}

impl DeniedConnections {
    /// On the beacon's ServiceAccount, which reaches every host.
    pub const LABEL: &str = "serval/denied-connections";
}
