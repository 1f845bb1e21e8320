//! Each kind of message, and its parts.

use std::{sync::Arc, time::Duration};

use serval_calico::{KeyFormat, key};
use serval_report::{HostQuestion, HostReply, HostReport};
use serval_scope::FelixNeeds;

use super::{AdmissionProof, Timestamp};
use crate::{
    WireError,
    digest::{Digest, EntryId},
    gob::{Cursor, STRING},
};

/// What Typha registers each message's name under.
pub(super) const PACKAGE: &[u8] = b"github.com/projectcalico/typha/pkg/syncproto.";
/// The start of the names of our own messages, which only a peer that has announced our extensions is sent.
pub(super) const EXTENSION: &str = "serval.";

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Message<'a> {
    ClientHello(ClientHello),
    ServerHello(ServerHello),
    DecoderRestart(Compression),
    Ack,
    SyncStatus(SyncStatus),
    /// `age` is as in [`ServerHello::age`], and also covers updates that still wait to be sent.
    Ping {
        time: Timestamp,
        age: Option<Duration>,
    },
    Pong {
        ping: Timestamp,
        pong: Timestamp,
    },
    Updates(Vec<Update<'a>>),
    /// The server asks for a sketch of this many symbols.
    SketchWanted(usize),
    Sketch(&'a [u8]),
    /// The updates so far were a difference. Without `removed`, the client's content now has this digest.
    Resumed {
        removed: Vec<EntryId>,
        digest: Digest,
    },
    /// [`SyncStatus::InSync`] from a relay to an agent, with what the view has seen. On the wire it is a
    /// [`Self::SyncStatus`] with more fields.
    InSyncAt(Revisions),
    /// What an agent knows of its host.
    Report(Arc<HostReport>),
    /// A [`Self::Ping`] that also asks for a [`Self::Reply`]. On the wire each question is one more field, so a client
    /// that does not know the question sees only a ping.
    Question {
        time: Timestamp,
        age: Option<Duration>,
        question: HostQuestion,
    },
    /// A [`Self::Ping`] that also replaces the [`ServerHello::proof`]. On the wire that is one more field.
    Renewal {
        time: Timestamp,
        age: Option<Duration>,
        proof: AdmissionProof,
    },
    /// To the question that was `asked` at this time. On the wire it is a [`Self::Pong`] with one more field.
    Reply {
        asked: Timestamp,
        reply: HostReply,
    },
}

impl Message<'_> {
    /// The name of this kind of message on the wire, without Typha's package.
    pub fn name(&self) -> &'static str {
        match self {
            Self::ClientHello(_) => "MsgClientHello",
            Self::ServerHello(_) => "MsgServerHello",
            Self::DecoderRestart(_) => "MsgDecoderRestart",
            Self::Ack => "MsgACK",
            Self::SyncStatus(_) | Self::InSyncAt(_) => "MsgSyncStatus",
            Self::Ping { .. } | Self::Question { .. } | Self::Renewal { .. } => "MsgPing",
            Self::Pong { .. } | Self::Reply { .. } => "MsgPong",
            Self::Updates(_) => "MsgKVs",
            Self::SketchWanted(_) => "serval.SketchWanted",
            Self::Sketch(_) => "serval.Sketch",
            Self::Resumed { .. } => "serval.Resumed",
            Self::Report(_) => "serval.FelixVersion",
        }
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct ClientHello {
    pub hostname: String,
    pub info: String,
    pub version: String,
    pub syncer: SyncerType,
    pub supports_decoder_restart: bool,
    /// The offered algorithms that we know.
    pub compression: Vec<Compression>,
    pub supports_modern_policy_keys: bool,
    pub connection_id: u64,
    /// Our extension: the client stages each snapshot and handles a change of key format by itself.
    pub stages_resyncs: bool,
    /// Our extension: the client loses nothing that follows a restart, so an extended server need not wait for an ACK.
    pub skips_ack: bool,
    /// Our extension: the client wants only the difference from this.
    pub held: Option<HeldView>,
    /// Our extension: what the client's Felix needs because of its local settings. The wire has no way to claim more
    /// than the Nodes, which a host may read anyway.
    pub needs: Option<FelixNeeds>,
    /// Our extension: the client replies to [`HostQuestion::Flows`].
    pub answers_flows: bool,
}

/// The complete view that a client has from an earlier connection.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct HeldView {
    /// `None` asks for a snapshot, though still not from a server that may be behind.
    pub digest: Option<Digest>,
    /// The time since it last changed.
    pub age: Duration,
}

impl ClientHello {
    /// The `info` of `serval-agent`.
    pub const AGENT_INFO: &str = "serval-agent";

    /// What the client's scope must allow for. An agent that does not say may have any setting in its override file.
    pub fn felix_needs(&self) -> FelixNeeds {
        self.needs.unwrap_or(if self.info == Self::AGENT_INFO { FelixNeeds::Nodes } else { FelixNeeds::Unstated })
    }

