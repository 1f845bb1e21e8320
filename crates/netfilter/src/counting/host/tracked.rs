//! The connections that the kernel tracks, by the keys that they are counted under.

use std::{collections::HashMap, fs, net::SocketAddr, ops::ControlFlow};

use serval_calico::Protocol;

use crate::{
    conntrack::{self, TCP_ESTABLISHED, TrackedEntry, TrackedTuple},
    counting::key::{CountedKey, SummaryKind},
    writing::rule::ConnectionStatus,
};

/// To list this many takes under 10 ms.
pub const SAMPLE: usize = 4096;

#[derive(Debug, Clone, Copy)]
pub struct TrackedConnection {
    pub key: CountedKey,
    pub source_port: u16,
    pub translated: Option<SocketAddr>,
    pub is_answered: bool,

    pub is_assured: bool,
    /// It is of TCP, and has not begun to close.
    pub is_established: bool,
    /// Tracking began in the middle of it, so the kernel took whichever end spoke first for its source.
    pub is_picked_up: bool,
}

impl From<TrackedEntry> for TrackedConnection {
    fn from(entry: TrackedEntry) -> Self {
        let TrackedTuple { protocol, from, to } = entry.original;
        let port = if protocol.has_ports() || protocol.is_icmp() { to.port() } else { 0 };
        Self {
            key: CountedKey { from: from.ip(), to: to.ip(), protocol, port },
            source_port: if protocol.has_ports() { from.port() } else { 0 },
            translated: entry.translated(),
            is_answered: entry.has(ConnectionStatus::SeenReply),
            is_assured: entry.has(ConnectionStatus::Assured),
            is_established: entry.tcp_state == Some(TCP_ESTABLISHED),
            is_picked_up: entry.is_picked_up,
        }
    }
}

/// Shows `each` up to `most` connections, and returns their number. They come in the order of a hash, so the first ones
/// are a fair sample. A kernel that does not list them has none to show.
pub fn visit(most: usize, mut each: impl FnMut(TrackedConnection)) -> usize {
    let mut count = 0;
    let _ = conntrack::visit(|entry| {
        each(entry.into());
        count += 1;
        if count < most { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    });
    count
}

/// About how many answered connections the kernel remembers of each key, or of each summary's. It remembers one for a while
/// after its end.
pub fn answers(keys: impl Iterator<Item = CountedKey>) -> HashMap<CountedKey, u32> {
    let mut answers: HashMap<_, u32> = keys.map(|key| (key, 0)).collect();
    if answers.is_empty() {
        return answers;
    }
    let listed = visit(SAMPLE, |TrackedConnection { key, is_answered, is_assured, .. }| {
        // SCTP's refusal is a reply too.
        if is_assured || is_answered && key.protocol != Protocol::SCTP {
            let summaries = SummaryKind::in_order(key.protocol.has_ports()).iter().map(|kind| key.summary(*kind));
            for key in summaries.chain([key]) {
                answers.entry(key).and_modify(|count| *count += 1);
            }
        }
    });
    if listed == SAMPLE {
        let all = fs::read_to_string("/proc/sys/net/netfilter/nf_conntrack_count").unwrap_or_default();
        let scale = all.trim().parse::<u32>().unwrap_or(0).div_ceil(SAMPLE as u32).max(1);
        answers.values_mut().for_each(|count| *count *= scale);
    }
    answers
}
