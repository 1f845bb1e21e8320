//! The thread of `serval-agent netfilter` that counts connections. Nothing else in the process waits for it.

use std::{
    fs::File,
    sync::mpsc::{self, RecvTimeoutError},
    thread,
    time::Duration,
};

use anyhow::{Context, Result};
use serval_netfilter::{FirewallReading, FlowCounter, remove_counting_tables};
use tokio::{sync::oneshot, time::timeout};
use tracing::{info, warn};

use super::exchange::CountsOrError;
use crate::{
    files::{RuntimeFile, StateDir},
    machine::saved_firewall::loads_rules_with_old_nft,
};

/// Between two looks at whether the table is still there.
const LOOK_EVERY: Duration = Duration::from_secs(2);
/// For the table to be removed. The unit has 10 s to stop.
const STOP_DEADLINE: Duration = Duration::from_secs(4);
const TURNED_OFF: &str = "counting is turned off for serval-netfilter, by SERVAL_FLOWS or --flows";
const OLD_NFT: &str = "nothing is counted, because nftables.service loads a saved ruleset at boot, and an nft older than 0.9.8 \
    could not load one that has the counting table: upgrade nftables, and restart serval-netfilter";
const HAS_LEFT: &str = "this host has left, so nothing is counted";

/// Counts travel as an encoded [`CountsOrError`].
enum CountingOrder {
    Take(oneshot::Sender<Vec<u8>>),
    PutBack(Vec<u8>),
    Expect(FirewallReading),
    Stop(oneshot::Sender<()>),
}

#[derive(Clone)]
pub struct CountingThread(mpsc::Sender<CountingOrder>);

impl CountingThread {
    /// Unless `is_on`, it only removes the tables that it finds, such as one from a saved ruleset.
    pub fn start(state: StateDir, is_on: bool) -> Result<Self> {
        let (orders, received) = mpsc::channel();
        let thread = thread::Builder::new().name("counting".to_owned());
        thread.spawn(move || count(&state, is_on, &received)).context("cannot start a thread")?;
        Ok(Self(orders))
    }

    pub async fn take(&self) -> Vec<u8> {
        let (reply, replied) = oneshot::channel();
        let _ = self.0.send(CountingOrder::Take(reply));
        replied.await.unwrap_or_else(|_| serval_flows::encode(&CountsOrError::Err("counting has stopped".to_owned())))
    }

    /// For what [`Self::take`] gave, if the client did not get it.
    pub fn put_back(&self, answer: Vec<u8>) {
        let _ = self.0.send(CountingOrder::PutBack(answer));
    }

    /// Some kinds of NAT rule call for further chains in the table.
    pub fn learn_from(&self, reading: &FirewallReading) {
        let _ = self.0.send(CountingOrder::Expect(reading.clone()));
    }

    /// Removes the table, so that no packet pays for counts that nobody reads.
    pub async fn stop(&self) {
        let (reply, replied) = oneshot::channel();
        let _ = self.0.send(CountingOrder::Stop(reply));
        let _ = timeout(STOP_DEADLINE, replied).await;
    }
}

fn count(state: &StateDir, is_on: bool, orders: &mpsc::Receiver<CountingOrder>) {
    let marker = state.runtime_path(RuntimeFile::CountedOpenConnections);
    let mut counter = match is_on {
        false => Err(TURNED_OFF),
        true if loads_rules_with_old_nft() => Err(OLD_NFT),
        true => Ok(FlowCounter::new(marker.exists())),
    };
    let mut logged = None;
    let _reply = loop {
        // `leave` removes the runtime folder, and without systemd it cannot stop this process.
        if !state.runtime_path(RuntimeFile::NetfilterLock).exists() {
            counter = Err(HAS_LEFT);
        }
        let outcome = match &mut counter {
            Ok(counter) => counter.keep_counting(),
            Err(why) => {
                let _ = remove_counting_tables();
                Err(why.to_string())
            }
        };
        if logged.as_ref() != Some(&outcome) {
            match &outcome {
                Ok(()) => {
                    let _ = File::create(&marker);
                    info!("counting connections");
                }
                Err(why) if counter.is_ok() => warn!("{why}"),
                Err(why) => info!("{why}"),
            }
            logged = Some(outcome);
        }

        match orders.recv_timeout(LOOK_EVERY) {
            Ok(CountingOrder::Take(reply)) => {
                let counts = counter.as_mut().map_err(|why| why.to_string()).and_then(FlowCounter::take);
                let _ = reply.send(serval_flows::encode(&counts));
            }
            Ok(CountingOrder::PutBack(answer)) => {
                if let (Ok(counter), Ok(Ok(counts))) = (&mut counter, serval_flows::decode::<CountsOrError>(&answer)) {
                    counter.put_back(counts);
                }
            }
            Ok(CountingOrder::Expect(reading)) => {
                if let Ok(counter) = &mut counter {
                    counter.expect_translations(&reading);
                }
            }
            Ok(CountingOrder::Stop(reply)) => break Some(reply),
            Err(RecvTimeoutError::Disconnected) => break None,
            Err(RecvTimeoutError::Timeout) => {}
        }
    };
    if let Err(error) = remove_counting_tables() {
        warn!(%error, "cannot remove the table that counts connections");
    }
}