    /// Whether the process has connected before. Felix counts from 1 in the id's low half; the high half is random.
    pub fn is_redial(&self) -> bool {
        self.connection_id as u32 > 1
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct ServerHello {
    pub version: String,
    pub syncer: SyncerType,
    pub supports_node_resource_updates: bool,
    pub connection_id: u64,
    /// Our extension: the server knows our messages.
    pub extended: bool,
    /// Our extension: the time since the server's last in-sync contact with Typha, if it has had any.
    pub age: Option<Duration>,
    /// Our extension: what the client may show with its token when it next opens a tunnel.
    pub proof: Option<AdmissionProof>,
}

/// Typha's `SerializedUpdate`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Update<'a> {
    pub key: &'a [u8],
    /// Empty for a key that does not exist, whatever `kind` says.
    pub value: &'a [u8],
    /// A gob interface as it is encoded, empty for nil. See [`string_revision`].
    pub revision: &'a [u8],
    pub v3_resource_version: &'a [u8],
    pub ttl_nanos: i64,
    pub kind: UpdateType,
}

impl Update<'_> {
    /// The revision, if it is a string of digits, as Kubernetes's resource versions are in practice. A profile has
    /// `NAMESPACES/ACCOUNTS`, of which one part is its own.
    pub fn own_revision(&self) -> Option<u64> {
        let mut cursor = Cursor(self.revision);
        let (_name, id, _length, _field) = (cursor.bytes(), cursor.type_id().ok()?, cursor.uint(), cursor.uint());
        let text = str::from_utf8(cursor.bytes().ok().filter(|_| id == STRING)?).ok()?;
        let is_of_account = || key::ACCOUNT_PREFIXES.iter().any(|prefix| self.key.starts_with(prefix.as_bytes()));
        let own = match text.split_once('/') {
            Some((_, accounts)) if is_of_account() => accounts,
            Some((namespaces, _)) => namespaces,
            None => text,
        };
        own.parse().ok()
    }
}

/// The highest revisions that a view has seen, those of deleted keys included. Zero stands for none.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Revisions {
    pub any: u64,
    /// Typha watches each kind separately, so another kind's revision says little about policies.
    pub policies: u64,
    /// Whether the view is one host's scope. The revisions are then those of the store that it was cut from, and a key
    /// can come and go without being written.
    pub of_scope: bool,
}

impl Revisions {
    pub(crate) fn note(&mut self, update: &Update<'_>) {
        let Some(revision) = update.own_revision() else { return };
        self.any = self.any.max(revision);
        if revision > self.policies && KeyFormat::of(update.key).is_some() {
            self.policies = revision;
        }
    }

    /// What has been seen once the view with `other` has taken the place of this one.
    pub(crate) fn joined(self, other: Self) -> Self {
        Self { any: self.any.max(other.any), policies: self.policies.max(other.policies), ..other }
    }

    pub(crate) fn capped(self, ceiling: u64) -> Self {
        Self { any: self.any.min(ceiling), policies: self.policies.min(ceiling), ..self }
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum UpdateType {
    #[default]
    Unknown = 0,
    New = 1,
    Updated = 2,
    Deleted = 3,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum SyncStatus {
    #[default]
    WaitForDatastore = 0,
    ResyncInProgress = 1,
    InSync = 2,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub enum SyncerType {
    #[default]
    Felix,
    Bgp,
    TunnelIpAllocation,
    NodeStatus,
}

impl SyncerType {
    /// In the order of their discriminants, which index per-syncer arrays.
    pub const ALL: [Self; 4] = [Self::Felix, Self::Bgp, Self::TunnelIpAllocation, Self::NodeStatus];

    pub fn name(self) -> &'static str {
        match self {
            Self::Felix => "felix",
            Self::Bgp => "bgp",
            Self::TunnelIpAllocation => "tunnel-ip-allocation",
            Self::NodeStatus => "node-status",
        }
    }

    pub(super) fn named(name: &[u8]) -> Result<Self, WireError> {
        let known = Self::ALL.into_iter().find(|syncer| name.is_empty() || syncer.name().as_bytes() == name);
        known.ok_or_else(|| WireError::unknown("syncer type", name))
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub enum Compression {
    #[default]
    None,
    Snappy,
    /// Our extension. It is not the `zstd` that is proposed for Calico, whose frames span messages.
    Zstd,
}

impl Compression {
    /// In rising order of preference, which is that of their discriminants.
    pub(crate) const ALL: [Self; 3] = [Self::None, Self::Snappy, Self::Zstd];

    pub fn name(self) -> &'static str {
        match self {
            Self::None => "",
            Self::Snappy => "snappy",
            Self::Zstd => "serval-zstd",
        }
    }

    pub(super) fn named(name: &[u8]) -> Option<Self> {
        Self::ALL.into_iter().find(|compression| compression.name().as_bytes() == name)
    }
}
