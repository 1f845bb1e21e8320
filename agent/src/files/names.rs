//! The name of every file that the agent writes. `leave` removes the runtime folder whole, and the other files by
//! these lists.

use std::path::{Path, PathBuf};

/// Declares an enum of files together with its list, so that no file can be missing from that.
macro_rules! file_names {
    ($(#[$doc:meta])* $kind:ident { $($(#[$why:meta])* $file:ident = $name:literal,)* }) => {
        $(#[$doc])*
        #[derive(Debug, Clone, Copy, PartialEq, Eq)]
        pub enum $kind {
            $($(#[$why])* $file,)*
        }

        impl $kind {
            #[allow(dead_code, reason = "the runtime folder is removed whole")]
            pub const ALL: &[Self] = &[$(Self::$file),*];

            pub fn name(self) -> &'static str {
                [$($name),*][self as usize]
            }
        }
    };
}

file_names! {
    /// A file in the state folder. A number in a name is the version of the file's format.
    StateFile {
        StoredCopy = "policy",
        Exposure = "exposure-1",
        /// The cluster's last word on denied connections, which the stored copy may be too old for.
        DeniedConnections = "denied-connections-1",
        BreakGlass = "break-glass-1",
        FlowHistory = "flows",
        /// The last history that was damaged, or in a later version of its format.
        UnreadFlowHistory = "flows.unread",
        /// A folder, with the log records that have not been delivered.
        LogSpool = "logs-1",
        FelixEnv = "felix.env",
        /// Leads Felix's start-up reads to the agent.
        FelixKubeconfig = "felix.kubeconfig",
        /// The proxy's variables as the running agent has them. Commands, which also write `felix.env`, have other ones.
        ProxyEnv = "proxy.env",
        /// It has a folder of its own, which is all of the state folder that the unit `serval-netfilter` can see.
        IpSets = "netfilter/ip-sets",
        /// The last sound [`overrides`]. With it, a typo changes nothing, even across a reboot.
        LastOverrides = "felix.override.last",
        /// A Felix can outlive the agent, so the next agent must know which policy keys it holds.
        KeyFormat = "policy-key-format",
        StatusSocket = "agent.sock",
        /// Not `ca.crt`, which would overwrite the gateway's CA where the folder also holds the kubeconfig.
        FelixCa = "felix-ca.crt",
        FelixCert = "felix.crt",
        FelixKey = "felix.key",
        AgentCert = "agent.crt",
        AgentKey = "agent.key",
        /// Kubernetes's client wants the server's address in the certificate, where Typha's client takes a common name.
        /// So Felix's start-up reads have a certificate of their own, which is its own CA.
        DatastoreCert = "datastore.crt",
        DatastoreKey = "datastore.key",
        TyphaCa = "typha-ca.crt",
        TyphaCert = "typha-client.crt",
        TyphaKey = "typha-client.key",
    }
}

file_names! {
    /// A file in the runtime folder. It lasts for one boot, as a Felix that outlives the agent can.
    RuntimeFile {
        ServedNote = "served-1",
        /// The fingerprint of the settings that Felix was started with.
        FelixSettings = "felix-settings",
        IptablesBackend = "iptables-backend",
        /// For a state folder that cannot be written.
        SpareStatusSocket = "agent.sock",
        /// Likewise. It exists only while it is newer than the one in the state folder.
        SpareBreakGlass = "break-glass-1",
        /// It outlives `serval-agent netfilter`, to say that one was started in this boot.
        NetfilterSocket = "netfilter.sock",
        /// Held while that process lives.
        NetfilterLock = "netfilter.lock",
        /// Says that the connections which were open when counting began have been counted in this boot.
        CountedOpenConnections = "counted-open",
    }
}

file_names! {
    /// A file beside the kubeconfig, by the extension that is added to the kubeconfig's name.
    KubeconfigFile {
        /// A file of its own, because Felix reads a kubeconfig once and a token file again and again.
        Token = "token",
        /// Names the envelope of a token that an interrupted rotation replaced and did not get to spend.
        Spent = "spent",
        /// It exists only while a join through a group is unfinished.
        ClaimKey = "claim",
        /// Says that the cluster has moved to Calico's v3 API, for a Felix that starts before the network does.
        MovedToV3 = "v3",
        Directions = "directions",
        /// `leave` removes it last, because it says whose the kubeconfig is.
        Profile = "host",
    }
}

impl KubeconfigFile {
    pub fn beside(self, kubeconfig: &Path) -> PathBuf {
        kubeconfig.with_added_extension(self.name())
    }
}

/// Where a file's next content is written first. The name is fixed, so power cuts leave at most one such file.
pub fn unfinished(path: &Path) -> PathBuf {
    path.with_added_extension("unfinished")
}

/// The operator's own settings for Felix. This and the next two files are the operator's, so `leave` keeps them.
pub fn overrides(kubeconfig: &Path) -> PathBuf {
    kubeconfig.with_file_name("felix.override.env")
}

/// A kubeconfig as it was before the agent replaced it at `time`.
pub fn kubeconfig_copy(kubeconfig: &Path, time: i64) -> PathBuf {
    kubeconfig.with_added_extension(format!("before-{time}"))
}

/// A saved firewall as it was before `leave` took Felix's lines out.
pub fn saved_firewall_copy(saved: &Path) -> PathBuf {
    saved.with_added_extension("with-felix")
}
