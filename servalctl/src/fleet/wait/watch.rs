//! The looks at the replicas.

use std::{
    collections::{BTreeSet, HashMap},
    time::Duration,
};

use anyhow::Result;
use serval_explain::StoreRevisions;
use serval_fleet::{parallel, replicas::ReplicaPod};
use serval_k8s::api::{Api, ApiFailure};
use serval_listing::{DeliveryStatus, Receipt, ReplicaProgress};
use tokio::time::{Instant, sleep, timeout_at};

use super::{goal::WaitGoal, tally::Confirmations};
use crate::fleet::inspector::{Inspector, unanswered};

/// What is known of one replica.
#[derive(Default)]
pub struct ReplicaState {
    /// A moment at which it had the goal.
    moment: Option<String>,
    /// Until then: how it stood at the last look, and what it lacked.
    lack: Option<(StoreRevisions, String)>,
    /// From [`look_ahead`]: how it stood before the goal was known, and a moment before that.
    early: Option<(ReplicaProgress<StoreRevisions>, StoreRevisions)>,
    receipts: Vec<Receipt>,
}

pub struct WaitState<'a> {
    pub api: &'a Api,
    pub inspector: Inspector,
    pub goal: WaitGoal,
    pub states: HashMap<String, ReplicaState>,
    pub tally: Confirmations,
    /// Why the last look did not cover every replica. Before the first look, that is the reason.
    pub failures: Vec<String>,
    /// The objects of the goal that Typha discards.
    pub discarded: BTreeSet<String>,
    /// When a replica last reached the goal. Its hosts are about to confirm then.
    pub advanced: Instant,
}

/// The API server can take seconds to list the goal. A replica that turns out to have it has probed its hosts by then.
pub async fn look_ahead(inspector: &Inspector, pause: Duration, until: Instant) -> HashMap<String, ReplicaState> {
    let look = async |replica: &str| {
        let earlier: ReplicaProgress<StoreRevisions> = inspector.ask(replica, "/progress", &[]).await?;
        sleep(pause).await;
        let standing: ReplicaProgress<StoreRevisions> = inspector.ask(replica, "/progress", &[]).await?;
        inspector.ask::<DeliveryStatus>(replica, "/delivery", &[("moment", &standing.moment)]).await?;
        Ok((standing, earlier.progress))
    };
    let ask = async |replica: &ReplicaPod| timeout_at(until, look(&replica.name)).await.ok().transpose();
    let looks = of_each(&inspector.replicas, ask).await.into_iter();
    looks
        .map(|(it, early)| (it.name.clone(), ReplicaState { early: early.ok().flatten(), ..ReplicaState::default() }))
        .collect()
}

impl WaitState<'_> {
    pub async fn look(&mut self) -> Result<()> {
        self.inspector.find_replicas().await?;
        let Self { api, inspector, goal, states, tally, discarded, advanced, .. } = self;
        states.retain(|name, _| inspector.replicas.iter().any(|replica| replica.name == *name));
        for state in states.values_mut() {
            let Some((standing, earlier)) = state.early.take() else { continue };
            discarded.extend(goal.discarded(&standing.progress));
            match goal.lack(api, &standing, Some(&earlier)).await? {
                None => state.moment = Some(standing.moment),
                Some(lack) => state.lack = Some((standing.progress, lack)),
            }
        }
        let lacking = inspector.replicas.iter().filter(|it| states.get(&it.name).is_none_or(|it| it.moment.is_none()));
        let ask = async |replica: &ReplicaPod| {
            inspector.ask::<ReplicaProgress<StoreRevisions>>(&replica.name, "/progress", &[]).await
        };
        for (replica, standing) in of_each(Vec::from_iter(lacking), ask).await {
            let state = states.entry(replica.name.clone()).or_default();
            let (lack, standing) = match standing {
                Ok(standing) => (goal.lack(api, &standing, state.lack.as_ref().map(|it| &it.0)).await?, standing),
                Err(failure) => (Some(failure.message), ReplicaProgress::default()),
            };
            discarded.extend(goal.discarded(&standing.progress));
            if lack.is_none() {
                (state.moment, *advanced) = (Some(standing.moment), Instant::now());
            }
            state.lack =
                lack.map(|lack| (standing.progress, format!("the replica {} is behind: {lack}", replica.name)));
        }

        let ask = async |replica: &ReplicaPod| {
            let moment = states[&replica.name].moment.as_deref().unwrap_or_default();
            inspector.ask::<DeliveryStatus>(&replica.name, "/delivery", &[("moment", moment)]).await
        };
        let (mut failures, mut overdue) = (Vec::new(), Vec::new());
        for (replica, delivery) in of_each(&inspector.replicas, ask).await {
            let state = states.entry(replica.name.clone()).or_default();
            state.receipts.clear();
            match delivery {
                Ok(DeliveryStatus { knows_moment, hosts }) => {
                    state.receipts = hosts;
                    // Its process may have restarted.
                    state.moment.take_if(|_| !knows_moment);
                }
                Err(failure) if replica.is_overdue => overdue.push(unanswered(&replica.name, &failure)),
                Err(failure) => failures.push(unanswered(&replica.name, &failure)),
            }
        }
        tally.note(states.values().map(|it| (&it.receipts[..], it.lack.as_ref().map(|(_, lack)| &**lack))));
        // A pod on a node that has died is listed for ever. It matters only while it may still have a host.
        failures.extend(overdue.into_iter().filter(|_| !tally.gone().is_empty()));
        // With no host to be behind, an object that never arrives must still be named.
        if tally.behind().is_empty() && states.values().all(|it| it.moment.is_none()) {
            failures.extend(states.values().find_map(|it| Some(it.lack.as_ref()?.1.clone())));
        }
        self.failures = failures;
        Ok(())
    }
}

async fn of_each<'r, T>(
    replicas: impl IntoIterator<Item = &'r ReplicaPod>,
    ask: impl AsyncFn(&ReplicaPod) -> Result<T, ApiFailure>,
) -> Vec<(&'r ReplicaPod, Result<T, ApiFailure>)> {
    parallel::each(replicas, async |replica| (replica, ask(replica).await)).await
}
