//! Lists the host's connections, and ends those that it is told to. It knows no policy.
//!
//! To end a connection is to abort its socket if the host has one, to bar it in `table` otherwise, and then to have the kernel
//! forget it, so that its next packet meets the firewall as a first one.

mod listing;
mod table;

use std::{array, io, thread};

pub use listing::list_connections;
use rustix::net::netlink::{NETFILTER, SOCK_DIAG};
use serval_calico::Protocol;
use serval_flows::{EndOrder, EndOutcome, FirstPacket, FlowDirection, LiveConnection};
use table::BarringTable;

use crate::{
    conntrack::{self, TrackedTuple},
    counting::host::sockets,
    netlink::Netlink,
    nft::{self, BARRING_TABLE_PREFIX},
    writing::{self, unless_absent},
};

/// To abort a socket takes the kernel about 10 µs, which is most of the time that ending a connection takes.
const ABORTING_THREADS: usize = 4;

/// Ends connections of the network namespace in which it is used. It takes `CAP_NET_ADMIN`. Its table exists only while it
/// bars some connection, and acts only for a minute after the last call of [`Self::tend`].
#[derive(Debug)]
pub struct ConnectionEnder {
    netfilter: Netlink,
    sockets: [Netlink; ABORTING_THREADS],
    table: Option<BarringTable>,
    /// Why it may make no table.
    hindrance: Option<String>,
}

/// Removes every table that bars connections from this thread's network namespace, and says whether there was any.
pub fn remove_barring_tables() -> io::Result<bool> {
    writing::remove_tables(BARRING_TABLE_PREFIX)
}

impl ConnectionEnder {
    /// With a `hindrance`, which says why, it makes no table.
    pub fn new(hindrance: Option<String>) -> Self {
        Self {
            netfilter: Netlink::new(Some(NETFILTER)),
            sockets: array::from_fn(|_| Netlink::new(Some(SOCK_DIAG))),
            table: None,
            hindrance,
        }
    }

    pub fn end(&mut self, orders: &[EndOrder]) -> io::Result<EndOutcome> {
        // The resets pass the firewall only while their connections are tracked.
        let aborted = self.abort(orders);
        let needs_bar = |(order, is_aborted): &(&EndOrder, &bool)| {
            order.bars && !**is_aborted && BarringTable::can_bar(order.connection.first.protocol)
        };
        let barred = Vec::from_iter(orders.iter().zip(&aborted).filter(needs_bar).map(|(order, _)| &order.connection));
        let unbarred = self.bar(&barred).err();

        let entry = |order: &EndOrder| {
            let FirstPacket { protocol, from, to, .. } = order.connection.first;
            Some((TrackedTuple { protocol, from, to }, order.connection.tracked?))
        };
        let entries = Vec::from_iter(orders.iter().filter_map(entry));
        let mut deleted = conntrack::delete(&mut self.netfilter, &entries)?.into_iter();
        let mut ended = 0;
        for (EndOrder { connection, .. }, is_aborted) in orders.iter().zip(aborted) {
            let was_there = connection.tracked.is_none() || deleted.next() == Some(true);
            ended += u64::from(connection.is_open && (was_there || is_aborted));
        }
        Ok(EndOutcome { ended, unbarred })
    }

    /// Says of each connection whether its socket is gone.
    fn abort(&mut self, orders: &[EndOrder]) -> Vec<bool> {
        let ends_of = |order: &EndOrder| match order.connection.first {
            first if first.protocol != Protocol::TCP => None,
            // If NAT has given the client another port, the socket with its own port is another connection's.
            first @ FirstPacket { direction: FlowDirection::In, .. } => {
                Some((first.target(), order.connection.masqueraded.unwrap_or(first.from)))
            }
            FirstPacket { direction: FlowDirection::Out, from, to, .. } => Some((from, to)),
            _ => None,
        };
        let ends = Vec::from_iter(orders.iter().filter_map(ends_of));
        let mut aborted = vec![false; ends.len()];
        let share = ends.len().div_ceil(ABORTING_THREADS).max(1);
        thread::scope(|scope| {
            for ((ends, aborted), netlink) in ends.chunks(share).zip(aborted.chunks_mut(share)).zip(&mut self.sockets) {
                // What is not aborted is barred.
                let abort = move || sockets::abort_each(netlink, ends).map(|done| aborted.copy_from_slice(&done));
                let _ = thread::Builder::new().spawn_scoped(scope, abort);
            }
        });
        let mut aborted = aborted.into_iter();
        orders.iter().map(|order| ends_of(order).is_some() && aborted.next() == Some(true)).collect()
    }

    fn bar(&mut self, connections: &[&LiveConnection]) -> Result<(), String> {
        if connections.is_empty() {
            return Ok(());
        }
        self.hindrance.clone().map_or(Ok(()), Err)?;
        let mut attempt = || {
            // Someone may have flushed the ruleset.
            if let Some(table) = &self.table
                && unless_absent(table.bar(&mut self.netfilter, connections))?.is_some()
            {
                return Ok(());
            }
            self.table.insert(BarringTable::create(&mut self.netfilter)?).bar(&mut self.netfilter, connections)
        };
        attempt().map_err(|error: io::Error| {
            format!("nf_tables has no room for them, or lacks sets or the inet family: {error}")
        })
    }

    /// Keeps its table in force while that bars any connection, and removes any other, such as one from a saved ruleset.
    /// Call it every few seconds.
    pub fn tend(&mut self) -> io::Result<()> {
        if let Some(table) = &self.table {
            match unless_absent(table.bars_any(&mut self.netfilter))? {
                Some(true) => table.renew_lease(&mut self.netfilter)?,
                _ => self.table = None,
            }
        }
        let kept = self.table.as_ref().map(|table| table.name.as_str());
        match writing::remove_others(&mut self.netfilter, BARRING_TABLE_PREFIX, kept) {
            Err(error) if !nft::is_unsupported(&error) => Err(error),
            _ => Ok(()),
        }
    }
}
